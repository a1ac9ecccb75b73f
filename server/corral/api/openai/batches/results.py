"""The lines of a batch's output and error files, and the totals of those lines."""

from typing import Any, NamedTuple

import msgspec
from pydantic import BaseModel

from corral.api.openai.batches.lines import BadLine, Line
from corral.api.openai.batches.shapes import BatchError, BatchUsage, RequestCounts, new_id


class Answer(NamedTuple):
    """What a route replied."""

    status_code: int
    request_id: str
    body: bytes


class _Reply(msgspec.Struct):
    model: str
    usage: dict[str, Any]


class Progress(BaseModel):
    counts: RequestCounts = RequestCounts()
    usage: BatchUsage = BatchUsage()
    model: str | None = None
    result_bytes: int = 0

    @property
    def unanswered(self) -> int:
        return self.counts.total - self.counts.completed - self.counts.failed

    def add(self, answer: Answer) -> None:
        self.result_bytes += len(answer.body)
        if answer.status_code != 200:
            self.counts.failed += 1
            return
        reply, usage = msgspec.json.decode(answer.body, type=_Reply), self.usage
        self.counts.completed += 1
        self.model = self.model or reply.model
        # The Responses API has its own names for the same counts.
        used = {
            name.replace("prompt", "input").replace("completion", "output"): value
            for name, value in reply.usage.items()
        }
        read, written = used.get("input_tokens_details", {}), used.get("output_tokens_details", {})
        usage.input_tokens += used["input_tokens"]
        usage.output_tokens += used.get("output_tokens", 0)
        usage.total_tokens += used["total_tokens"]
        usage.input_tokens_details.cached_tokens += read.get("cached_tokens", 0)
        usage.output_tokens_details.reasoning_tokens += written.get("reasoning_tokens", 0)


def answered(line: Line, answer: Answer) -> bytes:
    response = answer._asdict() | {"body": msgspec.Raw(answer.body)}
    return _result(line.number, line.custom_id, response, None)


def refused(line: BadLine) -> bytes:
    number, error = line.number, line.error
    message = f"Line {number}: {error.message}"
    detail = BatchError(code=error.code, message=message, param=error.param, line=number)
    return _result(number, line.custom_id, None, detail.model_dump())


def _result(number: int, custom_id: str | None, response: object, error: object) -> bytes:
    head = {"id": new_id("batch_req_"), "custom_id": custom_id, "line": number}
    return msgspec.json.encode({**head, "response": response, "error": error}) + b"\n"
