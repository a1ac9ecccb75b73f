"""Progress on stderr: a bar on a terminal, and a line now and then anywhere else."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from rich.console import Console
from rich.filesize import decimal
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Column

Advance = Callable[[int], None]
"""A function that counts more bytes as done."""

_SECONDS_BETWEEN_LINES = 5.0


def progress(title: str, total_bytes: int | None) -> AbstractContextManager[Advance]:
    return _bar(title, total_bytes) if sys.stderr.isatty() else _lines(title, total_bytes)


@contextmanager
def _bar(title: str, total_bytes: int | None) -> Iterator[Advance]:
    # In a narrow terminal the title is cut, and the other columns stay whole.
    label = TextColumn(
        "{task.description}", markup=False, table_column=Column(no_wrap=True, ratio=1)
    )
    columns = label, BarColumn(bar_width=12), DownloadColumn(), TimeRemainingColumn()
    with Progress(*columns, console=Console(stderr=True), expand=True) as bar:
        task = bar.add_task(title, total=total_bytes)
        yield lambda count: bar.advance(task, count)


@contextmanager
def _lines(title: str, total_bytes: int | None) -> Iterator[Advance]:
    done, last_line = 0, time.monotonic()

    def advance(count: int) -> None:
        nonlocal done, last_line
        done += count
        if time.monotonic() - last_line >= _SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            amount = f"{done / total_bytes:.0%}" if total_bytes else decimal(done)
            print(f"{title}: {amount}", file=sys.stderr)

    print(f"{title} ({decimal(total_bytes)})" if total_bytes else title, file=sys.stderr)
    yield advance
