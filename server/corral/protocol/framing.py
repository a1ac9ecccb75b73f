"""A frame is a four-byte length, and then a MessagePack list of messages."""

from collections.abc import Sequence
from functools import reduce
from operator import or_
from typing import TYPE_CHECKING, Generic, TypeAlias, TypeVar

import msgspec

from corral.protocol.commands import Cancel, Job, Load, Ping
from corral.protocol.reports import Event, LoadFailed, Loading, Pong, Ready


def _leaves(base: type[msgspec.Struct]) -> list[type[msgspec.Struct]]:
    return [leaf for each in base.__subclasses__() for leaf in _leaves(each)] or [base]


if TYPE_CHECKING:
    AnyJob: TypeAlias = Job
    AnyEvent: TypeAlias = Event
else:  # msgspec decodes only the classes that a union names, so these name every subclass.
    AnyJob, AnyEvent = (reduce(or_, _leaves(base)) for base in (Job, Event))

Command: TypeAlias = Load | Cancel | Ping | AnyJob
Report: TypeAlias = Loading | Ready | LoadFailed | Pong | AnyEvent

HEADER_SIZE = 4

M = TypeVar("M")


def frame(messages: Sequence[Command | Report]) -> bytes:
    body = msgspec.msgpack.encode(messages)
    return len(body).to_bytes(HEADER_SIZE) + body


class Unframer(Generic[M]):
    """Turns the bytes of a stream, however they are cut, back into messages."""

    def __init__(self, frame_type: type[list[M]]) -> None:
        self._decoder = msgspec.msgpack.Decoder(frame_type)
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[M]:
        buffer = self._buffer
        buffer += data
        messages: list[M] = []
        while len(buffer) >= (end := HEADER_SIZE + int.from_bytes(buffer[:HEADER_SIZE])):
            messages += self._decoder.decode(buffer[HEADER_SIZE:end])
            del buffer[:end]
        return messages
