"""The route that parses Markdown, and the page that shows a growing reply with it."""

import pytest
from playwright.sync_api import expect

from tests.api.console.acts import Played

ROUTE = "/console/markdown"
# It gives the length of each text that was sent, and the HTML before and after the reply's end.
STREAM = """async ([text, step]) => {
    const { Markdown } = await import("./console/chat/markdown.js");
    const markdown = new Markdown(), lengths = [], send = fetch;
    markdown.format = () => {};
    document.body.append(markdown.node);
    window.fetch = (path, options) => {
        if (path === "console/markdown") lengths.push(JSON.parse(options.body).text.length);
        return send(path, options);
    };
    for (let end = step; end < text.length + step; end += step) {
        markdown.show(text.slice(0, end), false);
        await markdown.parse();
    }
    const streamed = markdown.node.innerHTML;
    markdown.show(text, true);
    await markdown.parse();
    window.fetch = send;
    return [lengths, streamed, markdown.node.innerHTML];
}"""


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a" * (2**18 + 1), "262144"),
        ("> " * 100 + "a", "nested over 64 deep"),
        ("[a]: http://a.example/" + "b" * 50_000 + "\n\n" + "[a] " * 400, "16 MiB"),
    ],
    ids=["long", "deep", "expanding"],
)
def test_a_text_past_a_limit_is_refused(starters, text, words):
    assert words in starters.refusal(ROUTE, text=text)["message"]


def test_a_reply_looks_the_same_however_it_arrived(visit, starters):
    text = (
        "🐎 a\n#b\r\n\r\n1. c\n\n2. d\n\ne\n|f|\n|-|\n|g|\n\n```py\n1\n\n2\n```\n> h\ni\n\nj\n==\nk"
    )
    _, streamed, whole = visit(starters).evaluate(STREAM, [text, 1])
    assert (streamed, "<table>" in whole) == (whole, True)


@pytest.mark.parametrize(("start", "unit"), [("", "Some words.\n\n"), ("```\n", "some code\n\n")])
def test_the_work_for_a_long_reply_is_linear(visit, starters, start, unit):
    text = start + unit * 2500
    lengths, streamed, _ = visit(starters).evaluate(STREAM, [text, 500])
    assert streamed.count(unit.strip()) == 2500
    assert sum(lengths) < 20 * len(text)  # Sending it whole each time would be 27 times or more.


def test_text_that_cannot_be_formatted_is_shown_as_it_is_until_it_can_be(visit, starters):
    page, deep = visit(starters), "- " * 100 + "end"
    Played(page, "Go").end(deep)
    words = page.locator(".reply > .prose").last
    expect(words).to_have_text(deep)

    page.route(f"**{ROUTE}", lambda route: route.abort())
    played = Played(page, "Again").write(content="*Far* ")
    expect(words).to_have_text("*Far*")
    with page.expect_event("requestfailed"):
        played.end("away")
    expect(words).to_have_text("*Far* away")
    page.unroute(f"**{ROUTE}")
    page.get_by_role("link", name="Rerank").click()
    page.get_by_role("link", name="Chat", exact=True).click()
    expect(words.locator("em")).to_have_text("Far")
