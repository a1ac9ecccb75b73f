"""The messages that input items add up to."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from corral.api.core.requests.parts import (
    Other,
    Parsed,
    Part,
    Unreadable,
    Warn,
    as_text,
    media_part,
    messages_from,
    without_blobs,
)
from corral.api.openai.responses.items import (
    AudioPart,
    Content,
    CustomCallItem,
    FunctionCallItem,
    GivenPart,
    ImagePart,
    Item,
    MessageItem,
    OtherItem,
    ReasoningItem,
    ResultItem,
    ToolsItem,
)
from corral.api.openai.responses.tools import flat_name
from corral.chat.conversation import Message, ToolCall

_RESULT_FIELDS = ("output", "outputs", "result", "results", "error")
_OPAQUE_FIELDS = ("call_id", "caller", "created_by")


def messages_of(items: Sequence[Item], warn: Warn) -> list[Message]:
    """The indexes in errors and warnings count the whole conversation, stored items included."""
    pieces = (each for at, item in enumerate(items) for each in _messages_in(item, f"input[{at}]"))
    history: list[Parsed] = []
    for by_model, run in groupby(pieces, key=lambda each: each.message.role == "assistant"):
        parsed = list(run)
        history += [_one_reply(parsed)] if by_model else parsed
    return messages_from(history, warn)


def _messages_in(item: Item, param: str) -> Iterator[Parsed]:
    match item:
        case MessageItem():
            parts = _parts_of(item.content, f"{param}.content")
            yield Parsed.of(
                item.role, map(_as_text_only, parts) if item.role == "assistant" else parts
            )
        case ReasoningItem():
            yield Parsed.of("assistant", (), reasoning=item.text())
        case FunctionCallItem() | CustomCallItem():
            yield Parsed.of("assistant", (), calls=[item.call()])
        case ResultItem():
            name = item.name and flat_name(item.namespace, item.name)
            parts = _parts_of(item.output, f"{param}.output")
            yield Parsed.of("tool", parts, name=name, call_id=item.call_id)
        case ToolsItem(type="tool_search_output"):
            note = "The tools that were found can now be called."
            yield Parsed.of("tool", [note], call_id=item.call_id)
        case OtherItem():
            yield from _hosted_work(item, param)


def _hosted_work(item: OtherItem, param: str) -> Iterator[Parsed]:
    """A model is shown the work of OpenAI's own tools as it is shown that of any tool."""
    fields = without_blobs(item.fields, _OPAQUE_FIELDS)
    call_id = str(item.fields.get("call_id") or item.id)
    if item.type.endswith("_output"):
        yield Parsed.of("tool", [as_text(fields.get("output", fields))], call_id=call_id)
    elif item.type.endswith("_call"):
        results = {name: fields.pop(name) for name in _RESULT_FIELDS if name in fields}
        call = ToolCall(call_id, item.type.removesuffix("_call"), fields)
        yield Parsed.of("assistant", (), calls=[call])
        if results or "call_id" not in item.fields:  # No later item holds its result.
            yield Parsed.of("tool", [as_text(results or item.status)], call_id=call_id)
    else:
        yield Parsed.of("user", [Unreadable.of(f"An item of type {item.type[:64]!r}", param)])


def _parts_of(content: Content, param: str) -> list[Part]:
    if isinstance(content, str):
        return [content]
    return [_read_part(part, f"{param}[{at}]") for at, part in enumerate(content)]


def _read_part(part: GivenPart, param: str) -> Part:
    match part:
        case ImagePart(image_url=str(url)):
            return media_part("image", url, param)
        case ImagePart():
            return Unreadable.of("A picture", param, "It keeps no files, so send an image_url")
        case AudioPart():
            return media_part("audio", part.input_audio.data, param)
        case Other():
            return part.unreadable(param)
    return part.text


def _as_text_only(part: Part) -> Part:
    if isinstance(part, str | Unreadable):
        return part
    return Unreadable.of(f"The assistant's own {part.kind}", part.param)


def _one_reply(pieces: Iterable[Parsed]) -> Parsed:
    """A template expects a reply's reasoning, content and calls in one message."""
    messages, unreadable = zip(*pieces, strict=True)
    reply = Message(
        "assistant",
        "\n\n".join(each.content for each in messages if each.content),
        reasoning="\n\n".join(each.reasoning for each in messages if each.reasoning),
        calls=[call for each in messages for call in each.calls],
    )
    return Parsed(reply, [part for each in unreadable for part in each])
