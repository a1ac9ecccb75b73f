"""Reshaping messages into what a template understands, so that none is refused or lost.

No step moves a message, so a longer history still begins with the same, cached, prefix.
"""

from collections import defaultdict, deque
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import count, groupby

from corral.chat.conversation import Message, ToolCall
from corral.chat.template.capabilities import TemplateCapabilities
from corral.chat.tools.writer import write_calls, write_results

_GO_ON = Message("user", "Go on.")
_NO_CONTENT = Message("assistant", "...")
_NO_RESULT = "No result yet."


def adapt(
    messages: Sequence[Message], caps: TemplateCapabilities, instructions: str, *, strict: bool
) -> list[Message]:
    """`instructions` are added to the system message.

    With `strict`, short messages are added until the user and the assistant take turns and
    every call has its result, which is the one order that all templates accept.
    """
    if strict:
        caps = replace(caps, knows_late_system=False, allows_repeats=False)
        messages = _user_first([each for each in messages if not _is_empty_reply(each)])
    adapted = list(_link_results(_merge_repeats(messages, {"assistant"}), caps, strict))
    if caps.writes_calls and not caps.writes_several_calls:
        adapted = list(_one_call_a_message(adapted))
    adapted = list(_write_what_the_template_cannot(adapted, caps))
    adapted = _place_instructions(adapted, caps, instructions)
    adapted = adapted if caps.allows_repeats else _merge_repeats(adapted, {"user", "system"})
    return list(_take_turns(adapted)) if strict else adapted


def _user_first(messages: Sequence[Message]) -> list[Message]:
    at = _leading_instructions(messages)
    has_user = at < len(messages) and messages[at].role == "user"
    return [*messages[:at], *([] if has_user else [_GO_ON]), *messages[at:]]


def _link_results(
    messages: Sequence[Message], caps: TemplateCapabilities, strict: bool
) -> Iterator[Message]:
    """Give calls ids that every template takes, and each result its call's id and name.

    Results come in the order of their calls, since many templates show nothing else to go by.
    """
    unanswered, numbers = _Unanswered([], []), count()
    known_ids = {call.id for message in messages for call in message.calls if call.id}
    for are_results, run in groupby(messages, key=_is_result):
        if are_results:
            answers, orphans = unanswered.answer(list(run), known_ids)
            yield from unanswered.fill_in(answers, to_the_end=strict)
            if orphans:  # The client trimmed these results' calls from the history.
                yield Message("user", write_results(orphans, taught=caps.is_taught))
            continue
        for message in run:
            if strict:
                yield from unanswered.fill_in([])
            if message.calls:
                calls = [caps.markup.calls.in_history(c, next(numbers)) for c in message.calls]
                unanswered = _Unanswered([call.id for call in message.calls], calls)
                message = replace(message, calls=calls)
            yield message
    if strict:
        yield from unanswered.fill_in([])


class _Unanswered:
    """The calls of one message that have had no result."""

    def __init__(self, given_ids: Sequence[str], calls: Sequence[ToolCall]) -> None:
        self._calls = dict(enumerate(calls))
        self._places = {call.id: at for at, call in enumerate(calls)}
        self._queues: dict[tuple[str, str | None], deque[int]] = defaultdict(deque)
        for at, (given, call) in enumerate(zip(given_ids, calls, strict=True)):
            for key in (("id", given), ("name", call.name), ("any", None)):
                self._queues[key].append(at)

    def answer(
        self, results: Sequence[Message], known_ids: Container[str | None]
    ) -> tuple[list[Message], list[str]]:
        """The results that have a call, and the texts of those that have none.

        Some APIs have no ids and some clients make them up, so the rest go by name, then in order.
        """
        has_ids = any(each.call_id in known_ids for each in results)
        calls = [self._take("id", each.call_id) if each.call_id else None for each in results]
        for kind in ("name", "any"):
            for at, each in enumerate(results):
                if not (calls[at] or (has_ids and each.call_id)):
                    calls[at] = self._take(kind, each.name if kind == "name" else None)
        pairs = list(zip(results, calls, strict=True))
        answers = [replace(each, call_id=call.id, name=call.name) for each, call in pairs if call]
        return answers, [each.content for each, call in pairs if not call]

    def fill_in(self, answers: list[Message], *, to_the_end: bool = True) -> list[Message]:
        """The results in order, with a filler for each gap or, `to_the_end`, each missing one."""
        end = len(self._places) if to_the_end else max(map(self._place, answers), default=0)
        skipped = [self._calls.pop(at) for at in list(self._calls) if at < end]
        fillers = [Message("tool", _NO_RESULT, call.name, call_id=call.id) for call in skipped]
        return sorted([*answers, *fillers], key=self._place)

    def _place(self, answer: Message) -> int:
        return self._places[answer.call_id or ""]

    def _take(self, kind: str, value: str | None) -> ToolCall | None:
        while queue := self._queues[kind, value]:
            if call := self._calls.pop(queue.popleft(), None):
                return call
        return None


def _one_call_a_message(messages: Sequence[Message]) -> Iterator[Message]:
    pending: deque[Message] = deque()
    """Single calls that wait for the results of the calls before them."""
    for message in messages:
        if not _is_result(message):
            yield from pending
            pending.clear()
        elif pending and pending[0].calls[0].id == message.call_id:
            yield pending.popleft()
        pending += (Message("assistant", "", calls=[call]) for call in message.calls[1:])
        yield replace(message, calls=message.calls[:1]) if message.calls else message
    yield from pending


def _write_what_the_template_cannot(
    messages: Sequence[Message], caps: TemplateCapabilities
) -> Iterator[Message]:
    answers = (at for at, m in enumerate(messages) if m.role == "assistant" and not m.calls)
    last_answer = max(answers, default=-1)
    for are_results, run in groupby(enumerate(messages), key=lambda each: _is_result(each[1])):
        if are_results and not caps.writes_results:
            results = (message.content for _, message in run)
            yield Message("user", write_results(results, taught=caps.is_taught))
            continue
        for at, message in run:
            if message.calls:
                yield from _calls_with_content(message, caps, answered=at < last_answer)
            else:
                yield message


def _calls_with_content(
    message: Message, caps: TemplateCapabilities, *, answered: bool
) -> Iterator[Message]:
    """`answered` says that a later message has the answer which these calls were made for."""
    keeps_content = (
        caps.keeps_content_once_answered if answered else caps.keeps_content_beside_calls
    )
    if not caps.writes_calls:
        written = write_calls(caps.markup.calls.written, message.calls)
        yield replace(message, content=_joined(message.content, written), calls=())
    elif message.content.strip() and not keeps_content:
        yield Message("assistant", message.content, message.name)
        yield replace(message, content="")
    elif message.content and not caps.takes_content_and_reasoning:
        yield replace(message, content=_joined(message.reasoning, message.content), reasoning="")
    else:
        yield message


def _place_instructions(
    messages: Sequence[Message], caps: TemplateCapabilities, more: str
) -> list[Message]:
    """Instructions that the template has no place for go with the user's next message."""
    placed: list[Message] = []
    pending: list[str] = []
    leading = _leading_instructions(messages)
    first, rest = list(messages[:leading]), messages[leading:]
    if more or (leading > 1 and not caps.knows_late_system):
        first = [Message("system", _joined(*(message.content for message in first), more))]
    for at, message in enumerate([*first, *rest]):
        if message.is_instruction:
            if message.role == "developer" and not caps.knows_developer:
                message = replace(message, role="system")
            if not (caps.knows_late_system if at else caps.knows_system):
                pending.append(message.content)
                continue
        elif pending and message.role == "user":
            message, pending = replace(message, content=_joined(*pending, message.content)), []
        elif pending:
            placed.append(Message("user", _joined(*pending)))
            pending = []
        placed.append(message)
    return [*placed, Message("user", _joined(*pending))] if pending else placed


def _merge_repeats(messages: Sequence[Message], roles: set[str]) -> list[Message]:
    merged: list[Message] = []
    for role, group in groupby(messages, key=lambda message: message.role):
        run = list(group)
        if role not in roles or len(run) == 1:
            merged += run
            continue
        # Results must follow their calls directly, so content after the last call stays apart.
        size = max((at + 1 for at, each in enumerate(run) if each.calls), default=0)
        for part in filter(None, (run[:size], run[size:])):
            content = _joined(*(each.content for each in part))
            reasoning = _joined(*(each.reasoning for each in part))
            calls = [call for each in part for call in each.calls]
            merged.append(replace(part[-1], content=content, reasoning=reasoning, calls=calls))
    return merged


def _take_turns(messages: Iterable[Message]) -> Iterator[Message]:
    previous = None
    for message in messages:
        if (previous, message.role) == ("tool", "user"):
            yield _NO_CONTENT
        elif (previous, message.role) == ("assistant", "assistant"):
            yield _GO_ON
        previous = message.role
        yield message


def _leading_instructions(messages: Sequence[Message]) -> int:
    return next((at for at, each in enumerate(messages) if not each.is_instruction), len(messages))


def _is_result(message: Message) -> bool:
    return message.role == "tool"


def _is_empty_reply(message: Message) -> bool:
    return message.role == "assistant" and not (message.content.strip() or message.calls)


def _joined(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))
