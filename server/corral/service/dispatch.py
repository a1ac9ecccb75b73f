"""Handing a job to a model's worker, in its caller's name and once it is admitted."""

from collections import defaultdict
from typing import NamedTuple, TypeAlias, TypeVar
from weakref import WeakKeyDictionary

from corral.config.access import AccessSettings
from corral.errors import Busy
from corral.pool.instance import Instance
from corral.pool.model import ServedModel
from corral.pool.replies import Replies
from corral.protocol.commands import Detokenize, EngineJob, Generate, ManageState, Speak, Tokenize
from corral.protocol.reports import Accepted, Event
from corral.protocol.values import JobKind
from corral.service.accounts.meter import Meter
from corral.service.accounts.usage import UsageBook
from corral.service.admission import Admission, Permit
from corral.service.context import RequestContext

_Query: TypeAlias = Tokenize | Detokenize | ManageState
"""A job that takes no place in a batch, and is answered by one event."""


class RequestsJob(NamedTuple):
    request: RequestContext
    kind: JobKind


_Admissions: TypeAlias = dict[tuple[int, bool, bool], Admission[RequestsJob]]
"""An instance's admissions, by its slots, by whether there are several keys, and by priority."""

E = TypeVar("E", bound=Event)

_SHORT_QUERIES, _LONG_QUERIES = 4, 1
"""How many short queries and how many long ones a worker is assumed to run at once."""


class _Count:
    """Counts a request among its key's open ones for a model, until its last `_Count` ends."""

    def __init__(self, requests: dict[RequestContext, int], context: RequestContext) -> None:
        self._requests, self._context = requests, context
        requests[context] = requests.get(context, 0) + 1

    def end(self, *_: object) -> None:
        if others := self._requests.pop(self._context) - 1:
            self._requests[self._context] = others

    def __enter__(self) -> None:
        pass

    __exit__ = end


class Dispatcher:
    def __init__(self, settings: AccessSettings, usage: UsageBook) -> None:
        self.settings = settings
        self.sent: dict[int, RequestsJob] = {}
        """The unfinished jobs that workers have, by their ids."""
        self._usage = usage
        self._admissions: WeakKeyDictionary[Instance, _Admissions] = WeakKeyDictionary()
        self._queries: dict[tuple[str, int], Admission[None]] = {}
        self._requests: defaultdict[tuple[str, str], dict[RequestContext, int]] = defaultdict(dict)
        """The open requests of each model and caller, each with its number of `_Count`s."""

    def counted(self, context: RequestContext, model: ServedModel) -> _Count:
        """Counts the request toward `max_requests`, from before it is rendered."""
        context.log_fields["model"] = model.name
        requests = self._requests[model.instance.name, context.scheduled_as]
        is_new = context not in requests and not context.is_background
        if is_new and len(requests) >= self.settings.max_requests:
            raise Busy(
                f"This model already has {len(requests)} of your requests, which is the "
                "server's max_requests. Send this one again when some have ended.",
                code="rate_limit_exceeded",
            )
        return _Count(requests, context)

    async def submit(
        self, context: RequestContext, model: ServedModel, job: EngineJob
    ) -> tuple[Replies, Meter]:
        """Returns once the worker has accepted the job."""
        sequences = 1
        if isinstance(job, Generate):
            sequences = len(job.prompts) * job.n
            # Each key has its own cache scope, because a fast reply would reveal that another key
            # had sent the same prompt.
            if job.cache_scope is not None and self.settings.several_keys:
                job.cache_scope = context.caller + job.cache_scope
        entry = RequestsJob(context, job.kind)
        with self.counted(context, model):
            admission = self._admission(model, background=context.is_background)
            permit = await admission.enter(context.caller, sequences, entry)
            context.when_admitted()
            replies = await self._send(context, model, job, permit)
        if not replies.over:
            self.sent[job.id] = entry
            replies.when_over.append(self._forget)
        meter = Meter(context, model, replies, self._usage)
        await replies.next(Accepted)
        return replies, meter

    async def query(
        self, context: RequestContext, model: ServedModel, job: _Query, answer: type[E]
    ) -> E:
        """Queries have permits of their own, and short ones do not wait for long ones."""
        at_once = _LONG_QUERIES if context.is_large else _SHORT_QUERIES
        if (key := (model.instance.name, at_once)) not in self._queries:
            self._queries[key] = Admission(at_once, several_keys=True)
        with self.counted(context, model):
            permit = await self._queries[key].enter(context.caller, 1, None)
            return await (await self._send(context, model, job, permit)).last(answer)

    def waiting(self, model: ServedModel) -> list[RequestsJob]:
        """The requests that the worker has not been told of yet."""
        return self._admission(model).waiting + self._admission(model, background=True).waiting

    def _forget(self, replies: Replies) -> None:
        del self.sent[replies.job.id]

    async def _send(
        self, context: RequestContext, model: ServedModel, job: EngineJob | _Query, permit: Permit
    ) -> Replies:
        job.caller, settings = context.scheduled_as, self.settings
        # An admin manages everyone's saved states. Without an admin key, each key has its own.
        if isinstance(job, Generate | ManageState) and settings.several_keys:
            job.owner = "" if settings.admin_key else context.caller
        try:
            if error := context.memory.eviction:
                raise error
            replies = await model.submit(job)
        except BaseException:
            permit.release()
            raise
        replies.count_unread = context.memory.count_reply
        if isinstance(job, Generate | Speak):
            context.memory.when_evicted.append(replies.cancel)
        # These are called as events arrive, so a client that does not read holds no permit.
        replies.when_choice_ends = permit.finish_sequence
        replies.when_over += [permit.release, self.counted(context, model).end]
        if replies.over:  # The worker had stopped before these callbacks were added.
            replies.close()
        return replies

    def _admission(self, model: ServedModel, *, background: bool = False) -> Admission[RequestsJob]:
        """Background jobs have permits of their own, so that no interactive job waits for one."""
        parallel = model.facts.parallel
        admissions = self._admissions.setdefault(model.instance, {})
        shared = background or self.settings.several_keys
        if (key := (parallel, shared, background)) not in admissions:
            admissions[key] = Admission(parallel, several_keys=shared)
        return admissions[key]
