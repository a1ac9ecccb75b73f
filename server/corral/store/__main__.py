"""`python -m corral.store SOURCE HOME` prints one line: the GGUF's path, or why there is none."""

import argparse
import os
import signal
import threading
from contextlib import suppress
from pathlib import Path

import msgspec

from corral import system
from corral.config.sources import Repository, parse_source
from corral.errors import ModelError
from corral.store.fetch import fetch, update
from corral.store.preview import preview
from corral.store.progress import report_to_parent
from corral.store.removal import remove

_MOST_CHARACTERS = 8000
"""A failure may list a whole repository, and the parent reads lines of up to 64 KiB."""


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m corral.store", description=__doc__)
    parser.add_argument("source")
    parser.add_argument("home", type=Path)
    parser.add_argument(
        "--adapter-for", type=Path, metavar="GGUF", help="fetch a LoRA adapter for this model"
    )
    parser.add_argument("--update", action="store_true", help="follow a repository's changes")
    parser.add_argument("--preview", action="store_true", help="print a repository's sizes instead")
    parser.add_argument("--report", action="store_true", help="print progress first, as JSON")
    parser.add_argument("--remove", action="store_true", help="delete the entry in this folder")
    parser.add_argument("--until-stdin-closes", action="store_true", help="end with the parent")
    arguments = parser.parse_args()
    if arguments.until_stdin_closes:
        threading.Thread(target=_end_with_stdin, daemon=True).start()
    if arguments.report:
        report_to_parent()

    try:
        source = parse_source(arguments.source, Path.cwd())
        if arguments.remove:
            print(remove(Path(arguments.source), arguments.home))
        elif arguments.preview and isinstance(source, Repository):
            print(msgspec.json.encode(preview(source)).decode())
        elif arguments.update and isinstance(source, Repository):
            print(update(source, arguments.home))
        else:
            print(fetch(source, arguments.home, arguments.adapter_for))
    except ModelError as error:
        return _fail(error.message)
    except OSError as error:
        return _fail(f"{error.strerror or error}: {error.filename or arguments.home}")
    except Exception as error:  # Models are other people's files, and fail in unforeseen ways.
        return _fail(f"Cannot fetch the model: {type(error).__name__}: {error}")
    return 0


def _end_with_stdin() -> None:
    os.read(0, 1)
    system.terminate_main_thread()


def _fail(message: str) -> int:
    print(" ".join(message.splitlines())[:_MOST_CHARACTERS])
    return 1


if __name__ == "__main__":
    # SIGTERM is made to unwind the stack as Ctrl-C does, which removes unfinished files.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        raise SystemExit(main())
    except KeyboardInterrupt:
        with suppress(BrokenPipeError):
            print("Interrupted.", flush=True)
        os._exit(1)  # A normal exit would wait for llama.cpp to finish quantizing.
