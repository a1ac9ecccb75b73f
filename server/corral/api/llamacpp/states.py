"""`POST /slots/{id_slot}`."""

from typing import Annotated, Literal, NotRequired

from fastapi import APIRouter, Path, Response
from pydantic import Field
from typing_extensions import TypedDict

from corral.api.core import Access, Body, Json, JsonRoute, TheService
from corral.errors import InvalidRequest

router = APIRouter(route_class=JsonRoute, tags=["llama-server"])


class StateBody(Body):
    model: str | None = None
    filename: str | None = Field(
        None, max_length=128, pattern=r"^[A-Za-z0-9_-][A-Za-z0-9._-]*$", description="Not a path."
    )


class ManagedState(TypedDict):
    """`n_written` and `n_read` are bytes, and the other counts are tokens."""

    id_slot: int
    filename: str | None
    n_saved: NotRequired[int]
    n_written: NotRequired[int]
    n_restored: NotRequired[int]
    n_read: NotRequired[int]
    n_erased: NotRequired[int]


@router.post("/slots/{id_slot}", response_model=ManagedState)
@Access.ADMIN_IF_SET
async def manage_state(
    id_slot: Annotated[int, Path(ge=0, le=255)],
    action: Literal["save", "restore", "erase"],
    service: TheService,
    body: StateBody | None = None,
    model: str | None = None,
) -> Response:
    """Save the state of the last request with this `id_slot`, restore one, or erase one."""
    body = body or StateBody.model_validate({})
    if action != "erase" and not body.filename:
        raise InvalidRequest(f"filename: Field required to {action}.", param="filename")
    done = await service.manage_state(body.model or model, action, id_slot, body.filename or "")
    counts = {
        "save": {"n_saved": done.tokens, "n_written": done.size},
        "restore": {"n_restored": done.tokens, "n_read": done.size},
        "erase": {"n_erased": done.tokens},
    }
    return Json({"id_slot": id_slot, "filename": body.filename, **counts[action]})
