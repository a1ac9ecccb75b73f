"""One method for each job that a client can give a model."""

import math
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Literal, NamedTuple, TypeVar

from corral import protocol
from corral.chat.conversation import Conversation, OutputFormat
from corral.chat.decisions.questions import Inquiry
from corral.chat.parser.reply import ReplyParser
from corral.chat.template.chat_template import RenderedChat
from corral.errors import InvalidRequest
from corral.pool.model import ServedModel
from corral.protocol.reports import Detokenized, StateManaged, Tokenized
from corral.protocol.values import AudioFormat, Infill, Rendered, Text
from corral.service.context import RequestContext
from corral.service.decisions import Decision, DecisionRequest, decide
from corral.service.downloads import Downloads
from corral.service.generation import Generation
from corral.service.generation_request import GenerationRequest, check_choices, check_scores
from corral.service.history import abilities_for, media_in, with_usable_media, without_unsupported
from corral.service.markdown import markdown_tree
from corral.service.models import Models
from corral.service.presets import with_preset
from corral.service.rendering import render, requester
from corral.service.runtime import Runtime
from corral.service.speech import audio_of, voice_named
from corral.service.store import ModelStore
from corral.service.transcription.listeners import ChatListener, WhisperListener
from corral.service.transcription.transcription import (
    OPENAI_MODELS,
    Transcription,
    TranscriptionRequest,
)
from corral.text.limits import MOST_PIECES, MOST_TOKENS

T = TypeVar("T")

_VALUE_BYTES = 28
"""The memory of one value of a vector, packed and as JSON."""
_TOKEN_BYTES, _PIECE_BYTES = 48, 400
"""The memory of one token in the answer to `Tokenize`, without its piece and with it."""
_SPELLING_BYTES, _MOST_SPELLING_BYTES = 256, 96 * 2**20
"""The memory of the answer to `Detokenize`, for each token and in all."""


class Embeddings(NamedTuple):
    model: str
    vectors: list[bytes]
    """A vector for each input, in little-endian float32."""
    prompt_tokens: int
    truncated: list[int]
    """The indexes of the inputs that were cut."""


class Ranked(NamedTuple):
    document: int
    logit: float

    @property
    def probability(self) -> float:
        if self.logit >= 0:
            return 1 / (1 + math.exp(-self.logit))
        return math.exp(self.logit) / (1 + math.exp(self.logit))  # This form cannot overflow.


class Ranking(NamedTuple):
    model: str
    best_first: list[Ranked]
    prompt_tokens: int
    truncated: frozenset[int]
    """The indexes of the documents that were cut, or whose query was."""


class Service:
    """One request's access to the models. A name of None stands for the first that is able."""

    def __init__(self, runtime: Runtime, context: RequestContext) -> None:
        self.context = context
        self.models = Models(runtime, context)
        self.store = ModelStore(runtime, context)
        self.usage, self.reload = runtime.usage, runtime.reloader.reload
        self._runtime, self._renderers = runtime, runtime.renderers
        self._dispatcher = runtime.dispatcher

    async def generate(self, request: GenerationRequest) -> Generation:
        """Returns once the request is known to be sound, before any token is generated."""
        prompt, output, scope = request.prompt, request.output, request.cache_scope
        asker = requester(self.context, scope)

        async def reply_to(model: ServedModel, conversation: Conversation) -> Generation:
            template = self._runtime.template(model)
            chat = await render(self.context, template, conversation, output, request.n, scope)
            job = request.job(model, [chat.rendered])
            job.grammar, job.reasoning, job.tagged = chat.grammar, chat.reasoning, chat.tagged
            generation = await self._start(model, request, job, chat.parser)
            render_next = partial(template.render, output=output, requester=asker)
            self._runtime.read_ahead.follow(generation, model.instance, conversation, render_next)
            return generation

        if isinstance(prompt, Conversation):
            return await self._with_conversation(request.model, prompt, reply_to)
        ability: protocol.Ability = "infill" if isinstance(prompt, Infill) else "complete"
        model = await self.models.lease(request.model, ability)
        with self._dispatcher.counted(self.context, model):
            job = request.job(model, [*prompt] if isinstance(prompt, list) else [prompt])
            if output:
                job.grammar = await self._renderers.answer_grammar(output, asker)
            return await self._start(model, request, job)

    async def render(
        self, name: str | None, conversation: Conversation, output: OutputFormat | None
    ) -> RenderedChat:
        model = await self.models.lease(name, "chat")
        with self._dispatcher.counted(self.context, model):
            conversation = await without_unsupported(self.context, model.facts, conversation)
            conversation = with_preset(conversation, model.settings)
            return await render(self.context, self._runtime.template(model), conversation, output)

    async def prompt_tokens(self, name: str | None, conversation: Conversation) -> list[int]:
        """The tokens that a reply to the conversation would start from."""

        async def tokenize(model: ServedModel, conversation: Conversation) -> Tokenized:
            chat = await render(self.context, self._runtime.template(model), conversation)
            return await self.tokenize(model.name, chat.rendered)

        return (await self._with_conversation(name, conversation, tokenize)).tokens

    async def decide(self, request: DecisionRequest) -> Decision:
        context, images = self.context, request.images
        model = await self.models.lease(request.model, "decide", *abilities_for(images))
        with self._dispatcher.counted(context, model):
            downloads = Downloads(context.memory, self._runtime.settings.media_hosts)
            for image in images:
                await downloads.fill(image)
            await context.memory.reserve("prompts", await context.offload(request.size_of_prompts))
            deciding, markers = model.facts.deciding, model.facts.markers
            inquiry = Inquiry(request.state, images, request.questions, deciding, markers)
            # A model that was trained to decide brings a template of its own for that.
            renderer = self._renderers if deciding.kind else self._runtime.template(model)
            prompts = await renderer.question_prompts(inquiry, requester(context))
            return await decide(model, request, prompts, self.generate)

    async def embed(
        self,
        name: str | None,
        inputs: list[Text],
        *,
        dimensions: int | None = None,
        normalize: int = 2,
        truncate: bool,
        prompt_name: str | None,
    ) -> Embeddings:
        model = await self.models.lease(name, "embed")
        job = protocol.Embed(inputs, dimensions, normalize, truncate, prompt_name)
        values = len(inputs) * min(dimensions or math.inf, model.facts.dimensions)
        with self._dispatcher.counted(self.context, model):
            await self.context.memory.reserve("vectors", int(values) * _VALUE_BYTES)
            replies, meter = await self._dispatcher.submit(self.context, model, job)
        vectors = await replies.last(protocol.Vectors)
        return Embeddings(model.name, vectors.rows, meter.prompt_tokens, vectors.truncated)

    async def rerank(
        self,
        name: str | None,
        query: str,
        documents: list[str],
        max_document_tokens: int | None,
        truncate: bool,
    ) -> Ranking:
        model = await self.models.lease(name, "rerank")
        job = protocol.Rerank(query, documents, max_document_tokens, truncate)
        replies, meter = await self._dispatcher.submit(self.context, model, job)
        scores = await replies.last(protocol.Scores)
        ranked = [Ranked(*scored) for scored in enumerate(scores.logits)]
        ranked.sort(key=lambda each: -each.logit)
        return Ranking(model.name, ranked, meter.prompt_tokens, frozenset(scores.truncated))

    async def speak(
        self,
        name: str | None,
        text: str,
        voice: str | None,
        speed: float,
        audio_format: AudioFormat,
    ) -> AsyncIterator[bytes]:
        """Returns with the first audio, since raw audio has no way to report a later failure."""
        model = await self.models.lease(name, "speak")
        job = protocol.Speak(text, voice_named(model, voice), speed, audio_format, model.sampling)
        replies, _ = await self._dispatcher.submit(self.context, model, job)
        first = await replies.next(protocol.Audio)
        return audio_of(self.context, first, replies)

    async def transcribe(self, request: TranscriptionRequest) -> Transcription:
        """Returns once the file is known to be sound, before any of it is transcribed."""
        context, name = self.context, request.model
        if name and OPENAI_MODELS.fullmatch(name):
            served = self._runtime.pool.find(name)
            name = name if served and await served.can(["transcribe"]) else None
        model = await self.models.lease(name, "transcribe")
        with self._dispatcher.counted(context, model):
            request.check(model)
            async with self._runtime.pool.without_leases():  # Hours of sound take minutes.
                await request.sound.decode()
        listener = (
            ChatListener(context, model, self.generate)
            if "chat" in model.facts.abilities
            else WhisperListener(context, model, self._dispatcher)
        )
        return Transcription(context, request, listener, model, self._dispatcher)

    async def tokenize(
        self,
        name: str | None,
        prompt: Rendered | str,
        add_special: bool = False,
        parse_special: bool = True,
        with_pieces: bool = False,
        earlier: int = 0,
    ) -> Tokenized:
        """`earlier` is the number of tokens that the request keeps from other calls."""
        model = await self.models.lease(name)
        text = prompt if isinstance(prompt, str) else prompt.text
        tokens = len(text) * (1 if text.isascii() else 3)  # A token is at least a byte.
        size = _TOKEN_BYTES * (earlier + min(tokens, MOST_TOKENS))
        size += _PIECE_BYTES * min(tokens, MOST_PIECES) if with_pieces else 0
        job = protocol.Tokenize(prompt, add_special, parse_special, with_pieces)
        with self._dispatcher.counted(self.context, model):
            await self.context.memory.reserve("tokens", size)
            return await self._dispatcher.query(self.context, model, job, Tokenized)

    async def detokenize(self, name: str | None, tokens: list[int]) -> str:
        model, job = await self.models.lease(name), protocol.Detokenize(tokens)
        size = min(_SPELLING_BYTES * len(tokens), _MOST_SPELLING_BYTES)
        with self._dispatcher.counted(self.context, model):
            await self.context.memory.reserve("text", size)
            return (await self._dispatcher.query(self.context, model, job, Detokenized)).text

    async def manage_state(
        self,
        name: str | None,
        action: Literal["save", "restore", "erase"],
        label: int,
        filename: str,
    ) -> StateManaged:
        model = await self.models.lease(name, "complete")
        await self._runtime.read_ahead.stop()  # A state that is in use could not be erased.
        job = protocol.ManageState(action, label, filename)
        return await self._dispatcher.query(self.context, model, job, StateManaged)

    async def markdown_tree(self, text: str) -> bytes:
        return await markdown_tree(self._runtime, self.context, text)

    async def _start(
        self,
        model: ServedModel,
        request: GenerationRequest,
        job: protocol.Generate,
        parser: Callable[[], ReplyParser] | None = None,
    ) -> Generation:
        check_choices(job)
        self.models.check_adapters(model, job.adapters)
        replies, meter = await self._dispatcher.submit(self.context, model, job)
        check_scores(job, meter.prompt_tokens)
        hides_reasoning = request.hides_reasoning
        return Generation(self.context, model.name, job, replies, meter, parser, hides_reasoning)

    async def _with_conversation(
        self,
        name: str | None,
        conversation: Conversation,
        use: Callable[[ServedModel, Conversation], Awaitable[T]],
    ) -> T:
        """A model must take the newest media. With no name, one that takes all is preferred."""
        (new, earlier), model = media_in(conversation), None
        if earlier and not name:
            with suppress(InvalidRequest):
                model = await self.models.lease(None, "chat", *abilities_for(new + earlier))
        model = model or await self.models.lease(name, "chat", *abilities_for(new))
        with self._dispatcher.counted(self.context, model):
            conversation = with_preset(conversation, model.settings)
            hosts, step = self._runtime.settings.media_hosts, partial(use, model)
            return await with_usable_media(self.context, model.facts, conversation, hosts, step)
