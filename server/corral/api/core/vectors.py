"""Writing vectors into a JSON reply, for the embedding routes of every dialect."""

import struct
from typing import Annotated, TypeAlias

from pydantic import GetPydanticSchema


class Vector:
    """Little-endian float32, which becomes a JSON list only as its reply is written.

    Python's floats take eight times the memory, so only one vector is converted at a time.
    """

    def __init__(self, data: bytes) -> None:
        self._data = data

    def floats(self) -> tuple[float, ...]:
        return struct.unpack(f"<{len(self._data) // 4}f", self._data)


FloatList: TypeAlias = Annotated[Vector, GetPydanticSchema(lambda _, schema: schema(list[float]))]
"""A `Vector`, as the API's description shows it."""
