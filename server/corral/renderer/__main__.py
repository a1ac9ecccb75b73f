"""Render conversations for the front, from standard input to standard output.

Jinja's sandbox keeps a template from Python's insides, but not from `"x" * 10**12` or a loop that
never ends, and a thread that runs one cannot be stopped. A process can.
"""

import pickle
import resource
import signal
import sys
import threading
from contextlib import suppress

from corral.chat.conversation import OutputFormat
from corral.chat.decisions.prompts import askings
from corral.chat.grammar.check import checked
from corral.chat.grammar.reply import answer_grammar
from corral.chat.memo import Memo
from corral.chat.template.chat_template import ChatTemplate
from corral.errors import CorralError, InvalidRequest
from corral.logs import start_logging
from corral.protocol import Grammar
from corral.renderer.messages import (
    HEADER_SIZE,
    MOST_BYTES,
    MOST_SECONDS,
    Order,
    TemplateSource,
    packed,
)

_STACK_BYTES = 8 * 2**20
"""llguidance recurses along a grammar. What fits here fits the larger stacks of a worker."""

_sources: dict[str, TemplateSource] = {}
_templates: dict[str, ChatTemplate] = {}
_memo = Memo()


def _fulfil(order: Order) -> object:
    memo = _memo.of(order.caller, order.cache_scope)
    if not (name := order.template):
        if order.inquiry:
            return askings(order.inquiry, None)
        return order.output and _answer_grammar(order.output, memo)
    if order.source:
        _sources[name] = order.source
    if name not in _templates:
        _templates[name] = ChatTemplate(*_sources[name])
    template = _templates[name]
    if order.inquiry:
        return askings(order.inquiry, template)
    if order.conversation:
        return template.turn(order.conversation, order.output, memo)
    return template.habits


def _answer_grammar(output: OutputFormat, memo: Memo) -> Grammar:
    return checked(lambda: answer_grammar(output), memo, output)[0]


def _answer(order: bytes) -> bytes:
    try:
        return packed(_fulfil(pickle.loads(order)))
    except CorralError as error:
        return packed(error)
    except (MemoryError, RecursionError):
        return packed(InvalidRequest("The request is too large or nested too deeply to render."))


def _serve() -> None:
    orders, answers = sys.stdin.buffer, sys.stdout.buffer
    while size := int.from_bytes(orders.read(HEADER_SIZE)):
        order = orders.read(size)
        signal.setitimer(signal.ITIMER_PROF, MOST_SECONDS)  # Its signal ends the process.
        answers.write(_answer(order))
        answers.flush()


if sys.platform == "linux":  # macOS has no limit on memory.
    with suppress(ValueError):  # The operator's own limit is lower.
        resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
start_logging("warning")
threading.stack_size(_STACK_BYTES)
threading.Thread(target=_serve).start()
