"""Reshaping messages into what a template understands, so that none is refused or lost.

Every step keeps messages where they are, which keeps the prefix cache.
"""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import count, groupby

from corral.chat.conversation import Message, ToolCall
from corral.chat.habits import Habits
from corral.chat.wire import fill
from corral.chat.writer import write_calls, write_results


def adapt(messages: Iterable[Message], habits: Habits, instructions: str = "") -> list[Message]:
    """`instructions` are added to the system message."""
    adapted = list(_link_results(messages, habits.wire.calls.history_id))
    if habits.writes_calls and not habits.writes_several_calls:
        adapted = list(_one_call_a_turn(adapted))
    adapted = list(_write_what_the_template_cannot(adapted, habits))
    adapted = _place_instructions(adapted, habits, instructions)
    return adapted if habits.allows_repeats else _merge_repeats(adapted)


def _link_results(messages: Iterable[Message], history_id: str) -> Iterator[Message]:
    """Give calls ids that every template takes, and each result its call's id and name."""
    unanswered = _Unanswered([], [])
    numbers = count()
    for message in messages:
        if message.calls:
            calls = [
                replace(call, id=fill(history_id, id=f"call{n:05}", name=call.name, index=n))
                for call, n in zip(message.calls, numbers, strict=False)
            ]
            unanswered = _Unanswered([call.id for call in message.calls], calls)
            message = replace(message, calls=calls)
        elif message.role == "tool" and (call := unanswered.take(message)):
            message = replace(message, call_id=call.id, name=call.name)
        elif message.role == "tool":  # Its call was trimmed from the history.
            message = Message("user", write_results([message.content]))
        yield message


class _Unanswered:
    def __init__(self, given_ids: Sequence[str], calls: Sequence[ToolCall]) -> None:
        self._calls = dict(enumerate(calls))
        self._queues: dict[tuple[str, str | None], deque[int]] = defaultdict(deque)
        for at, (given, call) in enumerate(zip(given_ids, calls, strict=True)):
            for key in (("id", given), ("name", call.name), ("any", None)):
                self._queues[key].append(at)

    def take(self, result: Message) -> ToolCall | None:
        """By id, else by name, else in order: some APIs have no ids."""
        for key in (("id", result.call_id), ("name", result.name), ("any", None)):
            while queue := self._queues[key]:
                if call := self._calls.pop(queue.popleft(), None):
                    return call
        return None


def _one_call_a_turn(messages: Sequence[Message]) -> Iterator[Message]:
    results = {message.call_id: message for message in messages if message.role == "tool"}
    for message in messages:
        for at, call in enumerate(message.calls):
            yield replace(Message("assistant", "") if at else message, calls=[call])
            if call.id in results:
                yield results[call.id]
        if not message.calls and message.role != "tool":
            yield message


def _write_what_the_template_cannot(
    messages: Sequence[Message], habits: Habits
) -> Iterator[Message]:
    for is_result, run in groupby(messages, key=lambda message: message.role == "tool"):
        if is_result and not habits.writes_results:
            yield Message("user", write_results(message.content for message in run))
            continue
        for message in run:
            if message.calls and not habits.writes_calls:
                written = write_calls(habits.wire.calls, message.calls)
                yield replace(message, content=_joined(message.content, written), calls=())
            elif message.calls and message.content and not habits.takes_words_and_reasoning:
                yield replace(message, reasoning="")
            else:
                yield message


def _place_instructions(messages: Sequence[Message], habits: Habits, more: str) -> list[Message]:
    """Instructions that the template has no place for go with the user's next words."""
    placed: list[Message] = []
    pending: list[str] = []
    leading = next((at for at, m in enumerate(messages) if not _instructs(m)), len(messages))
    first, rest = list(messages[:leading]), messages[leading:]
    if more or (leading > 1 and not habits.knows_late_system):
        first = [Message("system", _joined(*(message.content for message in first), more))]
    for at, message in enumerate([*first, *rest]):
        if _instructs(message):
            if message.role == "developer" and not habits.knows_developer:
                message = replace(message, role="system")
            if not (habits.knows_late_system if at else habits.knows_system):
                pending.append(message.content)
                continue
        elif pending and message.role == "user":
            message, pending = replace(message, content=_joined(*pending, message.content)), []
        elif pending and message.role == "assistant":
            placed.append(Message("user", _joined(*pending)))
            pending = []
        placed.append(message)
    return [*placed, Message("user", _joined(*pending))] if pending else placed


def _merge_repeats(messages: Sequence[Message]) -> list[Message]:
    merged: list[Message] = []
    for role, group in groupby(messages, key=lambda message: message.role):
        run = list(group)
        if role == "tool" or any(message.calls for message in run[:-1]):
            merged += run
        else:
            merged.append(replace(run[-1], content=_joined(*(each.content for each in run))))
    return merged


def _instructs(message: Message) -> bool:
    return message.role in ("system", "developer")


def _joined(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))
