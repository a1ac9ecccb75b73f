"""Handing a job to a model's worker, in its caller's name and when its turn has come."""

from typing import Literal, TypeAlias

from corral.access_settings import AccessSettings
from corral.pool.models import Model
from corral.pool.replies import Replies
from corral.protocol import Accepted, Activity, Embed, Generate, Rerank, Speak
from corral.service.admission import Admission
from corral.service.metrics import metrics_of
from corral.service.visit import VISIT

_Work: TypeAlias = Generate | Embed | Rerank | Speak

_KINDS: dict[type, Literal["completion", "embedding", "rerank", "speech"]] = {
    Generate: "completion",
    Embed: "embedding",
    Rerank: "rerank",
    Speak: "speech",
}


class Dispatcher:
    def __init__(self, settings: AccessSettings) -> None:
        self._settings = settings
        self._admissions: dict[tuple[str, int], Admission[Activity]] = {}

    async def submit(self, model: Model, job: _Work) -> tuple[Replies, int]:
        """Returns once the worker has accepted the job, with the number of its prompts' tokens."""
        visit, sequences = VISIT.get(), 1
        visit.notes["model"], job.caller = model.name, visit.caller
        if isinstance(job, Generate):
            sequences = len(job.prompts) * job.n
            # Or a reply's speed would give another's prompt away.
            if job.cache_scope is not None and self._settings.several_keys:
                job.cache_scope = visit.caller + job.cache_scope
        permit = await self._admission(model).enter(visit.caller, sequences, _queued(job))
        try:
            replies = await model.submit(job)
        except BaseException:
            permit.release()
            raise
        # These are called as events arrive, so a client that does not read holds no permit.
        replies.when_choice_ends = permit.finish_sequence
        replies.when_over.append(permit.release)
        tokens = (await replies.next(Accepted)).prompt_tokens
        if not isinstance(job, Generate):
            metrics_of(model.name).prompt_tokens.inc(tokens)
            visit.count("prompt_tokens", tokens)
        return replies, tokens

    def waiting(self, model: Model) -> list[Activity]:
        """The requests that the worker has not been told of yet."""
        return self._admission(model).waiting

    def _admission(self, model: Model) -> Admission[Activity]:
        settings, parallel = self._settings, model.facts.parallel
        if (key := (model.instance.name, parallel)) not in self._admissions:
            self._admissions[key] = Admission(
                parallel, settings.max_requests, several_keys=settings.several_keys
            )
        return self._admissions[key]


def _queued(job: _Work) -> Activity:
    return Activity(job=0, kind=_KINDS[type(job)], state="queued", prompt_tokens=0)
