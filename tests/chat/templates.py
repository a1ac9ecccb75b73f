"""Chat templates written for these tests, each with the quirks of one family of real ones."""

_CHATML_TURN = "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
_CHATML_OPENING = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
_LIST_AS_JSON = "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"


def _each(body):
    return "{% for m in messages %}" + body + "{% endfor %}"


def _each_call(body):
    return "{% for c in m.tool_calls or [] %}{% set f = c.function %}" + body + "{% endfor %}"


def _refuse(condition, why):
    return f"{{% if {condition} %}}{{{{ raise_exception('{why}') }}}}{{% endif %}}"


PLAIN = _each(_CHATML_TURN) + _CHATML_OPENING
"""It knows no tools."""

ALTERNATING = (
    _each(
        _refuse("m.role not in ('user', 'assistant')", "No such role")
        + _refuse("(m.role == 'user') != (loop.index is odd)", "Roles must alternate")
        + _CHATML_TURN
    )
    + _CHATML_OPENING
)
"""It has no system role, and wants turns taken."""

BARE_RESULTS = (
    "{% if tools %}<|im_start|>system\nCall these in <tool_call> tags: {{ tools }}<|im_end|>\n"
    "{% endif %}"
    + _each("<|im_start|>{{ 'user' if m.role == 'tool' else m.role }}\n{{ m.content }}<|im_end|>\n")
    + "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{{ '<think>\n\n</think>\n' if enable_thinking is false }}{% endif %}"
)
"""It lists tools, writes no calls, and shows a result as if the user had said it."""

JSON_CALLS = (
    _LIST_AS_JSON
    + _each(
        "<|im_start|>{{ m.role }}\n"
        "{{ '<think>\n' ~ m.reasoning_content ~ '\n</think>\n\n' if m.reasoning_content }}"
        "{{ m.content }}"
        + _each_call("<tool_call>\n{{ f | tojson }}\n</tool_call>")
        + "<|im_end|>\n{# Code goes between <code> and </code>. #}"
    )
    + _CHATML_OPENING
)

TAGGED_CALLS = (
    _refuse("not messages | selectattr('role', 'eq', 'user') | list", "No user query")
    + _LIST_AS_JSON
    + _each(
        _refuse("m.role == 'system' and not loop.first", "System must come first")
        + "<|im_start|>{{ m.role }}\n"
        "{{ '<think>\n' ~ m.reasoning_content ~ '\n</think>\n\n' if m.reasoning_content }}"
        "{{ m.content }}"
        + _each_call(
            "<tool_call>\n<function={{ f.name }}>\n{% for k, v in f.arguments.items() %}"
            "<parameter={{ k }}>\n{{ v }}\n</parameter>\n{% endfor %}</function>\n</tool_call>"
        )
        + "<|im_end|>\n"
    )
    + "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n{% endif %}"
)
"""It needs a user's message, takes one system message, and opens the reasoning itself."""

STRICT_TURNS = (
    "{% set seen = namespace(turns=0) %}{{ '[TOOLS]' ~ tools | tojson if tools }}"
    + _each(
        _refuse("m.role == 'assistant' and not (m.content or m.tool_calls)", "An empty reply")
        + _refuse("m.role == 'system' and not loop.first", "System must come first")
        + "{% if m.role == 'user' or (m.role == 'assistant' and not m.tool_calls) %}"
        + _refuse("(m.role == 'user') != (seen.turns is even)", "Roles must alternate")
        + "{% set seen.turns = seen.turns + 1 %}{% endif %}"
        "[{{ m.role }}]{{ m.content if not m.tool_calls }}"
        + _each_call("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}")
        + "</s>"
    )
)
"""It wants turns taken apart from calls and results, and drops the words beside a call."""

ONE_BARE_CALL = (
    _LIST_AS_JSON
    + _each(
        _refuse("(m.tool_calls or []) | length > 1", "One call at once")
        + "<|im_start|>{{ m.role }}\n{{ m.content if not m.tool_calls }}"
        + _each_call('{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}')
        + "<|im_end|>\n"
    )
    + _CHATML_OPENING
)

_WALK_SCHEMAS = (
    "{% for t in tools or [] %}{{ t.function.name }} // {{ t.function.description }}\n"
    "{% for name, p in t.function.parameters.properties.items() if name != 'type' %}"
    "{{ name }}: {{ p.type }} {{ p.description }} {{ 'default ' + p.default if p.default }}"
    "{{ p.enum | join('|') if p.enum }}{{ p.properties | list if p.properties }}\n"
    "{% endfor %}{% endfor %}"
)

CHANNELS = (
    "Reasoning: {{ reasoning_effort | default('medium') }}\n"
    + _WALK_SCHEMAS
    + "{% set last = namespace(call=none) %}"
    + _each(
        "{% if m.tool_calls %}{% set last.call = m.tool_calls[0].function %}"
        + _refuse("m.content and m.thinking", "Words or reasoning")
        + "{% if m.content or m.thinking %}<|start|>assistant<|channel|>analysis<|message|>"
        "{{ m.content or m.thinking }}<|end|>{% endif %}"
        "<|start|>assistant to=functions.{{ last.call.name }}<|channel|>commentary json<|message|>"
        "{{ last.call.arguments | tojson }}</s>"
        "{% elif m.role == 'assistant' %}{% set last.call = none %}"
        "<|start|>assistant<|channel|>final<|message|>{{ m.content }}<|end|>"
        "{% elif m.role != 'system' or loop.first %}"
        + _refuse("m.role == 'tool' and not last.call", "A result without a call")
        + "<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}"
    )
    + "{{ '<|start|>assistant' if add_generation_prompt }}"
)
"""It walks schemas, writes only a message's first call, and drops later system messages."""

RESULTS_AFTER_CALLS = (
    _WALK_SCHEMAS
    + _each(
        "{% if m.role != 'tool' %}<|turn>{{ m.role }}\n"
        "{{ '<|channel>thought\n' ~ m.reasoning_content ~ '\n<channel|>' if m.reasoning_content }}"
        + _each_call(
            "<|tool_call>call:{{ f.name }}{ {%- for k, v in f.arguments | dictsort %}{{ k }}:"
            "{{ '<|\"|>' ~ v ~ '<|\"|>' if v is string else v }}{{ ',' if not loop.last }}"
            "{% endfor %}}<tool_call|>"
        )
        + "{% set run = namespace(on=m.tool_calls) %}{% for r in messages[loop.index:] %}"
        "{% set run.on = run.on and r.role == 'tool' %}{{ '=' ~ r.content if run.on }}{% endfor %}"
        "{{ m.content }}{{ '<turn|>\n' if m.content or not m.tool_calls }}{% endif %}"
    )
    + "{{ '<|turn>assistant\n' if add_generation_prompt and messages[-1].role != 'tool' }}"
)
"""It shows only the results that directly follow their calls, inside the assistant's turn."""

TEMPLATES = {name: text for name, text in globals().items() if name.isupper() and name[0] != "_"}
