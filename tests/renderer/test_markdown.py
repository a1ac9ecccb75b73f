import json
import random

import pytest

from corral.errors import InvalidRequest
from corral.renderer.markdown import tree_json

LINK = "https://a.example/"
CASES = {
    "f(*args, **kwargs), 2 * 3, a_b_c": ["f(*args, **kwargs), 2 * 3, a_b_c"],
    "\\*stars\\* &amp; <b>\nnext": ["*stars* & <b>", "\n", "next"],
    "_a_ ~~b~~ ``c`d``": [["em", {}, "a"], " ", ["s", {}, "b"], " ", ["code", {}, "c`d"]],
    f"[a]({LINK}(b))": [["a", {"href": f"{LINK}(b)"}, "a"]],
    f"![a]({LINK})": [["a", {"href": LINK}, "a"]],
    "[a](javascript:b) ![c](data:image/png;d) [e](/f)": [
        "[a](javascript:b) ![c](data:image/png;d) [e](/f)"
    ],
}


def parse(text):
    return json.loads(tree_json(text))


def words(element):
    return element if isinstance(element, str) else "".join(map(words, element[2:]))


@pytest.mark.parametrize("text", CASES)
def test_what_models_write(text):
    assert parse(text)["blocks"] == [["p", {}, *CASES[text]]]


def test_a_table_keeps_its_alignment_and_a_list_its_start():
    table, listed = parse("|a|\n|-:|\n\n3. b")["blocks"]
    assert table == ["table", {}, ["thead", {}, ["tr", {}, ["th", {"className": "right"}, "a"]]]]
    assert listed == ["ol", {"start": 3}, ["li", {}, ["p", {}, "b"]]]


@pytest.mark.parametrize(
    "language", ["py", "console", "raw", "html", "diff", "c", "unheard-of", ""]
)
def test_highlighting_changes_no_character(language):
    for code in ("\n\n\tdef f(): # <b>é\n$ ls  \n- 1\n", "\ufeff'open", "", "/* a"):
        (block,) = parse(f"```{language} \n{code}\n```")["blocks"]
        assert (block[:2], words(block)) == (["pre", {"language": language}], code)


def test_settled_blocks_are_those_of_any_longer_text():
    marks = [
        "\n",
        "\n",
        "\n\n",
        "\r\n",
        "\r",
        " ",
        "    ",
        "- ",
        "1",
        ". ",
        "> ",
        "#",
        "*",
        "`",
        "|",
    ]
    marks += ["\n```\n", "\n|-|\n", "---", "=", "\t", "Z", "Z", "Z"]
    chance, settled = random.Random(0), 0
    for _ in range(400):
        text = "".join(chance.choices(marks, k=40))
        start = parse(text[: chance.randrange(len(text))])
        blocks, lines = start["settled"].values()
        rest = parse("".join(text.splitlines(keepends=True)[lines:]))
        assert start["blocks"][:blocks] + rest["blocks"] == parse(text)["blocks"], text
        settled += blocks
    assert settled > 400


@pytest.mark.parametrize("unit", ["> ", "- ", "> - "])
def test_deep_nesting_is_refused_and_never_drops_text(unit):
    for depth in range(14, 70):
        try:
            assert "".join(map(words, parse(unit * depth + "a\n\nb")["blocks"])) == "ab"
        except InvalidRequest:
            assert depth > 20
