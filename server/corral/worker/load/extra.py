"""Importing what needs an optional set of packages."""

from collections.abc import Iterator
from contextlib import contextmanager

from corral.errors import ModelError


@contextmanager
def speech_extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModelError(
            f"Speech needs corral's `speech` extra, and {error.name} is missing. Install it with "
            "`scripts/setup --extra speech`, or `pip install '.[speech]'` in corral's folder."
        ) from error
