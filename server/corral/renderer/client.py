"""Rendering, in child processes that have limits on their time and memory."""

import asyncio
import hashlib
import pickle
import signal
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from corral import system
from corral.chat.conversation import Conversation, OutputFormat
from corral.chat.decisions.questions import Inquiry, QuestionPrompt
from corral.chat.template.capabilities import TemplateCapabilities
from corral.chat.template.chat_template import RenderedChat
from corral.errors import CorralError, InvalidRequest, ModelError, Unavailable
from corral.pool.children import describe_exit, spawn
from corral.protocol import Facts, Grammar
from corral.protocol.framing import HEADER_SIZE
from corral.renderer import messages
from corral.renderer.messages import Envelope, Reply, Request, TemplateSource, frame

_MOST_AT_ONCE = 2
"""The limit for one caller and template. Requests that may be slow have a second such limit."""
_SPARE_AFTER_SECONDS = 0.05
"""Once a request has taken this long, another process is started for whoever comes next."""
_SLOW_AFTER_SECONDS = 0.5
"""After this much more, a request gives way to the models, and ends if its client leaves."""
_SLOW_NICENESS = 10
_MOST_IDLE_PROCESSES = 2
_TEMPLATE_FAILED = "template_failed"


class Requester(NamedTuple):
    """What rendering needs to know of the request that it serves."""

    caller: str = ""
    cache_scope: str | None = ""
    """Work is reused only within this scope. With None, nothing is reused or kept."""
    is_large: bool = False
    run_in_thread: Callable[[Callable[[], bytes]], Awaitable[bytes]] = asyncio.to_thread
    """Encodes a large request, which would otherwise hold up the event loop."""


class _Child:
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        self.process = process
        self.template_ids: set[str] = set()

    async def ask(self, envelope: Envelope, requester: Requester) -> Any:
        requests, replies = self.process.stdin, self.process.stdout
        assert requests
        assert replies
        is_known = envelope.template_id in self.template_ids
        self.template_ids.add(envelope.template_id)
        encode = partial(frame, envelope._replace(source=None) if is_known else envelope)
        message = await requester.run_in_thread(encode) if requester.is_large else encode()
        try:
            if not requests.is_closing():
                requests.write(message)
            size = int.from_bytes(await replies.readexactly(HEADER_SIZE))
            return pickle.loads(await replies.readexactly(size))
        except asyncio.IncompleteReadError:
            raise _failure(await self.process.wait()) from None


class Renderers:
    """One process does all of the work, unless a request is slow."""

    def __init__(self) -> None:
        self._children: set[_Child] = set()
        self._idle: asyncio.LifoQueue[_Child] = asyncio.LifoQueue()
        """The process that worked last is taken first, since it has the most in its caches."""
        self._shares: defaultdict[tuple[str, str, bool], asyncio.Semaphore]
        self._shares = defaultdict(lambda: asyncio.Semaphore(_MOST_AT_ONCE))
        self._starting = asyncio.Lock()

    async def start(self) -> None:
        """Have a process ready ahead of the next request."""
        async with self._starting:
            if self._idle.empty():
                pipe = asyncio.subprocess.PIPE
                child = _Child(await spawn("corral.renderer", stdin=pipe, stdout=pipe))
                self._children.add(child)
                self._idle.put_nowait(child)

    async def stop(self) -> None:
        await asyncio.gather(*map(self._retire, list(self._children)))

    async def check_template(self, facts: Facts) -> None:
        """Raises `ModelError` for a template that is broken or would give every chat one prompt.

        A template that refuses the probe's messages may want others, so it fails only the chats.
        """
        if facts.chat_template is None:
            return
        try:
            await Template(self, TemplateSource.of(facts)).capabilities(caller="")
        except ModelError as error:
            if error.code != _TEMPLATE_FAILED:
                raise ModelError(f"{error} Set chat_template to one that works.") from None

    async def answer_grammar(self, output: OutputFormat, requester: Requester) -> Grammar:
        return await self.ask(messages.BuildGrammar(output), requester, has_grammar=True)

    async def question_prompts(
        self, inquiry: Inquiry, requester: Requester, template: "Template | None" = None
    ) -> list[list[QuestionPrompt]]:
        """A decision model needs no chat template."""
        request = messages.RenderQuestions(inquiry, sum(len(each.data) for each in inquiry.images))
        by_question = await self.ask(request, requester, template)
        for each in chain.from_iterable(by_question):
            each.prompt.media = list(inquiry.images)
        return by_question

    async def ask(
        self,
        request: Request[Reply],
        requester: Requester,
        template: "Template | None" = None,
        has_grammar: bool = False,
    ) -> Reply:
        template_id, source = (template.id, template.source) if template else ("", None)
        envelope = Envelope(request, requester.caller, requester.cache_scope, template_id, source)
        share = self._shares[requester.caller, template_id, has_grammar or requester.is_large]
        await share.acquire()
        client_left = asyncio.Future[None]()
        work = asyncio.create_task(self._run(envelope, requester, client_left))
        work.add_done_callback(lambda _: share.release())
        try:
            reply: Reply | CorralError = await asyncio.shield(work)
        finally:
            client_left.set_result(None)
        if isinstance(reply, CorralError):
            raise reply
        return reply

    async def _run(
        self, envelope: Envelope, requester: Requester, client_left: asyncio.Future[None]
    ) -> Any:
        """A quick request outlives its client, since only killing the process could stop it."""
        child, reusable = await self._take(), False
        asking = asyncio.create_task(child.ask(envelope, requester))
        try:
            if not await _ends_within(asking, _SPARE_AFTER_SECONDS):
                await self.start()
            if is_slow := not await _ends_within(asking, _SLOW_AFTER_SECONDS):
                system.lower_process_priority(child.process.pid, _SLOW_NICENESS)
                await asyncio.wait([asking, client_left], return_when=asyncio.FIRST_COMPLETED)
            reply = asking.result() if asking.done() else None
            reusable = not is_slow  # Only root could raise the process's priority again.
        except CorralError as error:
            reply = error
        finally:
            if asking.cancel():
                await asyncio.wait([asking])
            if reusable and self._idle.qsize() < _MOST_IDLE_PROCESSES:
                self._idle.put_nowait(child)
            else:
                await self._retire(child)
        return reply

    async def _take(self) -> _Child:
        while True:
            if not self._children:
                await self.start()
            try:
                async with asyncio.timeout(_SPARE_AFTER_SECONDS):
                    child = await self._idle.get()
            except TimeoutError:
                await self.start()
                continue
            if child.process.returncode is None:
                return child
            await self._retire(child)

    async def _retire(self, child: _Child) -> None:
        self._children.discard(child)
        with suppress(ProcessLookupError):
            child.process.kill()
        await child.process.communicate()


async def _ends_within(task: asyncio.Task[Any], seconds: float) -> bool:
    return task.done() or bool((await asyncio.wait([task], timeout=seconds))[0])


class Template:
    """A model's chat template, which never runs in this process."""

    def __init__(self, renderers: Renderers, source: TemplateSource) -> None:
        self.source = source
        self.id = hashlib.sha256(frame(source)).hexdigest()
        self._renderers = renderers
        self._probing = asyncio.Lock()
        self._probed: TemplateCapabilities | str | None = None
        """The capabilities, or why probing failed, so that a costly failure happens only once."""

    async def capabilities(self, caller: str = "") -> TemplateCapabilities:
        async with self._probing:
            try:
                probe, requester = messages.ProbeTemplate(), Requester(caller)
                self._probed = self._probed or await self._renderers.ask(probe, requester, self)
            except InvalidRequest as error:
                self._probed = f"The model's chat template fails on any message. {error}"
        if isinstance(self._probed, str):
            raise ModelError(self._probed, code=_TEMPLATE_FAILED)
        return self._probed

    async def render(
        self, conversation: Conversation, output: OutputFormat | None, requester: Requester
    ) -> RenderedChat:
        await self.capabilities(requester.caller)
        request = messages.RenderChat(conversation, output)
        has_grammar = bool(output or conversation.tools)
        chat = await self._renderers.ask(request, requester, self, has_grammar)
        chat.rendered.media = [media for each in conversation.messages for _, media in each.media]
        return chat

    async def question_prompts(
        self, inquiry: Inquiry, requester: Requester
    ) -> list[list[QuestionPrompt]]:
        await self.capabilities(requester.caller)
        return await self._renderers.question_prompts(inquiry, requester, self)


def _failure(status: int) -> CorralError:
    if status == system.CPU_LIMIT_STATUS:
        message = f"Preparing the prompt and its grammar took over {messages.MOST_SECONDS} seconds."
        return InvalidRequest(message, code="too_costly")
    if -status in (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT):  # llguidance ran out of room.
        message = "A schema or a grammar is too large or nested too deeply to compile."
        return InvalidRequest(message, code="too_costly")
    return Unavailable(f"The process that renders prompts {describe_exit(status)}.")
