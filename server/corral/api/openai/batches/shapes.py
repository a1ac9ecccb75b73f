"""Files and batches as clients see them. The catalog stores a batch in the same shape."""

import secrets
import time
from typing import Generic, Literal, TypeAlias, TypeVar

from pydantic import BaseModel, ConfigDict

T = TypeVar("T")

Endpoint: TypeAlias = Literal[
    "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/embeddings"
]
Ending: TypeAlias = Literal["completed", "failed", "expired", "cancelled"]
Status: TypeAlias = Literal["validating", "in_progress", "finalizing", "cancelling"] | Ending


def new_id(prefix: str) -> str:
    """Ids sort by age, so one still marks a place in a list after its object has been deleted."""
    return f"{prefix}{time.time_ns():016x}{secrets.token_hex(8)}"


def now() -> int:
    return int(time.time())


class _Shape(BaseModel):
    model_config = ConfigDict(json_schema_serialization_defaults_required=True)


class File(_Shape):
    id: str
    object: Literal["file"] = "file"
    bytes: int
    created_at: int
    expires_at: int
    filename: str
    purpose: Literal["batch", "batch_output"]
    status: Literal["processed"] = "processed"
    status_details: None = None


class DeletedFile(_Shape):
    id: str
    object: Literal["file"] = "file"
    deleted: bool = True


class BatchError(_Shape):
    code: str | None
    message: str
    param: str | None = None
    line: int | None = None


class BatchErrors(_Shape):
    object: Literal["list"] = "list"
    data: list[BatchError]


class RequestCounts(_Shape):
    total: int = 0
    completed: int = 0
    failed: int = 0


class InputDetails(_Shape):
    cached_tokens: int = 0


class OutputDetails(_Shape):
    reasoning_tokens: int = 0


class BatchUsage(_Shape):
    input_tokens: int = 0
    input_tokens_details: InputDetails = InputDetails()
    output_tokens: int = 0
    output_tokens_details: OutputDetails = OutputDetails()
    total_tokens: int = 0


class BatchState(_Shape):
    """The fields of a batch that hold none of its client's text."""

    id: str
    object: Literal["batch"] = "batch"
    endpoint: Endpoint
    model: str | None = None
    """The model that answered first."""
    status: Status = "validating"
    request_counts: RequestCounts = RequestCounts()
    usage: BatchUsage = BatchUsage()
    created_at: int
    expires_at: int
    in_progress_at: int | None = None
    finalizing_at: int | None = None
    cancelling_at: int | None = None
    completed_at: int | None = None
    failed_at: int | None = None
    expired_at: int | None = None
    cancelled_at: int | None = None

    @property
    def ended_at(self) -> int | None:
        return self.completed_at or self.failed_at or self.expired_at or self.cancelled_at

    def enter(self, status: Status) -> None:
        self.status = status
        setattr(self, f"{status}_at", now())


class Batch(BatchState):
    input_file_id: str
    completion_window: str
    metadata: dict[str, str] | None = None
    output_file_id: str | None = None
    error_file_id: str | None = None
    errors: BatchErrors | None = None
    """Why the batch failed or, while it runs, what it is waiting for."""


class KeysBatch(BatchState):
    key: str | None
    """The name of its key. It is null if there are no keys, or this server lacks that one."""


class Page(_Shape, Generic[T]):
    object: Literal["list"] = "list"
    data: list[T]
    first_id: str | None
    last_id: str | None
    has_more: bool


def page(found: list[File] | list[Batch] | list[KeysBatch], limit: int) -> dict[str, object]:
    """`found` has one item beyond `limit` if there are more."""
    data = [each.model_dump() for each in found[:limit]]
    first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
    ends = {"first_id": first, "last_id": last, "has_more": len(found) > limit}
    return {"object": "list", "data": data, **ends}
