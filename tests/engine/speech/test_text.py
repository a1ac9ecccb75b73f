import pytest
from hypothesis import given
from hypothesis import strategies as st

from corral.backends.piper.espeak import phonemes
from corral.engine.speech.sentences import LONGEST, LONGEST_FIRST, pieces
from tests.programs import needs


@pytest.mark.parametrize(
    "expected",
    [
        ["Dr. J. Smith paid 3.50 for it.", "Why?", '"No!" he said.'],
        ["Bring fruit, e.g. apples.", 'She said "Go."', "So did I.", "We went."],
        [
            "Although the rain had stopped,",
            "the old streets were still far too wet for a walk.",
        ],
        ["你好。", "再见！"],
    ],
)
def test_pieces_end_where_a_speaker_would_pause(expected):
    assert pieces(" ".join(expected)) == expected


def test_paragraphs_and_list_items_are_pieces_and_wrapped_lines_are_not():
    text = "Title\n\nA wrapped\nline:\n1. First\n- second\n\n***"
    assert pieces(text) == ["Title", "A wrapped line:", "1. First", "- second"]


@given(st.lists(st.text() | st.sampled_from([". ", ", ", " and ", "\n\n", "x" * 150])).map("".join))
def test_pieces_are_bounded_and_keep_every_letter(text):
    found = pieces(text)
    assert [c for c in "".join(found) if c.isalnum()] == [c for c in text if c.isalnum()]
    assert all(len(piece) <= LONGEST for piece in found)
    assert all(len(piece) <= LONGEST_FIRST for piece in found[:1])


@needs("espeak-ng")
def test_phonemes_keep_the_punctuation_and_the_last_letter():
    assert phonemes("Yes, Dr. Bell? Cats", "en-us") == "jˈɛs, dˈɑːktɚ bˈɛl? kˈæts"


@needs("espeak-ng")
@pytest.mark.parametrize("text", ["--help", "[[help]]", "[[[help]]", "<help>"])
def test_text_is_never_an_option_or_markup(text):
    assert "hˈɛlp" in phonemes(text, "en-us")
    assert len(phonemes(text, "en-us")) < 40
