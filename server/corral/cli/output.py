"""Tables for people, and JSON for scripts."""

import json
import re
from collections.abc import Iterable, Sequence

import typer

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_PERIODS = (("day", 86_400), ("hour", 3600), ("minute", 60), ("second", 1))


def printable(text: str) -> str:
    """Drop control characters, so that text from a model or its file cannot drive the terminal."""
    return _CONTROL.sub("", text)


def note(text: str, end: str = "\n") -> None:
    """Print on stderr, so that a pipe gets only the results."""
    typer.secho(printable(text) + end, dim=True, nl=False, err=True)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def print_table(rows: Iterable[Sequence[object]], *, header: Sequence[str] = ()) -> None:
    """No cell is wrapped or cut, so names can be copied and lines can be searched."""
    lines = [[printable(str(cell)) for cell in row] for row in (header, *rows) if row]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("   ".join(map(str.ljust, line, widths)).rstrip())


def size(count: int) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"


def period(seconds: float) -> str:
    unit, length = next((each for each in _PERIODS if seconds >= each[1]), _PERIODS[-1])
    count = max(round(seconds / length), 0)
    return f"{count} {unit}{'' if count == 1 else 's'}"
