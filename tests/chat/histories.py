"""Conversations in every order of roles, and the texts that a prompt must show of them."""

from itertools import count, product

from corral.chat.conversation import Conversation, Message, Tool, ToolCall

STEPS = ("system", "user", "reply", "silence", "call", "calls with words", "result")
_PLACE = {"type": "object", "properties": {"berth_number": {"type": "integer"}}}
TOOLS = [
    Tool(
        "tides",
        "Looks up tidal tables",
        {
            "type": "object",
            "properties": {
                "port": {"type": "string", "description": "Some harbourtown"},
                "type": {"type": "string", "enum": ["neap", "springtide"]},
                "mooring": {"$ref": "#/$defs/place"},
                "window": {"anyOf": [{"$ref": "#/$defs/span"}, {"type": "null"}]},
                "stops": {"type": "array", "items": {"$ref": "#/$defs/stop"}},
            },
            "required": ["port"],
            "$defs": {
                "place": _PLACE,
                "span": {"properties": {"first_day": {"description": "Since newmoon"}}},
                "stop": {"properties": {"quay_name": {}, "next_stop": {"$ref": "#/$defs/stop"}}},
            },
        },
    ),
    Tool("buoy", "Lights it", {"properties": {"colour": {"enum": [1, 2], "default": 1}}}),
]
TOOL_TEXTS = "tides tidal port harbourtown neap springtide mooring berth_number window first_day"
TOOL_TEXTS += " newmoon stops quay_name next_stop buoy colour"


def every_order(longest):
    return (steps for size in range(1, longest + 1) for steps in product(STEPS, repeat=size))


def history(steps, tools=TOOLS):
    """The conversation, and the text of each message and call with its kind."""
    numbers, messages, texts, open_calls = count(), [], [], []

    def text(kind):
        texts.append((kind, f"{kind}{next(numbers):02}text"))
        return texts[-1][1]

    def call():
        open_calls.append(f"id{next(numbers)}")
        return ToolCall(open_calls[-1], "tides", {"port": text("call")})

    for step in steps:
        match step:
            case "system" | "user":
                messages.append(Message(step, text(step)))
            case "reply" | "silence":
                messages.append(Message("assistant", text(step) if step == "reply" else ""))
            case "result":
                call_id = open_calls.pop(0) if open_calls else "trimmed"
                messages.append(Message("tool", text(step), call_id=call_id))
            case _:
                open_calls.clear()
                for at in reversed(range(len(texts))):  # Replies just before a call are its words.
                    if texts[at][0] != "reply":
                        break
                    texts[at] = "words", texts[at][1]
                words = text("words") if "words" in step else ""
                calls = [call() for _ in range(2 if words else 1)]
                messages.append(Message("assistant", words, reasoning="Hm", calls=calls))
    return Conversation(messages, tools), texts


def faults(prompt, texts):
    """What the prompt lacks, or has out of order.

    Templates put instructions first or last, words before or after their calls, and each result
    after its own call or after all of them. The rest has one order.
    """
    if missing := [text for _, text in texts if text not in prompt]:
        return missing
    for kinds in (
        {"user", "reply", "call"},
        {"user", "reply", "result"},
        {"user", "reply", "words"},
    ):
        ordered = [text for kind, text in texts if kind in kinds]
        if ordered != sorted(ordered, key=prompt.index):
            return ordered
    return []
