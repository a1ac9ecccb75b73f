"""Reading the form of an upload as it arrives, with its file going straight to the disk."""

import asyncio
from typing import Any, BinaryIO

from fastapi import Request
from multipart import MultipartError, MultipartSegment, PushMultipartParser, parse_options_header

from corral.errors import InvalidRequest, TooLarge

MOST_FILE_BYTES = 512 * 2**20

_MOST_PARTS, _MOST_FIELD_BYTES = 16, 1024
_MOST_NAME_CHARACTERS = 255


async def read_form(request: Request, target: BinaryIO) -> dict[str, Any]:
    """The fields, with `a[b]` as a member of `a`. The value of `file` is the file's name."""
    kind, options = parse_options_header(request.headers.get("content-type", ""))
    if kind != "multipart/form-data":
        raise InvalidRequest(
            "Send the file as multipart/form-data, as in: curl -F purpose=batch -F file=@in.jsonl"
        )
    fields: dict[str, bytes] = {}
    try:
        with PushMultipartParser(
            options.get("boundary", ""), max_segment_count=_MOST_PARTS
        ) as form:
            name = ""
            async for piece in request.stream():
                for event in form.parse(piece):
                    if isinstance(event, MultipartSegment):
                        if (name := event.name or "") in fields:
                            raise InvalidRequest(f"The form has {name} twice.", param=name)
                        fields[name] = b""
                        if name == "file":
                            fields[name] = (event.filename or name)[:_MOST_NAME_CHARACTERS].encode()
                    elif event and name == "file":
                        check_size(target.tell() + len(event))
                        await asyncio.to_thread(target.write, event)
                    elif event:
                        fields[name] = (fields[name] + event)[:_MOST_FIELD_BYTES]
    except MultipartError as error:
        raise InvalidRequest(f"The form cannot be read: {error}.") from None
    return _nested(fields)


def check_size(size: int) -> None:
    if size > MOST_FILE_BYTES:
        message = f"The file is over the limit of {MOST_FILE_BYTES >> 20} MiB. Split it."
        raise TooLarge(message, param="file")


def _nested(fields: dict[str, bytes]) -> dict[str, Any]:
    plain: dict[str, str] = {}
    groups: dict[str, dict[str, str]] = {}
    for name, value in fields.items():
        outer, bracket, inner = name.removesuffix("]").partition("[")
        members = groups.setdefault(outer, {}) if bracket else plain
        members[inner or outer] = value.decode(errors="replace")
    return {**plain, **groups}
