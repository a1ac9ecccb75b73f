"""Render conversations for the front, from standard input to standard output.

Jinja's sandbox keeps a template from Python's insides, but not from `"x" * 10**12` or a loop that
never ends, and a thread that runs one cannot be stopped. A process can.
"""

import functools
import pickle
import signal
import sys
import threading

from corral import system
from corral.chat.decisions.prompts import question_prompts
from corral.chat.grammar.check import checked
from corral.chat.grammar.reply import answer_grammar
from corral.chat.memo import Memo
from corral.chat.template.chat_template import ChatTemplate
from corral.errors import CorralError, InvalidRequest
from corral.logs import start_logging
from corral.protocol.framing import HEADER_SIZE
from corral.renderer import messages

_STACK_BYTES = 8 * 2**20
"""llguidance recurses. A grammar that compiles on this stack is safe on a worker's larger one."""

_sources: dict[str, messages.TemplateSource] = {}
_template = functools.cache(lambda template_id: ChatTemplate(*_sources[template_id]))
_memo = Memo()


def _reply(envelope: messages.Envelope) -> object:
    if envelope.source:
        _sources[envelope.template_id] = envelope.source
    template = _template(envelope.template_id) if envelope.template_id else None
    memo = _memo.of(envelope.caller, envelope.cache_scope)
    match envelope.request:
        case messages.ProbeTemplate() if template:
            return template.capabilities
        case messages.RenderChat(conversation, output) if template:
            return template.render(conversation, output, memo)
        case messages.RenderQuestions(inquiry, image_bytes):
            return question_prompts(inquiry, template, image_bytes)
        case messages.BuildGrammar(output):
            return checked(lambda: answer_grammar(output), memo, output)[0]
        case messages.ParseMarkdown(text):
            # Only the console needs the parser, and importing it would slow every renderer's start.
            from corral.renderer.markdown import tree_json

            return tree_json(text)
    raise TypeError(type(envelope.request))


def _framed_reply(body: bytes) -> bytes:
    try:
        return messages.frame(_reply(pickle.loads(body)))
    except CorralError as error:
        return messages.frame(error)
    except (MemoryError, RecursionError):
        message = "The request is too large or nested too deeply to render."
        return messages.frame(InvalidRequest(message))


def _serve() -> None:
    while size := int.from_bytes(sys.stdin.buffer.read(HEADER_SIZE)):
        body = sys.stdin.buffer.read(size)
        system.limit_cpu_time(messages.MOST_SECONDS)
        sys.stdout.buffer.write(_framed_reply(body))
        sys.stdout.buffer.flush()


system.limit_memory(messages.MOST_BYTES)
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
start_logging("warning")
threading.stack_size(_STACK_BYTES)
threading.Thread(target=_serve).start()
