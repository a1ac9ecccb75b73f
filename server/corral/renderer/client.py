"""Rendering, in child processes that have limits on their time and memory."""

import asyncio
import hashlib
import os
import pickle
import signal
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import psutil

from corral.chat.conversation import Conversation, OutputFormat
from corral.chat.decisions.questions import Inquiry, QuestionPrompt
from corral.chat.template.capabilities import TemplateCapabilities
from corral.chat.template.chat_template import RenderedChat
from corral.errors import CorralError, InvalidRequest, ModelError, Unavailable
from corral.pool.children import describe_exit, spawn
from corral.protocol import Facts, Grammar
from corral.renderer.messages import HEADER_SIZE, MOST_SECONDS, Order, TemplateSource, packed

_AT_ONCE = 2
"""For each key, template and kind of order, so that slow requests never hold up quick ones."""
_SPARE_AFTER_SECONDS = 0.05
"""Once an order has taken this long, another process is started for whoever comes next."""
_SLOW_SECONDS = 0.5
"""From then on an order gives way to the models, and ends if its client leaves."""
_SLOW_NICENESS = 10
_MOST_IDLE = 2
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
        self.templates: set[str] = set()
        self.is_slow = False

    async def ask(self, order: Order, requester: Requester) -> Any:
        orders, answers = self.process.stdin, self.process.stdout
        assert orders
        assert answers
        pack = partial(packed, order)
        message = await requester.run_in_thread(pack) if requester.is_large else pack()
        try:
            if not orders.is_closing():
                orders.write(message)
            size = int.from_bytes(await answers.readexactly(HEADER_SIZE))
            return pickle.loads(await answers.readexactly(size))
        except asyncio.IncompleteReadError:
            raise _failure(await self.process.wait()) from None

    def lower_priority(self) -> None:
        """For good, since only root could raise it again. Linux has a priority for each thread."""
        self.is_slow = True
        with suppress(psutil.Error, OSError):
            threads = psutil.Process(self.process.pid).threads() if psutil.LINUX else []
            for target in {self.process.pid, *(thread.id for thread in threads)}:
                os.setpriority(os.PRIO_PROCESS, target, _SLOW_NICENESS)

    async def stop(self) -> None:
        with suppress(ProcessLookupError):
            self.process.kill()
        await self.process.communicate()


class Renderers:
    """One process does all of the work, unless an order is slow."""

    def __init__(self) -> None:
        self._children: set[_Child] = set()
        self._idle: asyncio.LifoQueue[_Child] = asyncio.LifoQueue()
        """The last to have worked comes first, since it remembers the most."""
        self._shares: defaultdict[tuple[str, str, bool], asyncio.Semaphore]
        self._shares = defaultdict(lambda: asyncio.Semaphore(_AT_ONCE))
        self._starting = asyncio.Lock()

    async def start(self) -> None:
        """Have a process ready ahead of the next order."""
        async with self._starting:
            if self._idle.empty():
                pipe = asyncio.subprocess.PIPE
                self._children.add(
                    child := _Child(await spawn("corral.renderer", stdin=pipe, stdout=pipe))
                )
                self._idle.put_nowait(child)

    async def stop(self) -> None:
        await asyncio.gather(*map(self._retire, list(self._children)))

    async def check_template(self, facts: Facts, caller: str = "") -> None:
        """Raises `ModelError` for a template that is broken or would give every chat one prompt.

        One that refuses the probe's messages may want others, and so fails only the chats.
        """
        if facts.chat_template is None:
            return
        try:
            await Template(self, TemplateSource.of(facts)).capabilities(caller)
        except ModelError as error:
            if error.code != _TEMPLATE_FAILED:
                raise ModelError(f"{error} Set chat_template to one that works.") from None

    async def answer_grammar(self, output: OutputFormat, requester: Requester) -> Grammar:
        grammar: Grammar = await self.ask(Order(output=output), requester)
        return grammar

    async def question_prompts(
        self, inquiry: Inquiry, requester: Requester
    ) -> list[list[QuestionPrompt]]:
        """For a decision model, which needs no chat template."""
        prompts: list[list[QuestionPrompt]] = await self.ask(Order(inquiry=inquiry), requester)
        return prompts

    async def ask(self, order: Order, requester: Requester) -> Any:
        conversation = order.conversation
        has_grammar = bool(order.output or (conversation and conversation.tools))
        may_be_slow = has_grammar or requester.is_large
        share = self._shares[requester.caller, order.template, may_be_slow]
        await share.acquire()
        left = asyncio.Future[None]()
        order = order._replace(caller=requester.caller, cache_scope=requester.cache_scope)
        work = asyncio.create_task(self._fulfil(order, requester, left))
        work.add_done_callback(lambda _: share.release())
        try:
            answer = await asyncio.shield(work)
        finally:
            left.set_result(None)
        if isinstance(answer, CorralError):
            raise answer
        return answer

    async def _fulfil(self, order: Order, requester: Requester, left: asyncio.Future[None]) -> Any:
        """A quick order runs to its end even if its client has `left`, which keeps the process."""
        child = await self._take()
        known = order.template in child.templates
        order = order._replace(source=None) if known else order
        asking = asyncio.create_task(child.ask(order, requester))
        reusable = False
        try:
            if not await _ends_within(asking, _SPARE_AFTER_SECONDS):
                await self.start()
            if not await _ends_within(asking, _SLOW_SECONDS):
                child.lower_priority()
                await asyncio.wait([asking, left], return_when=asyncio.FIRST_COMPLETED)
            answer = asking.result() if asking.done() else None
            reusable = not child.is_slow
            child.templates.add(order.template)
        except CorralError as error:
            answer = error
        finally:
            if asking.cancel():
                await asyncio.wait([asking])
            if reusable and self._idle.qsize() < _MOST_IDLE:
                self._idle.put_nowait(child)
            else:
                await self._retire(child)
        return answer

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
        await child.stop()


async def _ends_within(task: asyncio.Task[Any], seconds: float) -> bool:
    return task.done() or bool((await asyncio.wait([task], timeout=seconds))[0])


class Template:
    """A model's chat template, which never runs in this process."""

    def __init__(self, renderers: Renderers, source: TemplateSource) -> None:
        self.source = source
        self._order = Order(hashlib.sha256(packed(source)).hexdigest(), source=source)
        self._renderers = renderers
        self._probing = asyncio.Lock()
        self._habits: TemplateCapabilities | str | None = None
        """Or why the template is of no use, so that nobody pays for finding that out again."""

    async def capabilities(self, caller: str = "") -> TemplateCapabilities:
        async with self._probing:
            try:
                self._habits = self._habits or await self._renderers.ask(
                    self._order, Requester(caller)
                )
            except InvalidRequest as error:
                self._habits = f"The model's chat template fails on any message. {error}"
        if isinstance(self._habits, str):
            raise ModelError(self._habits, code=_TEMPLATE_FAILED)
        assert self._habits
        return self._habits

    habits = capabilities
    """The former name, until `corral.api` has moved to the new one."""

    async def render(
        self, conversation: Conversation, output: OutputFormat | None, requester: Requester
    ) -> RenderedChat:
        await self.capabilities(requester.caller)
        order = self._order._replace(conversation=conversation, output=output)
        turn: RenderedChat = await self._renderers.ask(order, requester)
        return turn

    async def question_prompts(
        self, inquiry: Inquiry, requester: Requester
    ) -> list[list[QuestionPrompt]]:
        await self.capabilities(requester.caller)
        order = self._order._replace(inquiry=inquiry)
        askings: list[list[QuestionPrompt]] = await self._renderers.ask(order, requester)
        return askings


def _failure(status: int) -> CorralError:
    if status == -signal.SIGPROF:
        message = f"Preparing the prompt and its grammar took over {MOST_SECONDS} seconds."
        return InvalidRequest(message, code="too_costly")
    if -status in (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT):  # llguidance's stack or heap
        message = "A schema or a grammar is too large or nested too deeply to compile."
        return InvalidRequest(message, code="too_costly")
    return Unavailable(f"The process that renders prompts {describe_exit(status)}.")
