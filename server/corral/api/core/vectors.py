"""Writing vectors into a JSON reply, for the embedding routes of every dialect."""

import struct
from typing import Annotated, TypeAlias

import msgspec
from fastapi import Response
from pydantic import GetPydanticSchema

from corral.api.core.replies import Json
from corral.service import Embeddings, RequestContext
from corral.service.threads import LARGE_BYTES


class Vector:
    """Little-endian float32, which becomes a JSON list only as its reply is written."""

    def __init__(self, data: bytes) -> None:
        self._data = data

    def floats(self) -> tuple[float, ...]:
        return struct.unpack(f"<{len(self._data) // 4}f", self._data)


FloatList: TypeAlias = Annotated[Vector, GetPydanticSchema(lambda _, schema: schema(list[float]))]
"""A `Vector`, as the API's description shows it."""


async def vectors_response(context: RequestContext, reply: object, of: Embeddings) -> Response:
    """Converts one `Vector` at a time, since Python's floats take eight times the memory."""
    encode = msgspec.json.Encoder(enc_hook=Vector.floats).encode
    large = sum(map(len, of.vectors)) > LARGE_BYTES
    content = await context.run_in_thread(encode, reply) if large else encode(reply)
    return Response(content, media_type=Json.media_type)
