"""Progress: a bar on a terminal, reports for a parent that asks, and otherwise plain lines."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import msgspec
from rich.console import Console
from rich.filesize import decimal
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Column

from corral.store.reports import Report

Advance = Callable[[int], None]
"""A function that counts more bytes as done."""

_SECONDS_BETWEEN_LINES = 5.0
_SECONDS_BETWEEN_REPORTS = 0.1

_is_reporting = False


def report_to_parent() -> None:
    """From now on, progress is a `Report` on each line of stdout."""
    global _is_reporting
    _is_reporting = True


def note(text: str) -> None:
    if _is_reporting:
        _send(Report(text))
    else:
        print(text, file=sys.stderr)


def progress(title: str, total_bytes: int | None) -> AbstractContextManager[Advance]:
    if _is_reporting:
        return _reports(title, total_bytes)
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
    def tell(done: int) -> None:
        note(f"{title}: {done / total_bytes:.0%}" if total_bytes else f"{title}: {decimal(done)}")

    note(f"{title} ({decimal(total_bytes)})" if total_bytes else title)
    yield _now_and_then(tell, _SECONDS_BETWEEN_LINES)


@contextmanager
def _reports(title: str, total_bytes: int | None) -> Iterator[Advance]:
    def tell(done: int) -> None:
        _send(Report(title, done, total_bytes))

    tell(0)
    yield _now_and_then(tell, _SECONDS_BETWEEN_REPORTS)
    if total_bytes:
        tell(total_bytes)


def _now_and_then(tell: Callable[[int], None], seconds: float) -> Advance:
    done, last_time = 0, time.monotonic()

    def advance(count: int) -> None:
        nonlocal done, last_time
        done += count
        if time.monotonic() - last_time >= seconds:
            last_time = time.monotonic()
            tell(done)

    return advance


def _send(report: Report) -> None:
    os.write(sys.stdout.fileno(), msgspec.json.encode(report) + b"\n")
