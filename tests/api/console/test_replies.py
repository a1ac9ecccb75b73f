"""Reasoning, calls and Markdown from a scripted model, and the files that go with a message."""

import json

import pytest
from playwright.sync_api import expect

from tests.api.console.acts import Played, answered, button, contents, copied, say
from tests.chat import templates
from tests.scripted import serve_scripted
from tests.tiny_projectors import noise

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}}]
CALLS = "".join(
    f'<tool_call>\n{{"name": "weather", "arguments": {{"city": "{city}"}}}}\n</tool_call>'
    for city in ("<b>Oslo", "Bergen")
)
CODE = "def f(*args, **kwargs):\n    return 1"
WORDS = f"# One\n## Two\n\\*a\\* _b_ ~~c~~ ``d`e`` [f](http://a.example/(g))\n```py\n{CODE}\n```"
THOUGHTFUL = f"<think>\nI *know* it.\n</think>\n\n{WORDS}"
TEXT = "Zoë 🐎\n```\nline two\n"


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    model = {
        "template": templates.JSON_CALLS,
        "markers": ["<|im_start|>", "<|im_end|>"],
        "text_markers": ["<think>", "</think>", "<tool_call>", "</tool_call>"],
        "replies": [THOUGHTFUL, CALLS],
    }
    with serve_scripted(tmp_path_factory.mktemp("stage"), {"actor": model}) as stage:
        yield stage


@pytest.fixture
def page(visit, stage):
    page = visit(stage.server)
    expect(page.locator("#chat-model")).to_have_value("actor")
    page.get_by_label("Temperature").fill("0")
    return page


@pytest.mark.firefox
def test_reasoning_is_shown_apart_from_formatted_words_and_sent_back(page, stage):
    _, reply = say(page, stage.cue("actor", THOUGHTFUL))
    words = reply.locator("> .prose")
    # A reply that arrives all at once is shown with its reasoning folded.
    reply.locator(".thoughts").evaluate("thoughts => { thoughts.open = true }")
    expect(reply.locator(".thoughts em")).to_have_text("know")
    expect(words.locator(".keyword")).to_have_text(["def", "return"])
    expect(words.locator("p")).to_have_text("*a* b c d`e f")
    expect(words.locator("em, s, code")).to_have_text(["b", "c", "d`e"])
    expect(words.get_by_role("link")).to_have_attribute("href", "http://a.example/(g)")
    sizes = "all => all.map((each) => parseFloat(getComputedStyle(each).fontSize))"
    first, second, plain = words.locator("h1, h2, p").evaluate_all(sizes)
    assert first > second > plain
    assert copied(page, words, "Copy code") == CODE
    earlier = say(page, "Sure?")[0]["messages"][1]
    assert (earlier["content"], earlier["reasoning_content"].strip()) == (WORDS, "I *know* it.")


@pytest.mark.firefox
def test_the_user_gives_a_result_for_each_call_even_after_a_reload(page, stage):
    page.get_by_text("Tools", exact=True).click()
    page.get_by_label("Tools as JSON").fill(json.dumps(TOOLS[0]["function"]))
    page.get_by_label("Require a call").check()
    body, reply = say(page, stage.cue("actor", CALLS, tools=TOOLS))
    assert (body["tools"], body["tool_choice"]) == (TOOLS, "required")
    expect(reply.locator(".call pre")).to_contain_text(["<b>Oslo", "Bergen"])

    page.reload()
    page.get_by_label("Result of weather (1 of 2)").fill("Sleet")
    page.get_by_label("Result of weather (2 of 2)").fill("Rain")
    body, reply = answered(page, button(page, "Send results").click)
    _, called, *results = body["messages"]
    assert results == [
        {"role": "tool", "tool_call_id": call["id"], "content": content}
        for call, content in zip(called["tool_calls"], ["Sleet", "Rain"], strict=True)
    ]
    assert "tool_choice" not in body
    expect(reply.get_by_role("alert")).to_have_count(0)


def test_a_stopped_reply_keeps_its_whole_calls_and_asks_for_their_results(page):
    calls = [
        {"index": at, "id": f"c{at}", "type": "function", "function": function}
        for at, function in enumerate(
            [{"name": "whole", "arguments": "{}"}, {"name": "cut", "arguments": '{"a'}]
        )
    ]
    Played(page, "Go").write(tool_calls=calls)
    expect(page.locator(".call")).to_have_count(2)
    button(page, "Stop").click()
    expect(page.locator(".call.cut code")).to_have_text("cut")
    page.get_by_label("Result of whole").fill("Done")
    Played(page, act=button(page, "Send result").click).end()
    _, called, result = Played(page, "And?").end()["messages"][:3]
    assert ([call["id"] for call in called["tool_calls"]], result["content"]) == (["c0"], "Done")


def file(name, data, kind="application/octet-stream"):
    return {"name": name, "mimeType": kind, "buffer": data}


@pytest.mark.firefox
def test_a_text_file_reads_the_same_however_it_was_saved(page):
    windows = TEXT.replace("\n", "\r\n")
    saved = [TEXT.encode(), windows.encode("utf-8-sig"), TEXT.replace("\n", "\r").encode()]
    saved += [
        f"{mark}{windows}".encode(f"utf-16-{end}")
        for mark in ("\ufeff", "")
        for end in ("le", "be")
    ]
    page.locator("#files").set_input_files([file("a.txt", data) for data in saved])
    (content,) = contents(Played(page, "Compare").end())
    assert content == f"a.txt\n````\n{TEXT}````\n\n" * len(saved) + "Compare"
    expect(page.locator(".said summary")).to_have_count(len(saved))


def test_a_file_that_cannot_be_attached_is_named_and_a_dropped_one_is_taken(page):
    refused = {
        "a.pdf is a PDF": file("a.pdf", b"%PDF-1.7\n"),
        "a.bin is not text": file("a.bin", noise(0)),
        "a.csv is not in UTF-8": file("a.csv", "Zoë".encode("cp1252")),
        "a.txt is not text": file("a.txt", TEXT.encode("utf-32")),
        "a.md is empty": file("a.md", b"\xef\xbb\xbf\r\n"),
    }
    page.locator("#files").set_input_files([*refused.values(), file("good.md", b"Good")])
    for words in refused:
        expect(page.locator("#notice")).to_contain_text(words)
    page.locator("#scroller").evaluate(
        """(node, picture) => {
            const dataTransfer = new DataTransfer();
            dataTransfer.items.add(new File([new Uint8Array(picture)], "b", { type: "image/png" }));
            dataTransfer.items.add(new File([new Uint8Array(2 ** 23 + 1)], "b.log"));
            node.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
        }""",
        list(noise(0)),
    )
    expect(page.locator("#notice")).to_contain_text("b.log is over the 8 MiB")
    expect(page.locator("#attachments li")).to_have_count(2)
    expect(page.locator("#attachments img")).to_have_js_property("naturalWidth", 64)
