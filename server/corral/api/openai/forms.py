"""Reading the form of an upload as it arrives, with its file going straight to the disk."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar, get_origin

from fastapi import Request
from fastapi.exceptions import RequestValidationError
from multipart import MultipartError, MultipartSegment, PushMultipartParser, parse_options_header
from pydantic import ValidationError

from corral.api.core import Body
from corral.errors import InvalidRequest

_MOST_PARTS, _MOST_TEXT_BYTES = 256, 2**16
_MOST_NAME_CHARACTERS = 255
_FORM_BYTES = 2**17
"""The most that a form adds to the size of its file."""

Form = TypeVar("Form", bound=Body)


def least_file_size(request: Request) -> int:
    return max(int(request.headers.get("content-length", 0)) - _FORM_BYTES, 1)


async def read_form(
    request: Request, shape: type[Form], write: Callable[[bytes], Awaitable[None]], example: str
) -> Form:
    """The form's `file` is the file's name, and `write` is given its bytes.

    `example` is the options with which curl would send such a form.
    """
    kind, options = parse_options_header(request.headers.get("content-type", ""))
    if kind != "multipart/form-data":
        raise InvalidRequest(f"Send the file as multipart/form-data, as in: curl {example}")
    try:
        fields = _nested(await _read_parts(request, options.get("boundary", ""), write), shape)
        return shape.model_validate(fields, strict=False)  # A form's numbers are text.
    except MultipartError as error:
        raise InvalidRequest(f"The form cannot be read: {error}.") from None
    except ValidationError as error:
        problems = [{**each, "loc": ("body", *each["loc"])} for each in error.errors()]
        raise RequestValidationError(problems, body=fields) from None


async def _read_parts(
    request: Request, boundary: str, write: Callable[[bytes], Awaitable[None]]
) -> list[tuple[str, bytearray]]:
    parts: list[tuple[str, bytearray]] = []
    name, value, text_bytes = "", bytearray(), 0
    with PushMultipartParser(boundary, max_segment_count=_MOST_PARTS) as form:
        async for piece in request.stream():
            for event in form.parse(piece):
                if isinstance(event, MultipartSegment):
                    name, value = (event.name or "")[:_MOST_NAME_CHARACTERS], bytearray()
                    parts.append((name, value))
                    if name == "file":
                        value += (event.filename or name)[:_MOST_NAME_CHARACTERS].encode()
                elif event and name == "file":
                    await write(event)
                elif event:
                    value += event
                    if (text_bytes := text_bytes + len(event)) > _MOST_TEXT_BYTES:
                        message = (
                            f"With {name}, the form has over {_MOST_TEXT_BYTES >> 10} KiB of text."
                        )
                        raise InvalidRequest(message, param=name.removesuffix("[]"))
    return parts


def _nested(parts: list[tuple[str, bytearray]], shape: type[Body]) -> dict[str, Any]:
    """`a[b]` is a member of `a`. The items of a list `a` come as `a[]`, as `a[0]` or as `a`."""
    lists = {name for name, it in shape.model_fields.items() if get_origin(it.annotation) is list}
    plain: dict[str, str] = {}
    groups: dict[str, Any] = {}
    for name, value in parts:
        outer, bracket, inner = name.removesuffix("]").partition("[")
        if not (text := value.decode(errors="replace")):  # Front ends send unset fields empty.
            continue
        if outer in lists:
            groups.setdefault(outer, []).append(text)
            continue
        members = groups.setdefault(outer, {}) if bracket else plain
        if (inner or outer) in members and not name.endswith("[]"):
            raise InvalidRequest(f"The form has {name} twice.", param=name)
        members[inner or outer] = text
    return plain | groups
