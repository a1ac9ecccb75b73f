"""One method for each thing that a client can ask."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from corral.chat.conversation import Conversation
from corral.chat.template import ChatTemplate
from corral.errors import InvalidRequest
from corral.pool.models import Model, Pool
from corral.protocol import (
    Accepted,
    Detokenize,
    Detokenized,
    Device,
    Devices,
    Embed,
    Generate,
    ListDevices,
    Rendered,
    ReportStatus,
    Rerank,
    Scores,
    Status,
    Text,
    Tokenize,
    Tokenized,
    Vectors,
)
from corral.service.generation import Generation, GenerationRequest

MOST_CHOICES = 2048


@dataclass(frozen=True, slots=True)
class Embeddings:
    model: str
    vectors: list[bytes]
    """Little-endian float32."""
    prompt_tokens: int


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


class Service:
    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self._templates: dict[Model, ChatTemplate] = {}

    async def generate(self, request: GenerationRequest) -> Generation:
        """Returns once the request is known to be sound, before any token is generated."""
        prompts: list[Rendered | Text]
        if isinstance(request.prompt, Conversation):
            model = self.pool.choose(request.model, "chat")
            prompts = [Rendered(self._template(model).render(request.prompt))]
        else:
            model = self.pool.choose(request.model, "complete")
            prompts = [*request.prompt]
        if len(prompts) * request.n > MOST_CHOICES:
            raise InvalidRequest(
                f"{len(prompts)} prompts times n of {request.n} is over the limit of "
                f"{MOST_CHOICES} choices in one request.",
                param="n",
            )
        job = Generate(
            prompts=prompts,
            sampling=request.sampling.over(model.settings.over(model.facts.sampling)),
            n=request.n,
            max_tokens=request.max_tokens,
            stop=request.stop,
            logprobs=request.logprobs,
            echo=request.echo,
            cache_scope=request.cache_scope(),
        )
        replies = (await model.worker()).submit(job)
        accepted = await replies.next(Accepted)
        return Generation(model.name, replies, len(prompts), request.n, accepted.prompt_tokens)

    async def embed(self, name: str | None, job: Embed) -> Embeddings:
        model = self.pool.choose(name, "embed")
        replies = (await model.worker()).submit(job)
        accepted = await replies.next(Accepted)
        return Embeddings(model.name, (await replies.last(Vectors)).rows, accepted.prompt_tokens)

    async def rerank(self, name: str | None, job: Rerank) -> Ranking:
        model = self.pool.choose(name, "rerank")
        replies = (await model.worker()).submit(job)
        accepted = await replies.next(Accepted)
        scores = await replies.last(Scores)
        ranked = [Ranked(*scored) for scored in enumerate(scores.logits)]
        ranked.sort(key=lambda each: -each.logit)
        return Ranking(model.name, ranked, accepted.prompt_tokens)

    async def tokenize(self, name: str | None, job: Tokenize) -> Tokenized:
        worker = await self.pool.choose(name).worker()
        return await worker.submit(job).last(Tokenized)

    async def detokenize(self, name: str | None, job: Detokenize) -> str:
        worker = await self.pool.choose(name).worker()
        return (await worker.submit(job).last(Detokenized)).text

    async def status(self, model: Model) -> Status:
        return await (await model.worker()).submit(ReportStatus()).last(Status)

    async def devices(self) -> list[Device]:
        """Every worker has the same llama.cpp, so any of them can say."""
        model = max(self.pool.models.values(), key=lambda model: model.loaded)
        return (await (await model.worker()).submit(ListDevices()).last(Devices)).devices

    def _template(self, model: Model) -> ChatTemplate:
        if model not in self._templates:
            facts = model.facts
            assert facts.chat_template is not None
            self._templates[model] = ChatTemplate(
                facts.chat_template, facts.bos_token, facts.eos_token, facts.markers
            )
        return self._templates[model]
