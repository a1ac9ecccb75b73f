import random

import pytest

SHOW = """async (texts) => {
    const { Markdown } = await import("./console/chat/markdown.js");
    const markdown = new Markdown();
    for (const text of texts) markdown.show(text);
    return markdown.node.innerHTML;
}"""
LINK = 'href="https://a.example/" title="https://a.example/" target="_blank" rel="noreferrer"'
CASES = {
    "one\ntwo\n\nthree": "<p>one\ntwo</p><p>three</p>",
    "## A *b*\n**c `d`** **e**": "<h3>A <em>b</em></h3>"
    "<p><strong>c <code>d</code></strong> <strong>e</strong></p>",
    "2 * 3 * 4, a*b*c, snake_case_name": "<p>2 * 3 * 4, a*b*c, snake_case_name</p>",
    "```py\n# **a**\n\n<b>\n```\nafter": "<pre># **a**\n\n&lt;b&gt;</pre><p>after</p>",
    "````\n```\nstill open": "<pre>```\nstill open</pre>",
    "3. a\n   - b\n\n4. c\nend": '<ol start="3"><li><p>a</p><ul><li><p>b</p></li></ul></li>'
    "<li><p>c</p></li></ol><p>end</p>",
    "- a\n  ```\n  b\n  ```": "<ul><li><p>a</p><pre>b</pre></li></ul>",
    "> a\n> b\n---": "<blockquote><p>a\nb</p></blockquote><hr>",
    "| a | b |\n|--|:-:|\n| 1 \\| 2 | 3 |": "<table><tr><th>a</th><th>b</th></tr>"
    "<tr><td>1 | 2</td><td>3</td></tr></table>",
    "![a](https://a.example/)": f"<p>!<a {LINK}>a</a></p>",
    "[a](javascript:b) [c](data:d)": "<p>[a](javascript:b) [c](data:d)</p>",
}


@pytest.fixture
def show(visit, starters):
    """The HTML that is left after each of the texts has been shown in turn."""
    page = visit(starters)
    return lambda *texts: page.evaluate(SHOW, list(texts))


def test_what_models_write(show):
    assert {text: show(text) for text in CASES} == CASES


def test_any_text_keeps_its_words_and_looks_the_same_however_it_arrived(show):
    marks = ["\n", "\n", "\n\n", "\r\n", " ", "   ", "- ", "1. ", "> ", "# ", "*", "**", "`", "|"]
    marks += ["\n```\n", "\n|-|\n", "---", "[", "](", "\t", "Z", "Z", "Z"]
    chance = random.Random(0)
    for _ in range(150):
        text = "".join(chance.choices(marks, k=40))
        whole = show(text)
        assert whole == show(*(text[:end] for end in range(len(text) + 1))), text
        assert whole.count("Z") == text.count("Z"), text


def test_a_model_that_repeats_itself_does_not_break_the_page(show):
    for unit in ("> ", "- ", "**a ", "[", "`` ", "| \n", " ", "a|\n|-"):
        assert "end" in show(unit * 20_000 + "\n\nend"), unit
