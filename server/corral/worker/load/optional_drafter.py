"""Telling the failures of a drafter that nobody asked for from those of the model."""

from collections.abc import Iterator
from contextlib import contextmanager

from corral.errors import CorralError, ModelError
from corral.protocol import Load


class OptionalDrafterFailed(ModelError):
    """The model may well load without its drafter."""


@contextmanager
def blaming_the_drafter(spec: Load) -> Iterator[None]:
    try:
        yield
    except CorralError as error:
        if spec.draft_path and spec.draft_is_optional:
            raise OptionalDrafterFailed(error.message) from error
        raise
