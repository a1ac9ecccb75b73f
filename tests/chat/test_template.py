import pytest

from corral.chat.conversation import Conversation, Message
from corral.chat.template import ChatTemplate
from corral.errors import InvalidRequest, ModelError
from corral.markers import ESCAPE
from corral.protocol import Marker

MARKERS = {"<end>": Marker(0, control=True), "</think>": Marker(1, control=False)}
OPENING = "{% if add_generation_prompt %}[assistant]{% endif %}"


def each_message(body):
    return f"{{% for m in messages %}}{body}{{% endfor %}}{OPENING}"


PLAIN = each_message("[{{ m.role }}]{{ m.content }}<end>")


def render(source, *turns, **options):
    template = ChatTemplate(source, "<s>", "<end>", MARKERS)
    return template.turn(Conversation([Message(*turn) for turn in turns], **options)).prompt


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


def test_variables_cannot_replace_the_messages():
    assert "Hi" in render(PLAIN, ("user", "Hi"), variables={"messages": []})


def test_the_helpers_that_transformers_offers_are_there():
    source = "{% generation %}{{ {'b': 'é<', 'a': 1} | tojson }}{% endgeneration %}{{ bos_token }}"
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
