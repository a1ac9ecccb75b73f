"""Any order of roles renders, and nothing that the client sent is missing from the prompt."""

import re
from random import Random

import pytest

from corral.chat.conversation import Conversation, Message, ReasoningRequest, ToolCall
from corral.chat.memo import Memo
from corral.chat.template.chat_template import ChatTemplate
from corral.protocol import Media
from corral.text.markers import media_place
from tests.chat import templates
from tests.chat.histories import STEPS, TOOL_TEXTS, TOOLS, every_order, faults, history

RANDOM = Random(0)
ORDERS = [*every_order(3), *(RANDOM.choices(STEPS, k=RANDOM.randint(4, 12)) for _ in range(100))]


def load(source):
    return ChatTemplate(source, "<s>", "</s>", {})


def prompt_of(source, *steps):
    return load(source).render(history(steps)[0]).prompt


@pytest.mark.parametrize("name", templates.TEMPLATES)
@pytest.mark.thorough
def test_every_order_of_roles_is_shown_whole(name):
    template, memo = load(templates.TEMPLATES[name]), Memo()
    for steps in ORDERS:
        conversation, texts = history(steps)
        prompt = template.render(conversation, memo=memo).prompt
        assert not faults(prompt, texts), (steps, prompt)
        assert [text for text in TOOL_TEXTS.split() if text not in prompt] == [], steps


def test_a_strict_template_keeps_its_own_format_for_a_user_who_follows_a_result():
    prompt = prompt_of(templates.STRICT_TURNS, "user", "call", "result", "user")
    assert prompt.endswith(
        '[assistant][TOOL_CALLS]tides[ARGS]{"port": "call02text"}</s>[tool]result03text</s>'
        "[assistant]...</s>[user]user04text</s>"
    )


def test_an_ordinary_history_gets_nothing_added():
    for source in templates.TEMPLATES.values():
        prompt = prompt_of(source, "system", "user", "call", "result", "reply", "user")
        assert not any(filler in prompt for filler in ("Go on.", "...", "No result yet."))


def test_results_that_a_template_shows_as_a_users_words_come_together_in_their_tags():
    prompt = prompt_of(templates.BARE_RESULTS, "user", "calls with words", "result", "result")
    assert prompt.endswith(
        "<|im_start|>user\n<tool_response>\nresult06text\n</tool_response>\n"
        "<tool_response>\nresult07text\n</tool_response><|im_end|>\n<|im_start|>assistant\n"
    )


def test_results_come_in_the_order_of_their_calls():
    conversation, _ = history(["user", "calls with words", "result", "result"])
    *start, first, second = conversation.messages
    template = load(templates.JSON_CALLS)
    swapped = template.render(Conversation([*start, second, first], TOOLS))
    assert swapped.prompt == template.render(conversation).prompt


def calling(*ids):
    return Message("assistant", "", calls=[ToolCall(each, "tides", {"id": each}) for each in ids])


def results(*ids):
    return [Message("tool", f"for {each}", call_id=each) for each in ids]


@pytest.mark.parametrize(
    ("messages", "shown"),
    [
        ([calling("a"), calling("b"), *results("a", "b")], ["for a", "for b"]),
        ([calling("a", "b"), *results("trimmed", "a", "b")], ["for a", "for b"]),
        ([calling("a", "b"), *results("a", "a", "b")], ["for a", "for b"]),
        ([calling("a", "b"), *results("b")], ["No result yet.", "for b"]),
        ([calling("a", "b"), *results("x", "y")], ["for x", "for y"]),
    ],
)
def test_no_result_takes_the_place_of_another_calls(messages, shown):
    prompt = (
        load(templates.JSON_CALLS).render(Conversation([Message("user", "Hi"), *messages])).prompt
    )
    assert re.findall(r"<\|im_start\|>tool\n(.*?)<", prompt) == shown


@pytest.mark.parametrize(
    ("result", "media", "times"),
    [("42", [], 1), ("Again", [], 2), ("", [(0, Media("image", b"", "messages"))], 1)],
)
def test_a_result_is_shown_however_short_or_ordinary_it_is(result, media, times):
    late = Message("tool", result, call_id="a", media=media)
    messages = [Message("user", "Hi"), calling("a"), Message("user", "Again"), late]
    prompt = load(templates.RESULTS_AFTER_CALLS).render(Conversation(messages)).prompt
    assert prompt.count(result or media_place(0)) == times


def test_a_turn_that_a_template_ends_after_a_result_is_begun_again():
    prompt = prompt_of(
        templates.RESULTS_AFTER_CALLS, "user", "calls with words", "result", "result"
    )
    assert prompt.endswith("<turn|>\n<|turn>assistant\n")


def test_tools_that_a_template_fails_on_are_written_as_text_with_a_line_in_the_log(caplog):
    fussy = "{{ raise_exception('One tool') if tools and tools | length > 1 }}"
    assert "following tools" in prompt_of(fussy + templates.JSON_CALLS, "user")
    assert "written as text" in caplog.text


REFUSING = "{{ raise_exception('No') if reasoning_effort | default('low') not in KNOWN }}"
IGNORING = "{% set reasoning_effort = reasoning_effort if reasoning_effort in KNOWN else '?' %}"


@pytest.mark.parametrize(
    ("check", "known", "nearest"),
    [
        (REFUSING, "low medium xhigh", "low low low medium xhigh xhigh xhigh"),
        (IGNORING, "low medium xhigh", "low low low medium xhigh xhigh xhigh"),
        (REFUSING, "low high max", "low low low high high max max"),
        (IGNORING, "none minimal low high", "none minimal low high high high high"),
        ("", "", "low low low medium high high high"),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_template_knows(check, known, nearest):
    source = (
        check.replace("KNOWN", repr(known.split())) + "{{ reasoning_effort }} " + templates.PLAIN
    )
    template, efforts = load(source), ["none", "minimal", "low", "medium", "high", "xhigh", "max"]
    asked = (
        Conversation([Message("user", "Hi")], reasoning=ReasoningRequest(effort=e)) for e in efforts
    )
    assert [template.render(each).prompt.split()[0] for each in asked] == nearest.split()


def test_the_tag_that_a_prompt_opens_is_the_one_that_ends_the_reasoning():
    chat = load(templates.PLAIN + "<a|think_fast>\n").render(Conversation([Message("user", "Hi")]))
    parts = chat.parser().feed("Hm</a|think_fast>Yes", last=True)
    assert [part.text for part in parts] == ["Hm", "Yes"]
