"""One method for each thing that a client can ask."""

import math
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple, TypeVar
from weakref import WeakKeyDictionary

from corral.chat.conversation import Conversation, OutputFormat
from corral.chat.parser.reply import ReplyParser
from corral.chat.template.chat_template import RenderedChat
from corral.config.overflow import OverflowOptions
from corral.errors import InvalidRequest, Unavailable
from corral.pool.children import DeviceList
from corral.pool.model import ServedModel
from corral.pool.models import Pool
from corral.pool.replies import SCORE_BYTES
from corral.protocol import (
    Detokenize,
    Detokenized,
    Device,
    Devices,
    Embed,
    Generate,
    Infill,
    ListDevices,
    ManageState,
    Prompt,
    Rendered,
    ReportStatus,
    Rerank,
    Scores,
    StateManaged,
    Status,
    Tokenize,
    Tokenized,
    Vectors,
)
from corral.renderer.client import Renderers, Template
from corral.renderer.messages import TemplateSource
from corral.service.context import VISIT
from corral.service.dispatch import Dispatcher
from corral.service.generation import Generation, GenerationRequest
from corral.service.media import choose_for, rendered, requester, with_usable_media, within_senses
from corral.service.memory import MOST_REPLY_BYTES

T = TypeVar("T")

MOST_CHOICES = 2048
MOST_ECHOED = 2**21
"""Characters or token ids, over all of a request's choices."""
MOST_SCORES = MOST_REPLY_BYTES // SCORE_BYTES

_VALUE_BYTES = 28
"""The memory of one value of a vector, packed and as JSON."""
_TOKEN_BYTES, _PIECE_BYTES = 48, 400
"""The memory of one token in the answer to `Tokenize`, without its piece and with it."""
_MOST_TOKENS, _MOST_PIECES = 2**22, 2**18
"""A worker answers with no more than these."""
_SPELLING_BYTES, _MOST_SPELLING_BYTES = 256, 96 * 2**20
"""The memory of the answer to `Detokenize`, for each token and in all."""


@dataclass(frozen=True, slots=True)
class Embeddings:
    model: str
    vectors: list[bytes]
    """Little-endian float32."""
    prompt_tokens: int
    truncated: list[int]
    """The inputs that were cut."""


class Ranked(NamedTuple):
    document: int
    logit: float

    @property
    def probability(self) -> float:
        if self.logit >= 0:
            return 1 / (1 + math.exp(-self.logit))
        return math.exp(self.logit) / (1 + math.exp(self.logit))  # the form that cannot overflow


@dataclass(frozen=True, slots=True)
class Ranking:
    model: str
    best_first: list[Ranked]
    prompt_tokens: int
    truncated: frozenset[int]
    """The documents that were cut, or whose query was."""


class Service:
    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.renderers = Renderers()
        self.dispatcher = Dispatcher(pool.settings)
        self._devices = DeviceList()
        self._templates: WeakKeyDictionary[ServedModel, Template] = WeakKeyDictionary()

    async def generate(self, request: GenerationRequest) -> Generation:
        """Returns once the request is known to be sound, before any token is generated."""
        prompt, output = request.prompt, request.output
        VISIT.get().cache_scope = request.cache_salt if request.cache_prompt else None
        if isinstance(prompt, Conversation):
            model = await choose_for(self.pool, request.model, prompt)

            async def reply_to(conversation: Conversation) -> Generation:
                turn = await rendered(self.template(model), conversation, output, request.n)
                job = self._job(model, request, [turn.rendered])
                job.grammar, job.reasoning, job.tagged = turn.grammar, turn.reasoning, turn.tagged
                return await self._start(model, request, job, turn.parser)

            return await self._with_conversation(model, prompt, reply_to)
        model = await self.pool.choose(
            request.model, "infill" if isinstance(prompt, Infill) else "complete"
        )
        with self.dispatcher.place(model):
            job = self._job(model, request, [*prompt] if isinstance(prompt, list) else [prompt])
            job.grammar = (
                await self.renderers.answer_grammar(output, requester()) if output else None
            )
            return await self._start(model, request, job)

    async def render(
        self, name: str | None, conversation: Conversation, output: OutputFormat | None = None
    ) -> RenderedChat:
        model = await self.pool.choose(name, "chat")
        with self.dispatcher.place(model):
            conversation = await within_senses(model, conversation)
            return await rendered(self.template(model), conversation, output)

    async def prompt_tokens(self, name: str | None, conversation: Conversation) -> list[int]:
        """The tokens that a reply to the conversation would start from."""
        model = await choose_for(self.pool, name, conversation)

        async def tokenize(conversation: Conversation) -> Tokenized:
            turn = await rendered(self.template(model), conversation)
            return await self.tokenize(model.name, Tokenize(turn.rendered))

        return (await self._with_conversation(model, conversation, tokenize)).tokens

    async def embed(self, name: str | None, job: Embed) -> Embeddings:
        model = await self.pool.choose(name, "embed")
        values = len(job.inputs) * min(job.dimensions or math.inf, model.facts.dimensions)
        with self.dispatcher.place(model):
            await VISIT.get().memory.reserve("vectors", int(values) * _VALUE_BYTES)
            replies, tokens = await self.dispatcher.submit(model, job)
        vectors = await replies.last(Vectors)
        return Embeddings(model.name, vectors.rows, tokens, vectors.truncated)

    async def rerank(self, name: str | None, job: Rerank) -> Ranking:
        model = await self.pool.choose(name, "rerank")
        replies, tokens = await self.dispatcher.submit(model, job)
        scores = await replies.last(Scores)
        ranked = [Ranked(*scored) for scored in enumerate(scores.logits)]
        ranked.sort(key=lambda each: -each.logit)
        return Ranking(model.name, ranked, tokens, frozenset(scores.truncated))

    async def tokenize(self, name: str | None, job: Tokenize, *, earlier: int = 0) -> Tokenized:
        """`earlier` is the number of tokens that the request keeps from other calls."""
        model = await self.pool.choose(name)
        text = job.text if isinstance(job.text, str) else job.text.text
        tokens = len(text) * (1 if text.isascii() else 3)  # A token is at least a byte.
        size = _TOKEN_BYTES * (earlier + min(tokens, _MOST_TOKENS))
        size += _PIECE_BYTES * min(tokens, _MOST_PIECES) if job.with_pieces else 0
        with self.dispatcher.place(model):
            await VISIT.get().memory.reserve("tokens", size)
            return await self.dispatcher.query(model, job, Tokenized)

    async def detokenize(self, name: str | None, job: Detokenize) -> str:
        model = await self.pool.choose(name)
        with self.dispatcher.place(model):
            size = min(_SPELLING_BYTES * len(job.tokens), _MOST_SPELLING_BYTES)
            await VISIT.get().memory.reserve("text", size)
            return (await self.dispatcher.query(model, job, Detokenized)).text

    async def manage_state(self, name: str | None, job: ManageState) -> StateManaged:
        model = await self.pool.choose(name, "complete")
        job.owner = self._owner_of_states()
        return await self.dispatcher.query(model, job, StateManaged)

    async def status(self, model: ServedModel) -> Status:
        """Watching a model neither loads it nor keeps it loaded."""
        if worker := model.instance.running:
            with suppress(Unavailable):
                status = await worker.submit(ReportStatus(caller=VISIT.get().caller)).last(Status)
                status.activities += self.dispatcher.waiting(model)
                return status
        return Status(0, [])

    async def devices(self) -> list[Device]:
        """Workers may have different builds of llama.cpp, so one of each is asked."""
        instances = self.pool.instances
        builds = {each.settings.lib_variant: each.running for each in instances if each.running}
        found: dict[str, Device] = {}
        for worker in builds.values():
            with suppress(Unavailable):
                listed = await worker.submit(ListDevices(caller=VISIT.get().caller)).last(Devices)
                found |= {device.name: device for device in listed.devices}
        return list(found.values()) or await self._devices.recent()

    def template(self, model: ServedModel) -> Template:
        source = TemplateSource.of(model.facts)  # The file may have changed between two loads.
        if model not in self._templates or self._templates[model].source != source:
            self._templates[model] = Template(self.renderers, source)
        return self._templates[model]

    async def _with_conversation(
        self,
        model: ServedModel,
        conversation: Conversation,
        use: Callable[[Conversation], Awaitable[T]],
    ) -> T:
        with self.dispatcher.place(model):
            return await with_usable_media(model, conversation, self.pool.settings.media_hosts, use)

    def _job(
        self, model: ServedModel, request: GenerationRequest, prompts: list[Prompt]
    ) -> Generate:
        # Neither kind of prompt can slide, and clients should not have to undo a model's default.
        scored = request.echo and request.logprobs is not None
        fixed = scored or any(isinstance(each, Rendered) and each.media for each in prompts)
        return Generate(
            prompts=prompts,
            sampling=request.sampling.over(model.sampling),
            n=request.n,
            max_tokens=request.max_tokens,
            stop=request.stop,
            logprobs=request.logprobs,
            echo=request.echo,
            labels=list(request.labels),
            adapters=model.adapters if request.lora is None else model.chosen(request.lora),
            sliding=request.overflow.sliding(OverflowOptions() if fixed else model.settings),
            cache_scope=request.cache_salt if request.cache_prompt else None,
            slot=request.slot,
            owner=self._owner_of_states(),
            prediction=request.prediction,
        )

    async def _start(
        self,
        model: ServedModel,
        request: GenerationRequest,
        job: Generate,
        parser: Callable[[], ReplyParser] | None = None,
    ) -> Generation:
        _check_choices(job)
        replies, tokens = await self.dispatcher.submit(model, job)
        _check_scores(job, tokens)
        return Generation(
            model.name,
            replies,
            prompts=len(job.prompts),
            n=job.n,
            prompt_tokens=tokens,
            parser=parser,
            hides_reasoning=request.hides_reasoning,
        )

    def _owner_of_states(self) -> str:
        """An admin manages everyone's slots and saved states. With none, each key has its own."""
        settings = self.pool.settings
        return VISIT.get().caller if settings.several_keys and not settings.admin_key else ""


def _check_choices(job: Generate) -> None:
    if len(job.prompts) * job.n > MOST_CHOICES:
        raise InvalidRequest(
            f"{len(job.prompts)} prompts times n of {job.n} is over the limit of "
            f"{MOST_CHOICES} choices in one request.",
            param="n",
        )
    if job.echo:
        length = sum(len(each) for each in job.prompts if isinstance(each, str | list))
        if length * job.n > MOST_ECHOED:
            raise InvalidRequest(
                f"{length} characters or token ids times n of {job.n} is over the limit of "
                f"{MOST_ECHOED} that one request may echo.",
                param="echo",
            )


def _check_scores(job: Generate, prompt_tokens: int) -> None:
    """A prompt's scores all arrive at once, too late to be counted as a reply's are."""
    echoed = prompt_tokens * job.n if job.echo and job.logprobs is not None else 0
    if (scores := echoed * (1 + (job.logprobs or 0))) > MOST_SCORES:
        raise InvalidRequest(
            f"{echoed} echoed tokens with logprobs of {job.logprobs} make {scores} log "
            f"probabilities, which is over the limit of {MOST_SCORES} in one reply.",
            param="logprobs",
        )
