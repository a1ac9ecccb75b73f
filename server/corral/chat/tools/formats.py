"""How each family of models writes reasoning and tool calls, in the terms of `notation.py`.

One row drives the parser, the grammar and the writer alike.
"""

from dataclasses import replace

from corral.chat.tools.notation import (
    CallFormat,
    CallSyntax,
    ContentWrapper,
    KeywordArguments,
    QuotedArguments,
    ReasoningFormat,
    TaggedArguments,
)

REASONING = (
    ReasoningFormat("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
    ReasoningFormat("<|channel>thought", "<channel|>"),
    ReasoningFormat("<|START_THINKING|>", "<|END_THINKING|>"),
    ReasoningFormat("<|open|>think<|sep|>", "<|close|>think<|sep|>"),
    ReasoningFormat("<|content_thinking|>", "<|end_message|><|message_model|>"),
    ReasoningFormat("<|think|>", "<|end|><|begin|>assistant"),
    ReasoningFormat("to=self<|message|>", "<|eom|><|start|>assistant"),
    ReasoningFormat("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]"),
    ReasoningFormat("[THINK]", "[/THINK]"),
    ReasoningFormat("<think>", "</think>"),
)
"""A pair of tags such as `<x:think>` and `</x:think>` needs no row, since probing finds it."""

_CALL = '{^"name": "$name", "arguments": '
_CALL_BY_PARAMETERS = '{^"name": "$name", "parameters": '
_JSON_CALLS = (_CALL, _CALL_BY_PARAMETERS)
_END = ("^}",)


def _json_calls(*before: str) -> tuple[str, ...]:
    return tuple(each + call for each in before for call in _JSON_CALLS)


def _json_list(opening: str, closing: str, tails: tuple[str, ...] = _END) -> CallSyntax:
    return CallSyntax(
        _JSON_CALLS, tails=tails, opening=f"{opening}[^", separator=", ", closing=f"^]{closing}"
    )


def _before_content(syntax: CallSyntax) -> CallSyntax:
    return replace(syntax, begins="before content")


_HERMES = CallSyntax(_json_calls("<tool_call>~"), tails=_END, closers=("~</tool_call>",))
_WRONG_TAGS = ("tools", "function", "function-call", "function_call")
_BARE_JSON = CallSyntax(
    _json_calls("", *(f"<{tag}>~" for tag in _WRONG_TAGS)),
    tails=_END,
    closers=tuple(f"~</{tag}>" for tag in ("tool_call", *_WRONG_TAGS)),
    begins="before content",
)
_FENCED_JSON = CallSyntax(
    _json_calls("```json~", "```tool_call~", "```tool_code~", "```xml~", "```~"),
    tails=("^}~```",),
    begins="before content",
)
_PYTHON_LIST = CallSyntax(
    ("$name(",), KeywordArguments(), ("^)",), opening="[", separator=", ", closing="]"
)


def _function_tags(name: str, tag: str, padding: tuple[str, str] | None) -> CallFormat:
    written = CallSyntax(
        (f"<{tag}>~<function=$name>",),
        TaggedArguments("~<parameter=$key>", "</parameter>", padding),
        ("~</function>",),
        closers=(f"~</{tag}>",),
    )
    unwrapped = replace(written, heads=("<function=$name>",), begins="at its name")
    as_json = replace(_HERMES, heads=_json_calls(f"<{tag}>~"), closers=written.closers)
    return CallFormat(name, written, (unwrapped, as_json))


def _argument_tags(name: str, tag: str, after_name: str = "", *, listed: bool) -> CallFormat:
    """`tag` is the format string that makes a tag's name from a word."""
    call, calls, key, value = map(tag.format, ("tool_call", "tool_calls", "arg_key", "arg_value"))
    syntax = CallSyntax(
        (f"<{call}>$name{after_name}",),
        TaggedArguments(f"~<{key}>$key</{key}>~<{value}>", f"</{value}>"),
        (f"~</{call}>",),
    )
    if listed:
        syntax = replace(syntax, opening=f"<{calls}>~", closing=f"~</{calls}>")
    return CallFormat(name, syntax)


def _invocations(name: str, section: str, prefix: str, attributes: str = "") -> CallFormat:
    written = CallSyntax(
        (f'<{prefix}invoke name="$name">',),
        TaggedArguments(f'~<{prefix}parameter name="$key"{attributes}>', f"</{prefix}parameter>"),
        (f"~</{prefix}invoke>",),
        opening=f"<{section}>~",
        closing=f"~</{section}>",
    )
    unwrapped = replace(
        written, opening="", closing="", closers=(written.closing,), begins="at its name"
    )
    return CallFormat(name, written, (unwrapped,))


def _deepseek(name: str, head: str, tail: str = "") -> CallFormat:
    syntax = CallSyntax(
        ("<｜tool▁call▁begin｜>" + head,),
        tails=(tail + "^<｜tool▁call▁end｜>",),
        opening="<｜tool▁calls▁begin｜>",
        closing="^<｜tool▁calls▁end｜>",
    )
    return CallFormat(name, syntax)


_MISTRAL_LIST = _json_list("[TOOL_CALLS]^", "", (', "id": "$id"^}', *_END))


def _mistral(name: str, *after_names: str) -> CallFormat:
    written = CallSyntax(tuple(f"[TOOL_CALLS]$name{after}" for after in after_names), separator="")
    return CallFormat(name, written, (_MISTRAL_LIST, _before_content(CallSyntax(("$name[ARGS]",)))))


def _gemma(name: str, opening: str, quote: str, tail: str, closing: str = "") -> CallFormat:
    written = CallSyntax(
        (f"{opening}call:$name",), QuotedArguments(quote), (tail,), separator="", closing=closing
    )
    bare = CallSyntax(
        ("call:$name",), QuotedArguments(quote), closers=(tail,), begins="before content"
    )
    return CallFormat(name, written, (bare,))


def _cohere(name: str, word: str) -> CallFormat:
    syntax = CallSyntax(
        ('{^"tool_call_id": "$index", "tool_name": "$name", "parameters": ',),
        tails=_END,
        opening="<|START_ACTION|>[~",
        separator=",~",
        closing="~]<|END_ACTION|>",
    )
    return CallFormat(
        name, syntax, wrapper=ContentWrapper((f"<|START_{word}|>",), f"<|END_{word}|>")
    )


_CHANNELS = ("<|channel|>commentary", "<|channel|>analysis")
_MESSAGES = (
    " json<|message|>",
    " $type<|message|>",
    "^<|constrain|>^$type<|message|>",
    "<|message|>",
)
"""The ways in which Harmony's headers end, with or without a content type."""
_HARMONY = CallFormat(
    "harmony",
    CallSyntax(
        (
            *(f"to=functions.$name{channel}{end}" for channel in _CHANNELS for end in _MESSAGES),
            *(f"{channel} to=functions.$name{end}" for channel in _CHANNELS for end in _MESSAGES),
        ),
        separator=None,
    ),
    wrapper=ContentWrapper(
        (*(f"<|channel|>final{end}" for end in _MESSAGES[::-1]), f"{_CHANNELS[0]}<|message|>"),
        "<|end|><|start|>assistant",
    ),
    noise=(_CHANNELS[0], f"{_CHANNELS[0]} to=assistant"),
)

_KIMI_CALL = CallSyntax(
    ("<|tool_call_begin|>^functions.$name:$index^<|tool_call_argument_begin|>",),
    tails=("^<|tool_call_end|>",),
)
_LLAMA_CALLS = (
    *_JSON_CALLS[::-1],
    '{^"type": "function", "name": "$name", "parameters": ',
    '{^"type": "function", "function": "$name", "parameters": ',
    '{^"function": "$name", "parameters": ',
)
_FUNCTION_WITH_JSON = CallSyntax(("<function=$name>",), tails=("^</function>",), separator="")
_MUSE = _invocations("muse", "atem:function_calls", "atem:").written

HERMES = CallFormat("hermes", _HERMES, (_BARE_JSON, _FENCED_JSON))
TAUGHT = CallFormat(
    "taught",
    _HERMES,
    (
        *HERMES.variants,
        CallSyntax(
            ("```tool_code~$name(",), KeywordArguments(), ("^)~```",), begins="before content"
        ),
    ),
)
"""For a model whose template knows no tools. The system message shows it how to call one."""

CALL_FORMATS = (
    HERMES,
    _function_tags("qwen3-coder", "tool_call", ("\n", "\n")),
    _function_tags("seed-oss", "seed:tool_call", None),
    _argument_tags("glm", "{}", listed=False),
    _argument_tags("ifm", "ifm|{}", listed=True),
    _argument_tags("hunyuan-3", "{}:opensource", "<tool_sep:opensource>", listed=True),
    _invocations("minimax-m2", "minimax:tool_call", ""),
    CallFormat(
        "minimax-m1",
        CallSyntax(_JSON_CALLS, tails=_END, opening="<tool_calls>~", closing="~</tool_calls>"),
    ),
    CallFormat("apriel", _json_list("<tool_calls>", "</tool_calls>", (*_END, ', "id": "$id"^}'))),
    CallFormat(
        "minicpm-5",
        CallSyntax(
            ('<function name="$name">',),
            TaggedArguments('^<param name="$key">', "</param>", ("<![CDATA[", "]]>")),
            ("^</function>",),
        ),
    ),
    CallFormat(
        "kimi-k2",
        replace(
            _KIMI_CALL,
            opening="<|tool_calls_section_begin|>^",
            closing="^<|tool_calls_section_end|>",
        ),
        (replace(_KIMI_CALL, closers=("^<|tool_calls_section_end|>",)),),
        history_id="functions.$name:$index",
    ),
    CallFormat(
        "kimi-k3",
        CallSyntax(
            ('<|open|>call tool="$name" index="$index"<|sep|>',),
            TaggedArguments(
                '<|open|>argument key="$key" type="$type"<|sep|>', "<|close|>argument<|sep|>"
            ),
            ("<|close|>call<|sep|>",),
            opening="<|open|>tools<|sep|>",
            separator="",
            closing="<|close|>tools<|sep|>",
        ),
        wrapper=ContentWrapper(("<|open|>response<|sep|>",), "<|close|>response<|sep|>"),
        noise=("<|close|>message<|sep|>",),
    ),
    _deepseek("deepseek-r1", "function<｜tool▁sep｜>$name\n```json\n", "~```"),
    _deepseek("deepseek-v3.1", "$name<｜tool▁sep｜>"),
    _invocations("deepseek-v3.2", "｜DSML｜function_calls", "｜DSML｜", ' string="$is_text"'),
    _invocations("deepseek-v4", "｜DSML｜tool_calls", "｜DSML｜", ' string="$is_text"'),
    _invocations("deepseek-v4.1", "｜DSML｜ calls", "｜DSML｜ ", ' string="$is_text"'),
    CallFormat(
        "mistral-nemo", _MISTRAL_LIST, (_before_content(replace(_MISTRAL_LIST, opening="[^")),)
    ),
    _mistral("ministral", "[ARGS]", ""),
    _mistral("mistral-small", "[CALL_ID]$id[ARGS]", "[ARGS]", ""),
    CallFormat("nemotron-v2", _json_list("<TOOLCALL>", "</TOOLCALL>")),
    CallFormat(
        "granite-3",
        _json_list("<|tool_call|>^", ""),
        (_json_list("<tool_call>^", ""),),
        wrapper=ContentWrapper(("<response>",), "</response>", required=False),
    ),
    CallFormat(
        "apertus",
        replace(_json_list("<|tools_prefix|>", "<|tools_suffix|>"), heads=('{^"$name": ',)),
    ),
    CallFormat(
        "gigachat-3.1", CallSyntax(_json_calls("<|function_call|>"), tails=_END, separator=None)
    ),
    _HARMONY,
    CallFormat(
        "solar",
        CallSyntax(
            ("<|tool_call:begin|>$id<|tool_call:name|>$name<|tool_call:args|>",),
            tails=("<|tool_call:end|>",),
            opening="<|tool_calls|>",
            separator="",
        ),
        wrapper=ContentWrapper(("<|content|>",), "<|end|><|begin|>assistant"),
    ),
    CallFormat(
        "muse",
        CallSyntax(
            (f"to=$name<|message|>{_MUSE.opening}{_MUSE.heads[0]}",),
            _MUSE.arguments,
            (_MUSE.tails[0] + _MUSE.closing,),
            separator="<|eom|><|start|>assistant ",
        ),
        wrapper=ContentWrapper(
            ("to=user<|message|>", "to=commentary<|message|>"), "<|eom|><|start|>assistant"
        ),
        noise=("<|eom|><|start|>assistant",),
    ),
    CallFormat(
        "inkling",
        CallSyntax(
            ('$name<|content_invoke_tool_json|>{"name":^"$name",^"args":^',),
            tails=("^}<|end_message|>",),
            separator="<|message_model|>",
        ),
        wrapper=ContentWrapper(("<|content_text|>",), "<|end_message|>"),
        noise=("<|message_model|>",),
    ),
    CallFormat(
        "lfm2",
        replace(_PYTHON_LIST, opening="<|tool_call_start|>[", closing="]<|tool_call_end|>"),
        (_json_list("<|tool_call_start|>", "<|tool_call_end|>"),),
        hint="List of tools: ",
    ),
    _gemma("gemma-4", "<|tool_call>", '<|"|>', "<tool_call|>"),
    _gemma(
        "functiongemma",
        "<start_function_call>",
        "<escape>",
        "<end_function_call>",
        closing="<start_function_response>",
    ),
    _cohere("command-r7b", "RESPONSE"),
    _cohere("cohere2-moe", "TEXT"),
    CallFormat("functionary-3.1", _FUNCTION_WITH_JSON),
    CallFormat(
        "llama-3",
        CallSyntax(_LLAMA_CALLS, tails=_END, closers=("", ";"), begins="before content"),
        (
            CallSyntax(
                tuple(f"<|python_tag|>{each}" for each in _LLAMA_CALLS), tails=_END, closers=(";",)
            ),
            replace(_FUNCTION_WITH_JSON, begins="at its name"),
            _before_content(_PYTHON_LIST),
            _FENCED_JSON,
        ),
    ),
)
