"""What a model is doing: its workers' reports, joined with the requests that the front holds."""

import asyncio
from dataclasses import dataclass
from typing import Literal, TypeAlias, TypeVar

from msgspec import Struct
from msgspec.structs import astuple

from corral.pool.model import ServedModel
from corral.protocol.reports import Activity, Status
from corral.protocol.values import JobKind
from corral.service.context import RequestContext
from corral.service.runtime import Runtime
from corral.service.status.metrics import totals_of

S = TypeVar("S", bound=Struct)

WorkState: TypeAlias = Literal["waiting_for_model", "queued", "processing_prompt", "generating"]


@dataclass
class Work:
    """One choice, or one request that is of another kind or has not reached a worker."""

    state: WorkState
    request: RequestContext | None
    """It is None if the request has ended since its worker reported the work."""
    kind: JobKind | None = None
    progress: Activity | None = None
    """What a worker has reported of it."""


@dataclass
class ModelActivity:
    report: Status
    """The sum of its workers' reports."""
    work: list[Work]
    silent_seconds: float
    """How long a worker has not answered. While this is above 0, its part is from before."""

    @property
    def running(self) -> int:
        return len(self.work) - self.waiting

    @property
    def waiting(self) -> int:
        return sum(each.state in ("waiting_for_model", "queued") for each in self.work)


async def activity_of(runtime: Runtime, model: ServedModel) -> ModelActivity:
    instance, dispatcher = model.instance, runtime.dispatcher
    workers, report, work = instance.workers, Status(0, []), []
    polls = await asyncio.gather(*map(runtime.statuses.ask, workers))
    for worker, poll in zip(workers, polls, strict=True):
        own = poll.answer or Status(0, [])
        report = add_fields(report, own)
        report.totals = add_fields(report.totals, totals_of(worker))
        reported = own.activities
        if poll.silent_seconds:  # Requests have come and gone since its last report.
            reported = [each for each in reported if worker.has_job(each.job)]
            known = {each.job for each in reported}
            unseen = (job for job in dispatcher.sent if worker.has_job(job) and job not in known)
            work += [_unreported(*dispatcher.sent[job]) for job in unseen]
        for each in reported:
            sent = dispatcher.sent.get(each.job)
            work.append(Work(each.state, sent.request if sent else None, each.kind, each))
    if workers:
        work += [Work("queued", *each) for each in dispatcher.waiting(model)]
    waiting = filter(None, map(runtime.leasing.get, instance.waiting_tasks))
    work += [Work("waiting_for_model", request) for request in waiting]
    return ModelActivity(report, work, max((poll.silent_seconds for poll in polls), default=0.0))


def _unreported(request: RequestContext, kind: JobKind) -> Work:
    has_output = request.timeline.first_token_at is not None
    return Work("generating" if has_output else "queued", request, kind)


def add_fields(one: S, other: S) -> S:
    """Combine two workers' reports, by adding their counts and joining their lists."""
    pairs = zip(astuple(one), astuple(other), strict=True)
    return type(one)(*(add_fields(a, b) if isinstance(a, Struct) else a + b for a, b in pairs))
