"""Keeping machine code on disk, since a kernel takes up to a second to compile.

What is read here gets executed. So a folder that others can write to is not used, and each file
begins with a digest of its code and of all that the code was made from.
"""

import hashlib
import logging
import os
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

import llvmlite.binding as llvm

from corral.backends.llama import runtime

_DIGEST_SIZE = hashlib.sha256().digest_size
_WRITABLE_BY_OTHERS = 0o022
_UNUSED_SECONDS = 30 * 24 * 3600

_log = logging.getLogger(__name__)


def cached_code(folder: Path | None, description: str, compile_code: Callable[[], bytes]) -> bytes:
    """`description` tells this kernel from the others. Without a usable folder, it is compiled."""
    if folder is None or not _is_private(folder):
        return compile_code()
    key = hashlib.sha256(_generator_digest() + description.encode()).digest()
    path = folder / f"{key.hex()[:32]}.o"
    with suppress(OSError), path.open("rb") as kept:
        digest, code = kept.read(_DIGEST_SIZE), kept.read()
        if _only_we_can_write(os.fstat(kept.fileno())) and digest == _digest(key, code):
            path.touch()
            return code
    code = compile_code()
    with suppress(OSError):
        with tempfile.NamedTemporaryFile(dir=folder, suffix=".o", delete=False) as file:
            file.write(_digest(key, code) + code)
        Path(file.name).replace(path)
        _remove_unused(folder)
    return code


@cache
def _is_private(folder: Path) -> bool:
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except OSError as error:
        _log.warning("Kernels are compiled at every load, since they cannot be kept: %s", error)
        return False
    if not _only_we_can_write(status):
        _log.warning("Kernels are compiled at every load, since others can write to %s.", folder)
        return False
    return True


def _only_we_can_write(status: os.stat_result) -> bool:
    return status.st_uid == os.getuid() and not status.st_mode & _WRITABLE_BY_OTHERS


@cache
def _generator_digest() -> bytes:
    """It changes with the kernels' source, with LLVM, and with ggml, whose structs they read."""
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py"))]
    versions = llvm.llvm_version_info, llvm.get_process_triple(), runtime.version()
    return hashlib.sha256(repr(versions).encode() + b"".join(sources)).digest()


def _digest(key: bytes, code: bytes) -> bytes:
    return hashlib.sha256(key + code).digest()


def _remove_unused(folder: Path) -> None:
    """Each upgrade leaves the last release's files behind."""
    for path in folder.glob("*.o"):
        if path.stat().st_mtime < time.time() - _UNUSED_SECONDS:
            path.unlink()
