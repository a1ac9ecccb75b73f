"""What real models write, played through the grammar and the parser, gives what they meant."""

import json
from typing import NamedTuple

import pytest

from tests.chat import templates
from tests.scripted import serve_scripted

CHAT = "/v1/chat/completions"
TEXT, WHOLE = {"type": "string"}, {"type": "integer"}
EDIT = {"type": "object", "properties": {"old": TEXT, "new": TEXT, "all": {"type": "boolean"}}}
PARAMETERS = {
    "tides": {
        "properties": {"port": TEXT, "first_day": WHOLE, "days": WHOLE},
        "required": ["port"],
    },
    "edit": {
        "properties": {
            "edits": {"type": "array", "items": EDIT},
            "size": {"type": ["string", "integer"]},
            "mode": {"enum": ["fast", "safe"]},
        },
        "additionalProperties": WHOLE,
    },
}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": {"type": "object", **schema}}}
    for name, schema in PARAMETERS.items()
]
IM = ["<|im_start|>", "<|im_end|>"]
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
OWN_TAGS = templates.JSON_CALLS.replace("think>", "mm:ponder>")
MODELS = {
    "plain": (templates.PLAIN, IM, []),
    "json": (templates.JSON_CALLS, IM, [*TAGS, "<code>"]),
    "own tags": (OWN_TAGS, IM, []),
    "bare results": (templates.BARE_RESULTS, IM, TAGS),
    "tagged": (templates.TAGGED_CALLS, IM, TAGS),
    "strict": (templates.STRICT_TURNS, ["[TOOL_CALLS]", "[ARGS]"], []),
    "bare call": (templates.ONE_BARE_CALL, [*IM, "<|python_tag|>"], []),
    "channels": (
        templates.CHANNELS,
        [
            "<|start|>",
            "<|end|>",
            "<|channel|>",
            "<|message|>",
            "<|constrain|>",
            "<|call|>",
            "<|return|>",
        ],
        [],
    ),
    "quoted": (
        templates.RESULTS_AFTER_CALLS,
        ["<|turn>", "<turn|>", "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'],
        [],
    ),
}


class Case(NamedTuple):
    model: str
    reply: str
    calls: list = []
    words: str = ""
    thought: str = ""
    fields: dict = {"tools": TOOLS}


def tides(**arguments):
    return [("tides", {"port": "Brest", **arguments})]


def edit(**arguments):
    return [("edit", arguments)]


def tagged(name, **arguments):
    pairs = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in arguments.items())
    return f"<tool_call>\n<function={name}>\n{pairs}</function>\n</tool_call>"


def in_json(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


BREST = '{"port": "Brest"}'
BARE = f'{{"name": "tides", "arguments": {BREST}}}'
CALL, IN_TAGS = in_json("tides", BREST), tagged("tides", port="Brest")
LLAMA = BARE.replace("arguments", "parameters")
GEMMA = '<|tool_call>call:tides{port:<|"|>Brest<|"|>}<tool_call|>'
END = "</think>\n\n"
NEXT = "<|end|><|start|>assistant"
BOTH = tides(days=3, first_day=1)
XML = "<a>\n  <parameter>x</parameter>\n</a>"
SCHEMA = {"type": "object", "properties": {"a": WHOLE, "b": WHOLE, "c": WHOLE}, "required": ["c"]}

CASES = {
    "tags in any order": Case(
        "tagged", END + tagged("tides", port="Brest", days=3, first_day=1), BOTH
    ),
    "JSON in any order": Case(
        "json", in_json("tides", '{"days": 3, "first_day": 1, "port": "Brest"}'), BOTH
    ),
    "quoted in any order": Case(
        "quoted",
        '<|tool_call>call:tides{port:<|"|>Brest<|"|>,first_day:1,days:3}<tool_call|>',
        BOTH,
    ),
    "keywords in any order": Case("bare call", "[tides(days=3, port='Brest', first_day=1)]", BOTH),
    "nested in any order": Case(
        "json",
        in_json("edit", '{"edits": [{"all": true, "new": "b", "old": "a"}]}'),
        edit(edits=[{"all": True, "new": "b", "old": "a"}]),
    ),
    "an answer's optional properties in any order": Case(
        "json",
        '{"b": 2, "c": 3, "a": 1}',
        words='{"b": 2, "c": 3, "a": 1}',
        fields={"json_schema": SCHEMA},
    ),
    "null for what is left out": Case(
        "json", in_json("tides", '{"days": null, "port": "Brest"}'), tides()
    ),
    "None for what is left out": Case(
        "tagged", END + tagged("edit", edits="None", mode="null", more=1), edit(more=1)
    ),
    "escapes": Case(
        "json",
        in_json("tides", r'{"port": "M\u00fcn \ud83e\udded\/ \d \' ' + '\n"}'),
        tides(port="Mün 🧭/ \\d ' \n"),
    ),
    "a token of the vocabulary's as text": Case(
        "json",
        "Use <code>. " + in_json("tides", '{"port": "<code></think>"}'),
        tides(port="<code></think>"),
        "Use <code>.",
    ),
    "Python between tags": Case(
        "tagged",
        END + tagged("edit", edits=[{"old": "a", "all": True}]),
        edit(edits=[{"old": "a", "all": True}]),
    ),
    "text or a number": Case(
        "tagged",
        END + tagged("edit", size="2 MB") + tagged("edit", size=2),
        edit(size="2 MB") + edit(size=2),
    ),
    "tags on one line": Case("tagged", END + IN_TAGS.replace("\n", ""), tides()),
    "a closing tag in the text": Case("tagged", END + tagged("tides", port=XML), tides(port=XML)),
    "an empty text": Case("tagged", END + IN_TAGS.replace("Brest\n", ""), tides(port="")),
    "no opening tag": Case(
        "tagged", f"{END}Wait.\n" + IN_TAGS.removeprefix("<tool_call>\n"), tides(), "Wait."
    ),
    "no closing tag": Case("tagged", END + IN_TAGS.removesuffix("\n</tool_call>"), tides()),
    "JSON in place of tags": Case("tagged", END + CALL, tides()),
    "words that only look like a call": Case(
        "tagged", f"{END}Try <function=tidal> now", words="Try <function=tidal> now"
    ),
    "a call inside the reasoning": Case("tagged", f"So.\n{IN_TAGS}", tides(), thought="So."),
    "a tag that the reasoning names": Case(
        "json", f"<think>In <tool_call> tags{END}{CALL}", tides(), thought="In <tool_call> tags"
    ),
    "words between calls": Case("json", f"{CALL}\nAnd again.\n{CALL}", tides() * 2, "And again."),
    "compact JSON": Case("json", CALL.replace(" ", "").replace("\n", ""), tides()),
    "indented JSON": Case(
        "json", f"<tool_call>\n{json.dumps(json.loads(BARE), indent=2)}\n</tool_call>", tides()
    ),
    "bare JSON": Case("json", f"{BARE}\n{BARE}", tides() * 2),
    "fenced JSON": Case("json", f"```json\n{BARE}\n```\n```json\n{BARE}\n```", tides() * 2),
    "the wrong tag": Case("json", f"<tools>\n{BARE}\n</tools>", tides()),
    "an answer in JSON": Case("bare call", '{"name": "Alice"}', words='{"name": "Alice"}'),
    "an answer that is a list": Case("bare call", "[tidal(1)]", words="[tidal(1)]"),
    "a type before the name": Case("bare call", '{"type": "function", ' + LLAMA[1:], tides()),
    "calls after a Python tag": Case("bare call", f"<|python_tag|>{LLAMA}; {BARE}", tides() * 2),
    "a function's tag": Case("bare call", f"Ok <function=tides>{BREST}</function>", tides(), "Ok"),
    "no marker of arguments": Case("strict", f"[TOOL_CALLS]tides{BREST}", tides()),
    "no marker of calls": Case("strict", f"tides[ARGS]{BREST}", tides()),
    "a list of calls": Case("strict", f"[TOOL_CALLS][{BARE}, {BARE}]", tides() * 2),
    "words that begin with a tool's name": Case("strict", "tides rise", words="tides rise"),
    "a call on the analysis channel": Case(
        "channels", f"<|channel|>analysis to=functions.tides code<|message|>{BREST}", tides()
    ),
    "a stray channel": Case(
        "channels",
        f"<|channel|>commentary to=assistant<|channel|>analysis<|message|>Hm{NEXT}"
        "<|channel|>final <|constrain|>json<|message|>{}",
        words="{}",
        thought="Hm",
    ),
    "a typed answer without tools": Case(
        "channels", "<|channel|>final <|constrain|>json<|message|>[]", words="[]", fields={}
    ),
    "a call inside the thought channel": Case(
        "quoted", f"<|channel>thought\nHm{GEMMA}<tool_call|>", tides(), thought="Hm"
    ),
    "a thought after the answer": Case(
        "quoted", "Yes<|channel>thought\nHm<channel|><channel|>", words="Yes", thought="Hm"
    ),
    "quoted keys": Case("quoted", GEMMA.replace("port:", '"port": '), tides()),
    "Python in a fence": Case("plain", "```tool_code\ntides(port='Brest')\n```", tides()),
    "one call from a taught model": Case("plain", f"{CALL}\n{CALL}", tides()),
    "several from a taught model if asked": Case(
        "plain",
        f"{CALL}\n{CALL}",
        tides() * 2,
        fields={"tools": TOOLS, "parallel_tool_calls": True},
    ),
    "tags that only the template names": Case(
        "own tags", "<mm:ponder>Hm</mm:ponder>Yes", words="Yes", thought="Hm", fields={}
    ),
    "a closing tag alone": Case("own tags", "</mm:ponder>Yes", words="Yes", fields={}),
    "a stop string in the reasoning": Case(
        "tagged",
        f"Question: a\n\nb\n{END}Yes. Question: c",
        words="Yes. ",
        thought="Question: a\n\nb",
        fields={"stop": ["Question:", "\n\n"]},
    ),
    "a stop string in reasoning of plain tokens": Case(
        "own tags", "<mm:ponder>a.</mm:ponder>b.c", words="b", thought="a.", fields={"stop": "."}
    ),
    "a stop string in a channel's header": Case(
        "channels",
        f"<|channel|>analysis<|message|>Hm{NEXT}<|channel|>final<|message|>Yes, finally",
        words="Yes, ",
        thought="Hm",
        fields={"stop": ["analysis", "final", "<|end|>"]},
    ),
    "a stop string in reasoning that shows how a call is written": Case(
        "json",
        f'<think>As <tool_call>{{"name": "x", "arguments": 1}}. So{END}Yes. No',
        words="Yes",
        thought='As <tool_call>{"name": "x", "arguments": 1}. So',
        fields={"tools": TOOLS, "stop": "."},
    ),
    "a bare call that is required beside a format": Case(
        "bare call",
        f"{LLAMA} ",
        tides(),
        fields={"tools": TOOLS, "tool_choice": "required", "json_schema": SCHEMA},
    ),
    # The dots stand where the closing tokens are forced, so the answer is whole only if all are.
    "a budget's end as the template replays it": Case(
        "tagged", "abc....Yes", words="Yes", thought="abc", fields={"reasoning_budget_tokens": 3}
    ),
    "a budget's end as the template turns reasoning off": Case(
        "bare results",
        f"<think>abc...{CALL}",
        tides(),
        thought="abc",
        fields={"tools": TOOLS, "reasoning_budget_tokens": 3},
    ),
    "a budget's end that opens the answer": Case(
        "channels",
        f"<|channel|>analysis<|message|>abc{'.' * 18}Yes",
        words="Yes",
        thought="abc",
        fields={"reasoning_budget_tokens": 3},
    ),
    "a budget that runs out in a call": Case(
        "tagged",
        f"a{IN_TAGS}",
        tides(),
        thought="a",
        fields={"tools": TOOLS, "reasoning_budget_tokens": 30},
    ),
}


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    models = {
        name.replace(" ", "-"): {
            "template": template,
            "markers": markers,
            "text_markers": text_markers,
            "replies": [case.reply for case in CASES.values() if case.model == name],
        }
        for name, (template, markers, text_markers) in MODELS.items()
    }
    with serve_scripted(tmp_path_factory.mktemp("stage"), models) as stage:
        yield stage


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_the_client_gets_what_the_model_meant(stage, case):
    body = stage.body(case.model.replace(" ", "-"), case.reply, **case.fields)
    (choice,) = stage.server.post(CHAT, **body)["choices"]
    message = choice["message"]
    calls = [call["function"] for call in message.get("tool_calls") or []]
    assert [(call["name"], json.loads(call["arguments"])) for call in calls] == case.calls
    assert (message["content"] or "", message.get("reasoning_content") or "") == case[3:5]
    assert choice["finish_reason"] == ("tool_calls" if case.calls else "stop")

    deltas = [
        each["delta"] for chunk in stage.server.chunks(CHAT, **body) for each in chunk["choices"]
    ]
    pieces = [call["function"] for delta in deltas for call in delta.get("tool_calls") or []]
    assert "".join(piece["arguments"] for piece in pieces) == "".join(c["arguments"] for c in calls)
    assert "".join(delta.get("content") or "" for delta in deltas) == case.words
    assert "".join(delta.get("reasoning_content") or "" for delta in deltas) == case.thought


def test_words_between_calls_keep_their_place_in_the_other_dialects(stage):
    server, asked = stage.server, stage.cue("json", CASES["words between calls"].reply, tools=TOOLS)
    functions = [tool["function"] for tool in TOOLS]
    tools = [{"name": each["name"], "input_schema": each["parameters"]} for each in functions]
    common = {"model": "json", "temperature": 0}
    messages = [{"role": "user", "content": asked}]
    blocks = server.post("/v1/messages", **common, messages=messages, tools=tools, max_tokens=500)
    assert [block["type"] for block in blocks["content"]] == ["tool_use", "text", "tool_use"]
    tools = [{"type": "function", "strict": False, **each} for each in functions]
    with server.openai.responses.stream(**common, input=asked, tools=tools) as stream:
        items = stream.get_final_response().output
    assert [item.type for item in items] == ["function_call", "message", "function_call"]
