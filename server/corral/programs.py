"""Running the programs that speech needs. A client's data goes to them only as input."""

import shutil
import subprocess

from corral.errors import CorralError

_TIMEOUT_SECONDS = 30


def missing(program: str) -> str | None:
    """If the program is not installed, words that say so and can follow "needs"."""
    if shutil.which(program):
        return None
    return (
        f"the {program} program, which is not on the server's PATH. Install it, with "
        f"`apt install {program}` or `brew install {program}`."
    )


def run(command: list[str], stdin: bytes) -> bytes:
    try:
        done = subprocess.run(command, input=stdin, capture_output=True, timeout=_TIMEOUT_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise CorralError(f"{command[0]} could not be run: {error}") from error
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip() or f"status {done.returncode}"
        raise CorralError(f"{command[0]} failed: {cause[-300:]}")
    return done.stdout
