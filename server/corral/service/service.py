"""One method for each thing that a client can ask."""

import math
import struct
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary

from corral.chat.conversation import Conversation, OutputFormat
from corral.chat.orders import TemplateSource
from corral.chat.template import Turn
from corral.errors import InvalidRequest, Unavailable
from corral.overflow_options import OverflowOptions
from corral.pool.children import DeviceList
from corral.pool.models import Model, Pool
from corral.protocol import (
    Ability,
    Detokenize,
    Detokenized,
    Device,
    Devices,
    Embed,
    Generate,
    Infill,
    ListDevices,
    ManageState,
    Rendered,
    ReportStatus,
    Rerank,
    Scores,
    StateManaged,
    Status,
    Text,
    Tokenize,
    Tokenized,
    Vectors,
)
from corral.service.dispatch import Dispatcher
from corral.service.generation import Generation, GenerationRequest
from corral.service.media import download
from corral.service.rendering import Renderers, Template
from corral.service.visit import VISIT

MOST_CHOICES = 2048
MOST_ECHOED_ALTERNATIVES = 2**20
"""A prompt's scores are decoded, and later encoded, in one call that stops the event loop."""


@dataclass(frozen=True, slots=True)
class Embeddings:
    model: str
    vectors: list[bytes]
    """Little-endian float32."""
    prompt_tokens: int

    def floats(self) -> list[tuple[float, ...]]:
        return [struct.unpack(f"<{len(vector) // 4}f", vector) for vector in self.vectors]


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
    """The documents that were cut to fit the model's context."""


class Service:
    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.renderers = Renderers()
        self.dispatcher = Dispatcher(pool.settings)
        self._devices = DeviceList()
        self._templates: WeakKeyDictionary[Model, Template] = WeakKeyDictionary()

    async def generate(self, request: GenerationRequest) -> Generation:
        """Returns once the request is known to be sound, before any token is generated."""
        prompt, output = request.prompt, request.output
        model = await self.pool.choose(request.model, *_abilities_for(prompt))
        job = Generate(
            prompts=[],
            sampling=request.sampling.over(model.sampling),
            n=request.n,
            max_tokens=request.max_tokens,
            stop=request.stop,
            logprobs=request.logprobs,
            echo=request.echo,
            labels=list(request.labels),
            adapters=model.adapters if request.lora is None else model.chosen(request.lora),
            cache_scope=request.cache_salt if request.cache_prompt else None,
            slot=request.slot,
            owner=self._owner_of_states(),
            prediction=request.prediction,
        )
        parser = None
        if isinstance(prompt, Conversation):
            turn = await self.template(model).turn(prompt, output)
            await download(turn.rendered.media, self.pool.settings.media_hosts)
            job.prompts, parser = [turn.rendered], turn.parser
            job.grammar, job.reasoning, job.tagged = turn.grammar, turn.reasoning, turn.tagged
        else:
            job.prompts = [*prompt] if isinstance(prompt, list) else [prompt]
            job.grammar = await self.renderers.answer_grammar(output) if output else None
        # Neither kind of prompt can slide, and clients should not have to undo a model's default.
        scored = job.echo and job.logprobs is not None
        fixed = scored or any(isinstance(each, Rendered) and each.media for each in job.prompts)
        job.sliding = request.overflow.sliding(OverflowOptions() if fixed else model.settings)
        if len(job.prompts) * job.n > MOST_CHOICES:
            raise InvalidRequest(
                f"{len(job.prompts)} prompts times n of {job.n} is over the limit of "
                f"{MOST_CHOICES} choices in one request.",
                param="n",
            )
        replies, tokens = await self.dispatcher.submit(model, job)
        if job.echo and tokens * job.n * (job.logprobs or 0) > MOST_ECHOED_ALTERNATIVES:
            raise InvalidRequest(
                f"{tokens * job.n} echoed tokens times logprobs of {job.logprobs} is over the "
                f"limit of {MOST_ECHOED_ALTERNATIVES} alternatives in one request.",
                param="logprobs",
            )
        return Generation(
            model.name,
            replies,
            prompts=len(job.prompts),
            n=job.n,
            prompt_tokens=tokens,
            parser=parser,
        )

    async def render(
        self, name: str | None, conversation: Conversation, output: OutputFormat | None = None
    ) -> Turn:
        return await self.template(await self.pool.choose(name, "chat")).turn(conversation, output)

    async def prompt_tokens(self, name: str | None, conversation: Conversation) -> list[int]:
        """The tokens that a reply to the conversation would start from."""
        model = await self.pool.choose(name, *_abilities_for(conversation))
        prompt = (await self.template(model).turn(conversation)).rendered
        await download(prompt.media, self.pool.settings.media_hosts)
        return (await self.tokenize(model.name, Tokenize(prompt))).tokens

    async def embed(self, name: str | None, job: Embed) -> Embeddings:
        model = await self.pool.choose(name, "embed")
        replies, tokens = await self.dispatcher.submit(model, job)
        return Embeddings(model.name, (await replies.last(Vectors)).rows, tokens)

    async def rerank(self, name: str | None, job: Rerank) -> Ranking:
        model = await self.pool.choose(name, "rerank")
        replies, tokens = await self.dispatcher.submit(model, job)
        scores = await replies.last(Scores)
        ranked = [Ranked(*scored) for scored in enumerate(scores.logits)]
        ranked.sort(key=lambda each: -each.logit)
        return Ranking(model.name, ranked, tokens, frozenset(scores.truncated))

    async def tokenize(self, name: str | None, job: Tokenize) -> Tokenized:
        model = await self.pool.choose(name)
        return await (await model.submit(job)).last(Tokenized)

    async def detokenize(self, name: str | None, job: Detokenize) -> str:
        model = await self.pool.choose(name)
        return (await (await model.submit(job)).last(Detokenized)).text

    async def manage_state(self, name: str | None, job: ManageState) -> StateManaged:
        model = await self.pool.choose(name, "complete")
        job.owner = self._owner_of_states()
        return await (await model.submit(job)).last(StateManaged)

    async def status(self, model: Model) -> Status:
        """Watching a model neither loads it nor keeps it loaded."""
        if worker := model.instance.running:
            with suppress(Unavailable):
                status = await worker.submit(ReportStatus()).last(Status)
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
                listed = await worker.submit(ListDevices()).last(Devices)
                found |= {device.name: device for device in listed.devices}
        return list(found.values()) or await self._devices.recent()

    def template(self, model: Model) -> Template:
        source = TemplateSource.of(model.facts)  # The file may have changed between two loads.
        if model not in self._templates or self._templates[model].source != source:
            self._templates[model] = Template(self.renderers, source)
        return self._templates[model]

    def _owner_of_states(self) -> str:
        """An admin manages everyone's slots and saved states. With none, each key has its own."""
        settings = self.pool.settings
        return VISIT.get().caller if settings.several_keys and not settings.admin_key else ""


def _abilities_for(prompt: Conversation | Infill | list[Text] | list[Rendered]) -> list[Ability]:
    if not isinstance(prompt, Conversation):
        return ["infill" if isinstance(prompt, Infill) else "complete"]
    kinds = {media.kind for message in prompt.messages for _, media in message.media}
    senses: list[Ability] = ["see" if kind == "image" else "hear" for kind in sorted(kinds)]
    return ["chat", *senses]
