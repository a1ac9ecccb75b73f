"""How each family of models writes reasoning and tool calls.

One row drives the parser, the grammar and the writer alike. In a row's strings, `~` is optional
white space, and `$name`, `$id`, `$index`, `$key` and `$is_text` stand for those values.
"""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Reasoning:
    open: str
    close: str


@dataclass(frozen=True)
class Wrapper:
    """What is written around the words that are meant for the user."""

    opens: tuple[str, ...]
    close: str
    required: bool = True
    """Whether the model never writes words outside it."""


@dataclass(frozen=True)
class Json:
    """The arguments are one JSON object."""


@dataclass(frozen=True)
class Quoted:
    """The arguments are one object, with sorted bare keys and unescaped text between quotes."""

    quote: str


@dataclass(frozen=True)
class Tagged:
    """Each argument stands between tags: text as it is, and any other value as JSON."""

    open: str
    close: str


@dataclass(frozen=True)
class Keywords:
    """The arguments are Python's `key=value`, where a value may also be JSON."""


@dataclass(frozen=True)
class CallFormat:
    """Calls are `opening`, then head, arguments and `tail` with `separator` between, `closing`."""

    name: str
    heads: tuple[str, ...]
    """The first is how the template writes it."""
    tail: str = ""
    arguments: Json | Quoted | Tagged | Keywords = Json()
    opening: str = ""
    separator: str | None = "~"
    """None if a reply holds one call at most."""
    closing: str = ""
    anchored: bool = False
    """A call begins a reply, or follows a wrapper: in the midst of words, its head is words."""
    wrapper: Wrapper | None = None
    history_id: str = "$id"
    """What the template wants as the id of an earlier call."""


REASONING = (
    Reasoning("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
    Reasoning("<|channel>thought", "<channel|>"),
    Reasoning("<|START_THINKING|>", "<|END_THINKING|>"),
    Reasoning("[THINK]", "[/THINK]"),
    Reasoning("<seed:think>", "</seed:think>"),
    Reasoning("<ifm|think>", "</ifm|think>"),
    Reasoning("<think>", "</think>"),
)

_CALL = '{"name": "$name", "arguments": '


def _deepseek(name: str, head: str, tail: str = "") -> CallFormat:
    return CallFormat(
        name,
        opening="<｜tool▁calls▁begin｜>",
        heads=("<｜tool▁call▁begin｜>" + head,),
        tail=tail + "<｜tool▁call▁end｜>",
        closing="<｜tool▁calls▁end｜>",
    )


def _dsml(name: str, section: str) -> CallFormat:
    return CallFormat(
        name,
        opening=f"<｜DSML｜{section}>~",
        heads=('<｜DSML｜invoke name="$name">',),
        arguments=Tagged(
            '~<｜DSML｜parameter name="$key" string="$is_text">', "</｜DSML｜parameter>"
        ),
        tail="~</｜DSML｜invoke>",
        closing=f"~</｜DSML｜{section}>",
    )


def _json_list(
    name: str, opening: str, closing: str, tail: str = "}", wrapper: Wrapper | None = None
) -> CallFormat:
    return CallFormat(
        name,
        opening=opening + "[",
        heads=(_CALL,),
        tail=tail,
        separator=", ",
        closing="]" + closing,
        wrapper=wrapper,
    )


GENERIC = CallFormat("hermes", heads=("<tool_call>~" + _CALL,), tail="}~</tool_call>")
"""Also what a model is taught whose template knows no tools."""

_COMMAND = CallFormat(
    "command-r7b",
    opening="<|START_ACTION|>[~",
    heads=('{"tool_call_id": "$index", "tool_name": "$name", "parameters": ',),
    tail="}",
    separator=",~",
    closing="~]<|END_ACTION|>",
    anchored=True,
    wrapper=Wrapper(("<|START_RESPONSE|>",), "<|END_RESPONSE|>"),
)

CALL_FORMATS = (
    GENERIC,
    CallFormat(
        "qwen3-coder",
        heads=("<tool_call>~<function=$name>",),
        arguments=Tagged("~<parameter=$key>\n", "\n</parameter>"),
        tail="~</function>~</tool_call>",
    ),
    CallFormat(
        "seed-oss",
        heads=("<seed:tool_call>~<function=$name>",),
        arguments=Tagged("~<parameter=$key>", "</parameter>"),
        tail="~</function>~</seed:tool_call>",
    ),
    CallFormat(
        "glm",
        heads=("<tool_call>$name",),
        arguments=Tagged("~<arg_key>$key</arg_key>~<arg_value>", "</arg_value>"),
        tail="~</tool_call>",
    ),
    CallFormat(
        "ifm",
        opening="<ifm|tool_calls>~",
        heads=("<ifm|tool_call>$name",),
        arguments=Tagged("~<ifm|arg_key>$key</ifm|arg_key>~<ifm|arg_value>", "</ifm|arg_value>"),
        tail="~</ifm|tool_call>",
        closing="~</ifm|tool_calls>",
    ),
    CallFormat(
        "minimax-m2",
        opening="<minimax:tool_call>~",
        heads=('<invoke name="$name">',),
        arguments=Tagged('~<parameter name="$key">', "</parameter>"),
        tail="~</invoke>",
        closing="~</minimax:tool_call>",
    ),
    CallFormat(
        "minimax-m1", opening="<tool_calls>~", heads=(_CALL,), tail="}", closing="~</tool_calls>"
    ),
    CallFormat(
        "kimi-k2",
        opening="<|tool_calls_section_begin|>",
        heads=("<|tool_call_begin|>functions.$name:$index<|tool_call_argument_begin|>",),
        tail="<|tool_call_end|>",
        closing="<|tool_calls_section_end|>",
        history_id="functions.$name:$index",
    ),
    _deepseek("deepseek-r1", "function<｜tool▁sep｜>$name\n```json\n", "\n```"),
    _deepseek("deepseek-v3.1", "$name<｜tool▁sep｜>"),
    _dsml("deepseek-v3.2", "function_calls"),
    _dsml("deepseek-v4", "tool_calls"),
    CallFormat("ministral", heads=("[TOOL_CALLS]$name[ARGS]",), separator=""),
    CallFormat("mistral-small", heads=("[TOOL_CALLS]$name[CALL_ID]$id[ARGS]",), separator=""),
    _json_list("mistral-nemo", "[TOOL_CALLS]~", "", tail=', "id": "$id"}'),
    _json_list("nemotron-v2", "<TOOLCALL>", "</TOOLCALL>"),
    _json_list(
        "granite-3",
        "<|tool_call|>~",
        "",
        wrapper=Wrapper(("<response>",), "</response>", required=False),
    ),
    CallFormat(
        "apertus",
        opening="<|tools_prefix|>[",
        heads=('{"$name": ',),
        tail="}",
        separator=", ",
        closing="]<|tools_suffix|>",
    ),
    CallFormat("gigachat-3.1", heads=("<|function_call|>" + _CALL,), tail="}", separator=None),
    CallFormat(
        "harmony",
        heads=(
            "to=functions.$name<|channel|>commentary json<|message|>",
            "to=functions.$name<|channel|>commentary~<|constrain|>json<|message|>",
            "<|channel|>commentary to=functions.$name~<|constrain|>json<|message|>",
            "<|channel|>commentary to=functions.$name<|message|>",
        ),
        separator=None,
        anchored=True,
        wrapper=Wrapper(
            ("<|channel|>final<|message|>", "<|channel|>commentary<|message|>"),
            "<|end|><|start|>assistant",
        ),
    ),
    CallFormat(
        "lfm2",
        opening="<|tool_call_start|>[",
        heads=("$name(",),
        arguments=Keywords(),
        tail=")",
        separator=", ",
        closing="]<|tool_call_end|>",
    ),
    CallFormat(
        "gemma-4",
        heads=("<|tool_call>call:$name",),
        arguments=Quoted('<|"|>'),
        tail="<tool_call|>",
        separator="",
    ),
    CallFormat(
        "functiongemma",
        heads=("<start_function_call>call:$name",),
        arguments=Quoted("<escape>"),
        tail="<end_function_call>",
        separator="",
        closing="<start_function_response>",
    ),
    _COMMAND,
    replace(_COMMAND, name="cohere2-moe", wrapper=Wrapper(("<|START_TEXT|>",), "<|END_TEXT|>")),
    CallFormat("functionary-3.1", heads=("<function=$name>",), tail="</function>", separator=""),
    CallFormat(
        "llama-3",
        heads=(
            '{"name": "$name", "parameters": ',
            '<|python_tag|>{"name": "$name", "parameters": ',
        ),
        tail="}",
        separator=None,
        anchored=True,
    ),
)
