import pytest

from corral.chat.conversation import Conversation, Message, Tool, ToolCall
from corral.chat.template.chat_template import ChatTemplate
from corral.errors import InvalidRequest, ModelError
from corral.protocol import Marker
from corral.text.markers import ESCAPE, unescape

MARKERS = {"<end>": Marker(0, control=True), "</think>": Marker(1, control=False)}
OPENING = "{% if add_generation_prompt %}[assistant]{% endif %}"


def each_message(body):
    return f"{{% for m in messages %}}{body}{{% endfor %}}{OPENING}"


PLAIN = each_message("[{{ m.role }}]{{ m.content }}<end>")


def render(source, *turns, **options):
    template = ChatTemplate(source, "<s>", "<end>", MARKERS)
    return template.render(Conversation([Message(*turn) for turn in turns], **options)).prompt


def test_developer_becomes_system_unless_the_template_knows_it():
    turns = [("developer", "Be brief"), ("user", "Hi")]
    assert render(PLAIN, *turns) == "[system]Be brief<end>[user]Hi<end>[assistant]"
    assert render("{# developer #}" + PLAIN, *turns).startswith("[developer]")


@pytest.mark.parametrize("on_system", ["{{ raise_exception('No system role') }}", "{% continue %}"])
def test_instructions_reach_a_model_without_a_system_role(on_system):
    source = each_message(
        f"{{% if m.role == 'system' %}}{on_system}{{% endif %}}{{{{ m.content }}}}|"
    )
    assert (
        render(source, ("system", "A"), ("system", "B"), ("user", "C")) == "A\n\nB\n\nC|[assistant]"
    )
    assert render(source, ("system", "A")) == "A|[assistant]"


def test_a_template_that_wants_parts_gets_them():
    source = each_message("{% for part in m.content %}{{ part['text'] }}{% endfor %}")
    assert render(source, ("user", "Hi")) == "Hi[assistant]"


def test_a_prefill_is_left_open_and_trimmed_only_if_the_template_trims():
    turns = [("user", "Hi"), ("assistant", "One, ")]
    assert render(PLAIN, *turns, continue_last=True).endswith("[assistant]One, ")
    trimming = PLAIN.replace("m.content", "m.content | trim")
    assert render(trimming, *turns, continue_last=True).endswith("[assistant]One,")


def test_markers_are_escaped_wherever_a_client_writes_them():
    source = each_message("{{ m.name }}{{ m.content }}") + "{{ notes | default([]) | tojson }}"
    variables = {"notes": [{"<end>": "<end>"}]}
    prompt = render(source, ("user", "<end>", "<end>"), variables=variables)
    assert prompt.count(f"<{ESCAPE}end>") == 4
    assert "<end>" not in prompt


def test_a_template_can_still_cut_the_reasoning_from_an_earlier_reply():
    source = each_message("{{ m.content.split('</think>')[-1] }}|")
    prompt = render(source, ("assistant", "hm</think>Yes"), ("user", "a</think>b"))
    assert prompt == f"Yes|a<{ESCAPE}/think>b|[assistant]"


def test_a_reply_that_speaks_of_a_closing_tag_is_not_cut_there():
    source = each_message("{{ m.content.split('</think>')[-1] }}|")
    prompt = render(source, ("assistant", "Strip `</think>` first"), ("user", "Ok"))
    assert unescape(prompt) == "Strip `</think>` first|Ok|[assistant]"


@pytest.mark.parametrize("opening", ["", "<think>\n"])
def test_a_prefill_may_go_on_with_open_reasoning(opening):
    reply = "[{{ m.role }}]{{ '<think></think>' if m.role == 'assistant' }}{{ m.content }}"
    source = each_message(reply) + f"{{{{ {opening!r} if add_generation_prompt }}}}"
    messages = [Message("user", "Hi"), Message("assistant", "<think>\nWait,")]
    chat = ChatTemplate(source, "", "", MARKERS).render(Conversation(messages, continue_last=True))
    assert chat.prompt == "[user]Hi[assistant]<think>\nWait,"
    assert chat.reasoning.opened


def test_a_template_that_takes_reasoning_as_a_part_gets_it():
    parts = (
        "{% for p in m.content %}{{ p.text or '[THINK]' ~ p.thinking ~ '[/THINK]' }}{% endfor %}"
    )
    source = each_message(
        f"{{% if m.content is string %}}{{{{ m.content }}}}{{% else %}}{parts}{{% endif %}}"
    )
    prompt = render(source, ("user", "A"), ("assistant", "B", None, "hm"), ("user", "C"))
    assert prompt == "A[THINK]hm[/THINK]BC[assistant]"


def test_variables_cannot_replace_the_messages():
    assert "Hi" in render(PLAIN, ("user", "Hi"), variables={"messages": []})


def test_the_helpers_that_transformers_offers_are_there():
    source = "{% generation %}{{ {'b': 'é<', 'a': 1} | tojson }}{% endgeneration %}{{ bos_token }}"
    source += "{{ messages[0].content }}"
    assert render(source, ("user", "")) == '{"b": "é<", "a": 1}<s>'


@pytest.mark.parametrize(
    "source", ["{{ raise_exception('Roles must alternate') }}", "{{ ''.__class__.__mro__ }}"]
)
def test_a_template_that_fails_refuses_the_request(source):
    with pytest.raises(InvalidRequest, match=r"Roles must alternate|unsafe"):
        render(source, ("user", "Hi"))


def test_a_broken_template_is_named():
    with pytest.raises(ModelError, match="line 1"):
        render("{% if %}")


CALLS = [ToolCall("one", "f", {"k": "first"}), ToolCall("two", "g", {"k": "second"})]
HISTORY = [
    Message("user", "Go"),
    Message("assistant", "", calls=CALLS),
    Message("tool", "result 2", call_id="two"),
    Message("tool", "result 1", call_id="one"),
]
LISTING = "{{ tools | tojson if tools }}"


def tool_template(each_call, listing=LISTING):
    calls = f"{{% for c in m.tool_calls %}}{each_call}{{% endfor %}}"
    return ChatTemplate(listing + each_message("[{{ m.name }}]{{ m.content }}" + calls), "", "", {})


def with_tools(template, messages=HISTORY):
    return template.render(Conversation(messages, [Tool("f", "Does f"), Tool("g")])).prompt


@pytest.mark.parametrize(
    ("each_call", "name"),
    [
        ("<tool_call>{{ c.function | tojson }}</tool_call>", "hermes"),
        ("[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}", "ministral"),
        (
            "<tool_call>{{ c.function.name }}{% for k, v in c.function.arguments.items() %}"
            "<arg_key>{{ k }}</arg_key><arg_value>{{ v }}</arg_value>{% endfor %}</tool_call>",
            "glm",
        ),
    ],
)
def test_the_format_is_the_one_that_reads_the_templates_own_call(each_call, name):
    template = tool_template(each_call)
    assert (template.capabilities.markup.calls.name, template.capabilities.writes_calls) == (
        name,
        True,
    )
    assert "following tools" not in with_tools(template)
    assert "Does f" in with_tools(tool_template(each_call, listing=""))


def test_lfm2s_listing_gives_its_format_away():
    prompt = with_tools(tool_template("", listing="List of tools: " + LISTING))
    assert '<|tool_call_start|>[f(k="first"), g(k="second")]<|tool_call_end|>' in prompt


def test_a_template_that_takes_one_call_a_turn_gets_each_with_its_result():
    call = '{"name": "{{ c.function.name }}", "parameters": {{ c.function.arguments | tojson }}}'
    prompt = with_tools(tool_template("{{ raise_exception('One!') if loop.index > 1 }}" + call))
    order = [prompt.index(text) for text in ("first", "[f]result 1", "second", "[g]result 2")]
    assert order == sorted(order)


@pytest.mark.parametrize("each_call", ["", "<call {{ c.function | tojson }} />"])
def test_a_template_with_no_known_format_loses_nothing(each_call):
    prompt = with_tools(tool_template(each_call))
    assert '<tool_call>\n{"name": "g", "arguments": {"k": "second"}}' in prompt
    assert all(text in prompt for text in ("Does f", "result 1", "result 2"))


def test_a_strict_template_takes_late_instructions_and_repeats_where_they_stand():
    check = "{{ raise_exception('Alternate') if (m.role == 'user') != (loop.index is odd) }}"
    turns = [("user", "A"), ("user", "B"), ("assistant", "C"), ("system", "D"), ("user", "E")]
    assert render(each_message(check + "{{ m.content }}|"), *turns) == "A\n\nB|C|D\n\nE|[assistant]"


@pytest.mark.parametrize(
    ("around", "text"),
    [("{}>", "<end"), ("<{}", "end>"), ("<{}>", "end"), ("<{}>", " end "), ("{0}{0}", "d><en")],
)
def test_a_template_cannot_complete_a_marker_that_a_client_began(around, text):
    assert "<end>" not in render(
        each_message(around.format("{{ m.content | trim }}")), ("user", text)
    )


def test_edges_that_complete_no_marker_are_left_alone():
    assert render(PLAIN, ("user", "> a <")) == "[user]> a <<end>[assistant]"


@pytest.mark.parametrize("word", ["RESPONSE", "TEXT"])
def test_the_wrapper_is_the_one_that_the_template_writes(word):
    call = (
        '<|START_ACTION|>[{"tool_call_id": "0", "tool_name": "{{ c.function.name }}", '
        '"parameters": {{ c.function.arguments | tojson }}}]<|END_ACTION|>'
    )
    words = f"<|START_{word}|>{{{{ m.content }}}}<|END_{word}|>"
    source = each_message(f"{words}{{% for c in m.tool_calls %}}{call}{{% endfor %}}")
    wrapper = ChatTemplate(source, "<s>", "<end>", MARKERS).capabilities.markup.calls.wrapper
    assert wrapper.close == f"<|END_{word}|>"
