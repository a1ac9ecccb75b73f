"""Rendering, in child processes that have limits on their time and memory."""

import asyncio
import hashlib
import pickle
import signal
from collections import defaultdict
from contextlib import suppress
from typing import Any

from corral.chat.conversation import Conversation, OutputFormat
from corral.chat.decisions.questions import Asking, Inquiry
from corral.chat.habits import Habits
from corral.chat.orders import HEADER_SIZE, MOST_SECONDS, Order, TemplateSource, packed
from corral.chat.template import Turn
from corral.errors import CorralError, InvalidRequest, ModelError, Unavailable
from corral.pool.children import describe_exit, spawn
from corral.protocol import Grammar
from corral.service.aside import LARGE_BYTES, aside
from corral.service.visit import VISIT

_AT_ONCE = 4
"""For each key and template, so that nobody's slow requests can hold up another's."""
_PATIENCE_SECONDS = 0.5
"""How long an order waits for the busy processes before another is started."""


class _Child:
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        self.process = process
        self.templates: set[str] = set()

    async def ask(self, order: Order) -> Any:
        orders, answers = self.process.stdin, self.process.stdout
        assert orders
        assert answers
        large = VISIT.get().body_bytes > LARGE_BYTES
        message = await aside(packed, order) if large else packed(order)
        try:
            if not orders.is_closing():
                orders.write(message)
            size = int.from_bytes(await answers.readexactly(HEADER_SIZE))
            return pickle.loads(await answers.readexactly(size))
        except asyncio.IncompleteReadError:
            raise _failure(await self.process.wait()) from None

    async def stop(self) -> None:
        with suppress(ProcessLookupError):
            self.process.kill()
        await self.process.communicate()


class Renderers:
    """One process does all of the work, unless an order is slow."""

    def __init__(self) -> None:
        self._children: set[_Child] = set()
        self._idle: asyncio.Queue[_Child] = asyncio.Queue()
        self._shares: defaultdict[tuple[str, str], asyncio.Semaphore]
        self._shares = defaultdict(lambda: asyncio.Semaphore(_AT_ONCE))
        self._starting = asyncio.Lock()

    async def start(self) -> None:
        """Have a process ready ahead of the first order."""
        async with self._starting:
            if not self._children:
                self._idle.put_nowait(await self._spawn())

    async def stop(self) -> None:
        await asyncio.gather(*map(self._retire, list(self._children)))

    async def answer_grammar(self, output: OutputFormat) -> Grammar:
        grammar: Grammar = await self.ask(Order(output=output))
        return grammar

    async def ask(self, order: Order) -> Any:
        share = self._shares[VISIT.get().caller, order.template]
        await share.acquire()
        # An order that has begun runs to its end even if its client leaves, to keep the process.
        work = asyncio.create_task(self._fulfil(order))
        work.add_done_callback(lambda _: share.release())
        if isinstance(answer := await asyncio.shield(work), CorralError):
            raise answer
        return answer

    async def _fulfil(self, order: Order) -> Any:
        child = await self._take()
        known = order.template in child.templates
        try:
            answer = await child.ask(order._replace(source=None) if known else order)
        except CorralError as error:
            await self._retire(child)
            return error
        except BaseException:
            await self._retire(child)
            raise
        child.templates.add(order.template)
        if self._idle.empty():
            self._idle.put_nowait(child)
        else:
            await self._retire(child)
        return answer

    async def _take(self) -> _Child:
        while True:
            if not self._children:
                await self.start()
            try:
                async with asyncio.timeout(_PATIENCE_SECONDS):
                    child = await self._idle.get()
            except TimeoutError:
                return await self._spawn()
            if child.process.returncode is None:
                return child
            await self._retire(child)

    async def _spawn(self) -> _Child:
        pipe = asyncio.subprocess.PIPE
        self._children.add(child := _Child(await spawn("corral.chat", stdin=pipe, stdout=pipe)))
        return child

    async def _retire(self, child: _Child) -> None:
        self._children.discard(child)
        await child.stop()


class Template:
    """A model's chat template, which never runs in this process."""

    def __init__(self, renderers: Renderers, source: TemplateSource) -> None:
        self.source = source
        self._order = Order(hashlib.sha256(packed(source)).hexdigest(), source=source)
        self._renderers = renderers
        self._probing = asyncio.Lock()
        self._habits: Habits | str | None = None
        """Or why the template is of no use, so that nobody pays for finding that out again."""

    async def habits(self) -> Habits:
        async with self._probing:
            try:
                self._habits = self._habits or await self._renderers.ask(self._order)
            except InvalidRequest as error:
                self._habits = f"The model's chat template fails on any message. {error}"
        if isinstance(self._habits, str):
            raise ModelError(self._habits, code="template_failed")
        assert self._habits
        return self._habits

    async def turn(self, conversation: Conversation, output: OutputFormat | None = None) -> Turn:
        await self.habits()
        order = self._order._replace(conversation=conversation, output=output)
        turn: Turn = await self._renderers.ask(order)
        return turn

    async def askings(self, inquiry: Inquiry) -> list[list[Asking]]:
        await self.habits()
        order = self._order._replace(inquiry=inquiry)
        askings: list[list[Asking]] = await self._renderers.ask(order)
        return askings


def _failure(status: int) -> CorralError:
    if status == -signal.SIGPROF:
        message = f"Rendering took more than the limit of {MOST_SECONDS} seconds."
        return InvalidRequest(message, code="too_costly")
    return Unavailable(f"The process that renders prompts {describe_exit(status)}.")
