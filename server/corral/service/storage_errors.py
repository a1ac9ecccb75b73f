"""What a client is told when the server's disk fails it."""

import logging
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from corral.errors import Unavailable

_log = logging.getLogger(__name__)


@contextmanager
def storage_errors(contents: str, logged_as: Path | str | None) -> Iterator[None]:
    """The client learns the cause, and only the log has a path."""
    try:
        yield
    except (sqlite3.Error, OSError) as error:
        if logged_as:
            _log.error("Cannot use %s: %s", logged_as, error)
        cause = error.strerror if isinstance(error, OSError) else error
        message = f"The server cannot use its {contents}: {cause}."
        raise Unavailable(message, code="storage_unavailable") from error
