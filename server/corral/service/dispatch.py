"""Handing a job to a model's worker, in its caller's name and when its turn has come."""

from collections import defaultdict
from typing import Literal, TypeAlias, TypeVar

from corral.config.access import AccessSettings
from corral.errors import Busy
from corral.pool.model import ServedModel
from corral.pool.replies import Replies
from corral.protocol import (
    Accepted,
    Activity,
    Detokenize,
    Embed,
    Event,
    Generate,
    ManageState,
    Rerank,
    Speak,
    Tokenize,
)
from corral.service.admission import Admission, Permit
from corral.service.context import VISIT, RequestContext
from corral.service.metrics import metrics_of
from corral.service.threads import LARGE_BYTES

_Work: TypeAlias = Generate | Embed | Rerank | Speak
_Query: TypeAlias = Tokenize | Detokenize | ManageState
"""A job that takes no place in a batch, and is answered by one event."""

E = TypeVar("E", bound=Event)

_KINDS: dict[type, Literal["completion", "embedding", "rerank", "speech"]] = {
    Generate: "completion",
    Embed: "embedding",
    Rerank: "rerank",
    Speak: "speech",
}
_SHORT_QUERIES, _LONG_QUERIES = 4, 1
"""How many of each a worker is taken to run at once."""


class _Place:
    """A request's place among those of its key for one model. It may hold several."""

    def __init__(self, requests: dict[RequestContext, int], visit: RequestContext) -> None:
        self._requests, self._visit = requests, visit
        requests[visit] = requests.get(visit, 0) + 1

    def leave(self, *_: object) -> None:
        if others := self._requests.pop(self._visit) - 1:
            self._requests[self._visit] = others

    def __enter__(self) -> None:
        pass

    __exit__ = leave


class Dispatcher:
    def __init__(self, settings: AccessSettings) -> None:
        self._settings = settings
        self._admissions: dict[tuple[str, int], Admission[Activity]] = {}
        self._queries: dict[tuple[str, int], Admission[None]] = {}
        self._requests: defaultdict[tuple[str, str], dict[RequestContext, int]] = defaultdict(dict)
        """By model and key. A request counts once, however many places it holds."""

    def place(self, model: ServedModel) -> _Place:
        """Counts the request toward `max_requests`, from before it is rendered."""
        visit = VISIT.get()
        visit.notes["model"] = model.name
        requests = self._requests[model.instance.name, visit.caller]
        if visit not in requests and len(requests) >= self._settings.max_requests:
            raise Busy(
                f"This model already has {len(requests)} of your requests, which is the "
                "server's max_requests. Send this one again when some have ended.",
                code="rate_limit_exceeded",
            )
        return _Place(requests, visit)

    async def submit(self, model: ServedModel, job: _Work) -> tuple[Replies, int]:
        """Returns once the worker has accepted the job, with the number of its prompts' tokens."""
        visit, sequences = VISIT.get(), 1
        if isinstance(job, Generate):
            sequences = len(job.prompts) * job.n
            # Each key has its own cache scope, because a fast reply would reveal that another key
            # had sent the same prompt.
            if job.cache_scope is not None and self._settings.several_keys:
                job.cache_scope = visit.caller + job.cache_scope
        with self.place(model):
            permit = await self._admission(model).enter(visit.caller, sequences, _queued(job))
            replies = await self._send(model, job, permit)
        tokens = (await replies.next(Accepted)).prompt_tokens
        if not isinstance(job, Generate):
            metrics_of(model.name).prompt_tokens.inc(tokens)
            visit.count("prompt_tokens", tokens)
        return replies, tokens

    async def query(self, model: ServedModel, job: _Query, answer: type[E]) -> E:
        """Queries have permits of their own, and short ones do not wait for long ones."""
        visit = VISIT.get()
        at_once = _LONG_QUERIES if visit.body_bytes > LARGE_BYTES else _SHORT_QUERIES
        if (key := (model.instance.name, at_once)) not in self._queries:
            self._queries[key] = Admission(at_once, several_keys=True)
        with self.place(model):
            permit = await self._queries[key].enter(visit.caller, 1, None)
            return await (await self._send(model, job, permit)).last(answer)

    def waiting(self, model: ServedModel) -> list[Activity]:
        """The requests that the worker has not been told of yet."""
        return self._admission(model).waiting

    async def _send(self, model: ServedModel, job: _Work | _Query, permit: Permit) -> Replies:
        visit = VISIT.get()
        job.caller = visit.caller
        try:
            replies = await model.submit(job)
        except BaseException:
            permit.release()
            raise
        replies.count_unread = visit.memory.count_reply
        if isinstance(job, Generate | Speak):
            visit.memory.when_evicted.append(replies.cancel)
        # These are called as events arrive, so a client that does not read holds no permit.
        replies.when_choice_ends = permit.finish_sequence
        replies.when_over += [permit.release, self.place(model).leave]
        if replies.over:  # Its worker had stopped.
            replies.close()
        return replies

    def _admission(self, model: ServedModel) -> Admission[Activity]:
        parallel = model.facts.parallel
        if (key := (model.instance.name, parallel)) not in self._admissions:
            self._admissions[key] = Admission(parallel, several_keys=self._settings.several_keys)
        return self._admissions[key]


def _queued(job: _Work) -> Activity:
    return Activity(job=0, kind=_KINDS[type(job)], state="queued", prompt_tokens=0)
