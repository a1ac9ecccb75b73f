"""Reading a model's headers once for each version of its files, however many requests ask."""

import asyncio
from collections.abc import Callable
from typing import Generic, TypeVar

from corral.errors import ModelError
from corral.pool.files import Version

T = TypeVar("T")


class HeaderCache(Generic[T]):
    """A real header takes a tenth of a second to parse, during which its thread holds the GIL."""

    def __init__(self, read: Callable[[], T]) -> None:
        self._read = read
        self._version: Version | None = None
        self._reading: asyncio.Task[T | ModelError] | None = None

    async def get(self, version: Version) -> T:
        if not self._reading or version != self._version:
            self._version = version
            self._reading = asyncio.create_task(asyncio.to_thread(self._attempt))
        result = await asyncio.shield(self._reading)
        if not isinstance(result, ModelError):
            return result
        # A file that could not be opened may be readable next time, and is cheap to try.
        if isinstance(result.__cause__, OSError):
            self._reading = None
        raise ModelError(result.message)

    def _attempt(self) -> T | ModelError:
        """The error is returned and not raised, as nobody may be left to catch it."""
        try:
            return self._read()
        except ModelError as error:
            return error
