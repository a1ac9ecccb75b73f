"""Reading a JSONL file of requests. A line that is not a request is refused by itself."""

import json
from collections.abc import Generator
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from corral.api.core.parsing import measure, parse
from corral.errors import CorralError, InvalidRequest, TooLarge

MOST_LINE_BYTES = 64 * 2**20
MOST_REQUESTS = 500_000

_PROMPT_FIELDS = (
    *("model", "lora", "cache_salt", "tools", "instructions", "previous_response_id"),
    *("messages", "input", "prompt"),
)
"""The fields that decide what two requests can share, in the order in which a prompt has them."""
_MOST_PREFIX_BYTES = 2**20
_EXAMPLE = '{"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": {...}}'


class _Envelope(msgspec.Struct):
    custom_id: Annotated[str, msgspec.Meta(min_length=1, max_length=1024)]
    body: dict[str, Any]
    method: Literal["POST", "post"] = "POST"
    url: str | None = None


class Line(NamedTuple):
    number: int
    custom_id: str
    model: str
    body: bytes


class Request(NamedTuple):
    line: Line
    url: str | None
    prefix: bytes
    """Sorting by this puts each request beside those whose prompts begin most like its own."""


class BadLine(NamedTuple):
    number: int
    custom_id: str | None
    error: CorralError


def read_requests(path: Path) -> Generator[Request | BadLine]:
    """Lines are numbered as an editor numbers them. Raises if the file as a whole is at fault."""
    count = 0
    for number, text in enumerate(_lines(path), 1):
        if text is not None and not text.strip().lstrip("\ufeff"):
            continue
        if (count := count + 1) > MOST_REQUESTS:
            message = f"The file has over {MOST_REQUESTS:,} requests. Split it into several."
            raise TooLarge(message, code="too_many_tasks")
        yield _request(number, text)


def _lines(path: Path) -> Generator[str | None]:
    """None stands for a line that is too long."""
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.read(4))
    try:
        # A byte that is not UTF-8 passes through, so that only its own line fails.
        with path.open(encoding=encoding, errors="surrogateescape") as file:
            while text := file.readline(MOST_LINE_BYTES + 1):
                yield text if len(text) <= MOST_LINE_BYTES else None
                while text and not text.endswith("\n"):
                    text = file.readline(MOST_LINE_BYTES)
    except UnicodeError:
        raise InvalidRequest(
            "The file is not text. Save it as UTF-8.", code="invalid_file"
        ) from None


def _request(number: int, text: str | None) -> Request | BadLine:
    given = None
    try:
        given = _parsed(text)
        envelope = _envelope(given)
    except CorralError as error:
        custom_id = given.get("custom_id") if isinstance(given, dict) else None
        return BadLine(number, custom_id[:1024] if isinstance(custom_id, str) else None, error)
    body, model = envelope.body, str(envelope.body.get("model"))[:256]
    prefix = msgspec.json.encode([body.get(name) for name in _PROMPT_FIELDS], order="sorted")
    line = Line(number, envelope.custom_id, model, msgspec.json.encode(body))
    return Request(line, envelope.url, prefix[:_MOST_PREFIX_BYTES])


def _parsed(text: str | None) -> Any:
    if text is None or len(data := bytearray(text, "utf-8", "surrogateescape")) > MOST_LINE_BYTES:
        message = f"It is over the limit of {MOST_LINE_BYTES >> 20} MiB."
        raise TooLarge(message, code="request_too_large")
    try:
        return parse(data, measure(data))
    except InvalidRequest as error:
        message = f"{error.message} Write each request on one line, in UTF-8."
        raise InvalidRequest(message, code="invalid_json_line") from None


def _envelope(given: object) -> _Envelope:
    try:
        envelope = msgspec.convert(given, _Envelope)
    except msgspec.ValidationError as error:
        message = f"{str(error)[:200]}. A line is like {_EXAMPLE}."
        raise InvalidRequest(message, code="invalid_request") from None
    if envelope.body.get("stream"):
        message = "A batch cannot stream. Leave stream out."
        raise InvalidRequest(message, param="body.stream", code="unsupported_parameter")
    return envelope
