import json
import os
import subprocess

import pytest
from playwright.sync_api import expect

from tests.api.console.acts import (
    CHAT,
    Played,
    answered,
    button,
    contents,
    copied,
    overflows,
    say,
    sent,
    serve_sources,
    steer,
)
from tests.support import wait_for
from tests.tiny_models import write_model
from tests.tiny_projectors import noise, write_pair

MARKUP = "<img src=x onerror=alert(1)><script>alert(2)</script> [a](javascript:alert(3))"
SHELL = "it's \"$HOME\" `id` $(id) !! \\n \\\nJSON\n'JSON' @- %s \t\x1b[2J\x7f\x9b\u202e 日本語 🐎"
PICTURE = {"name": "noise.png", "mimeType": "image/png", "buffer": noise(0)}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    sources = {
        "seer": write_pair(folder, "gemma3"),
        "blind": write_model(folder, "llama"),
    }
    with serve_sources(folder, sources) as server:
        yield server


@pytest.fixture
def page(visit, server):
    page = visit(server)
    expect(page.locator("#chat-model")).to_have_value("seer")
    return page


def test_a_conversation_is_sent_whole_with_only_the_settings_that_were_given(page):
    added = steer(page, choices=["Neigh."])
    page.get_by_label("System prompt").fill("Be a horse.")
    page.get_by_label("Temperature").fill("0")
    _, reply = say(page, "Hello")
    expect(reply.locator(".prose").last).to_have_text("Neigh.")
    body, reply = say(page, "Again")
    roles, texts = "system user assistant user", ["Be a horse.", "Hello", "Neigh.", "Again"]
    messages = [{"role": r, "content": t} for r, t in zip(roles.split(), texts, strict=True)]
    assert body == {"model": "seer", "messages": messages, "stream": True, "temperature": 0} | added
    units = ["tokens/s", "to first token", "tokens", "prompt tokens cached"]
    expect(reply.locator(".figure")).to_contain_text(units)
    assert answered(page, button(page, "Retry").last.click)[0] == body

    button(page, "New chat").click()
    assert len(say(page, "Afresh")[0]["messages"]) == 2
    expect(page.locator(".reply")).to_have_count(1)


def test_a_schema_holds_the_reply_and_one_that_is_not_json_holds_the_message_back(page):
    page.get_by_text("Schema", exact=True).click()
    field = page.get_by_label("JSON Schema")
    field.fill("{oops")
    page.get_by_label("Message").fill("Go")
    button(page, "Send").click()
    expect(field).to_be_focused()
    expect(page.get_by_label("Message")).to_have_value("Go")

    steer(page)
    field.fill('{"const": {"stars": "**2**"}}')
    _, reply = say(page, "Go")
    assert json.loads(reply.locator("> pre").inner_text()) == {"stars": "**2**"}


def test_a_schema_is_taken_out_of_its_wrapper_and_a_mistake_is_named(page):
    page.get_by_text("Schema", exact=True).click()
    field, schema = page.get_by_label("JSON Schema"), {"const": 7}
    for text, words in {
        '{"properties": {"a": "string"}}': "schema.properties.a must be a schema",
        '{"type": "array", "items": {"type": "text"}}': 'schema.items.type is "text"',
        '{"name": "string"}': "constrains nothing",
        "null": "constrains nothing",
    }.items():
        field.fill(text)
        expect(page.locator("#schema-problem")).to_contain_text(words)
    named = {"name": "seven", "schema": schema}
    for given in named, {"type": "json_schema", "json_schema": named}:
        field.fill(json.dumps(given))
        assert Played(page, "Go").end()["response_format"]["json_schema"]["schema"] == schema


def test_the_chosen_model_outlasts_a_reload_and_a_conversation_brings_its_own(page):
    Played(page, "Hello").end("Neigh.")
    button(page, "New chat").click()
    expect(page.locator(".reply")).to_have_count(0)
    page.locator("#chat-model").select_option("blind")
    page.reload()
    expect(page.locator("#chat-model")).to_have_value("blind")
    page.get_by_role("link", name="Hello").click()
    expect(page.locator("#chat-model")).to_have_value("seer")


def test_a_message_that_got_no_reply_is_still_sent(page):
    Played(page, "The secret word is pelican.")
    button(page, "Stop").click()
    expect(page.locator(".reply .note")).to_have_text("Stopped")
    Played(page, "Are you there?").end()
    expect(page.locator(".reply .note").last).to_have_text("The reply is empty")
    steer(page, choices=["Pelican"])
    body, reply = say(page, "The word?")
    assert contents(body) == ["The secret word is pelican.", "Are you there?", "The word?"]
    expect(reply.locator("> .prose")).to_have_text("Pelican")


def test_a_double_click_sends_or_stops_but_not_both(page):
    page.get_by_label("Message").fill("Go")
    Played(page, act=lambda: page.locator("#send").dblclick(delay=40)).write(content="On")
    expect(page.locator(".reply[aria-busy=true] > .prose")).to_have_text("On")
    page.get_by_label("Message").press_sequentially("A draft", delay=60)
    page.locator("#send").dblclick(delay=40)
    expect(page.locator(".reply .note")).to_have_text("Stopped")
    expect(page.get_by_label("Message")).to_have_value("A draft")
    assert len(sent(page)) == 1


def test_a_picture_is_sent_and_a_refused_one_does_not_spoil_the_chat(page):
    def show():
        page.locator("#files").set_input_files([PICTURE, PICTURE])
        expect(button(page, "Remove noise.png")).to_have_count(2)
        button(page, "Remove noise.png").first.click()
        return say(page, "What is it?")

    steer(page, choices=["Noise."])
    body, reply = show()
    assert [part["type"] for part in body["messages"][0]["content"]] == ["image_url", "text"]
    expect(page.get_by_alt_text("noise.png")).to_have_js_property("naturalWidth", 64)
    expect(reply).to_contain_text("to first token")

    page.locator("#chat-model").select_option("blind")
    expect(say(page, "And now?")[1].locator(".warning")).to_have_text(
        ["blind cannot see, so the earlier pictures were left out."]
    )

    button(page, "New chat").click()
    expect(page.locator(".reply")).to_have_count(0)
    expect(show()[1].get_by_role("alert")).to_contain_text("blind")
    assert say(page, "Never mind")[0]["messages"] == [{"role": "user", "content": "Never mind"}]
    expect(page.locator(".turn .note")).to_have_text(["Refused, so left out of later requests", ""])


def test_escape_stops_the_reply_and_the_servers_work(page, server):
    steer(page, ignore_eos=True, ctx_shift=True, max_tokens=10**9, regex="(ab )+")
    page.get_by_label("Message").fill("Go on")
    page.keyboard.press("Enter")
    expect(page.locator(".reply")).to_contain_text("ab ab")
    expect(button(page, "Stop")).to_be_visible()
    page.locator("h1").click()
    page.keyboard.press("Escape")
    expect(page.locator(".reply .note")).to_have_text("Stopped")
    wait_for(lambda: not server.slots("seer")["requests"])


def test_the_end_stays_in_view_until_the_reader_scrolls_up(page):
    steer(page, ctx_shift=True, regex="(ab\n)+", ignore_eos=True, max_tokens=10**9)
    page.get_by_label("Message").fill("Go on")
    page.keyboard.press("Enter")
    expect(page.locator(".said")).not_to_be_in_viewport()
    page.get_by_role("region", name="Conversation").press("Home")
    expect(page.locator(".said")).to_be_in_viewport()
    button(page, "Stop").click()
    expect(page.locator(".reply .note")).to_have_text("Stopped")
    expect(page.locator(".said")).to_be_in_viewport()


def test_a_stream_that_breaks_off_keeps_its_text_and_says_so(page):
    chunk = {"choices": [{"delta": {"content": "Half"}}]}
    page.route(CHAT, lambda route: route.fulfill(body=f"data: {json.dumps(chunk)}\n\n"))
    _, reply = say(page, "Go")
    expect(reply.locator("> .prose")).to_have_text("Half")
    expect(reply.get_by_role("alert")).to_contain_text("closed before the reply ended")


def test_markup_from_the_user_and_the_model_stays_text(page):
    steer(page, choices=[MARKUP])
    _, reply = say(page, MARKUP)
    assert page.locator(".said").inner_text() == reply.locator("> .prose").inner_text() == MARKUP
    expect(page.locator("#transcript :is(img, script, a)")).to_have_count(0)
    parse = "() => { try { document.body.innerHTML = '<b>' } catch (error) { return error.name } }"
    with page.context.new_page() as other:
        other.goto(page.url)
        assert other.evaluate(parse) == "TypeError"


def test_copy_as_curl_sends_the_same_request_whatever_its_text(page, tmp_path):
    page.get_by_label("Max tokens").fill("2")
    body, reply = say(page, SHELL)
    command = copied(page, reply, "Copy as curl")
    assert body["messages"][0]["content"] == SHELL
    assert command.replace("\n", "").isprintable()

    def run(script):
        direct = os.environ | {"no_proxy": "*"}
        return subprocess.run(["sh"], input=script.encode(), capture_output=True, env=direct).stdout

    assert json.loads(run(f"curl() {{ cat; }}\n{command}")) == body
    assert run(command).endswith(b"data: [DONE]\n\n")


def test_without_a_clipboard_the_text_is_offered_selected(page):
    steer(page, choices=["Neigh."])
    page.evaluate("delete Navigator.prototype.clipboard")  # As on plain HTTP from another machine.
    button(say(page, "Hello")[1], "Copy").click()
    assert page.evaluate("getSelection().toString()") == "Neigh."


def test_the_keyboard_alone_will_do(page):
    def tab_to(target, key="Tab"):
        for _ in range(60):
            page.keyboard.press(key)
            if target.evaluate("node => node === document.activeElement"):
                return
        pytest.fail(f"Tab never reaches {target}")

    steer(page, max_tokens=2)
    expect(page.get_by_label("Message")).to_be_focused()
    for key in ("a", "Shift+Enter", "b"):
        page.keyboard.press(key)
    body, _ = answered(page, lambda: page.keyboard.press("Enter"))
    assert body["messages"][0]["content"] == "a\nb"
    tab_to(page.get_by_text("Schema", exact=True))
    page.keyboard.press("Enter")
    tab_to(page.get_by_label("JSON Schema"))
    tab_to(page.get_by_role("link", name="Live"), "Shift+Tab")
    page.keyboard.press("Enter")
    tab_to(button(page, "Unload blind"))
    expect(page.locator(".plot rect").nth(1)).to_be_attached()  # It has been drawn again.
    expect(button(page, "Unload blind")).to_be_focused()


def test_it_fits_a_phone(page):
    page.set_viewport_size({"width": 320, "height": 600})
    long = "x" * 100
    steer(page, choices=[f"{long}\n```\n{long}\n```\n|{long}|\n|-|"])
    say(page, long)
    expect(page.get_by_label("Seed")).to_be_hidden()
    button(page, "Settings").click()
    expect(page.get_by_label("Seed")).to_be_visible()
    expect(button(page, "Retry")).to_be_in_viewport()
    expect(button(page, "Send")).to_be_in_viewport(ratio=1)
    assert not overflows(page)
    button(page, "Conversations").click()
    page.locator("#conversation-list a").click()
    expect(page.get_by_label("Search conversations")).to_be_hidden()
    page.get_by_role("link", name="Live").click()
    expect(page.get_by_text("KV memory").first).to_be_visible()
    assert not overflows(page)


@pytest.mark.parametrize("scheme", ["light", "dark"])
@pytest.mark.chromium_only("Playwright cannot set Firefox's colour scheme")
def test_the_colours_follow_the_system_and_can_be_read(page, scheme):
    def luminance(name):
        probe = (
            "(node, name) => (node.style.color = `var(--${name})`, getComputedStyle(node).color)"
        )
        levels = [
            int(each) / 255 for each in page.locator("h1").evaluate(probe, name)[4:-1].split(",")
        ]
        linear = [v / 12.92 if v <= 0.04045 else ((v + 0.055) / 1.055) ** 2.4 for v in levels]
        return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]

    page.emulate_media(color_scheme=scheme)
    assert (luminance("page") > 0.5) == (scheme == "light")
    inks, papers = ("text", "muted", "accent", "violet", "danger"), ("page", "surface", "sunken")
    for pair in [("on-accent", "accent"), *((ink, paper) for ink in inks for paper in papers)]:
        darker, lighter = sorted(map(luminance, pair))
        assert (lighter + 0.05) / (darker + 0.05) >= 4.5, pair  # WCAG's level AA
