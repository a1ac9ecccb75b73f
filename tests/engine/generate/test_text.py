from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from corral.engine.generate.text import TextStream

LETTERS = "ab éᚠ🧭"


def read_character_by_character(text, stop):
    for end in range(len(text) + 1):
        if words := [word for word in stop if text[:end].endswith(word)]:
            word = max(words, key=len)
            return text[: end - len(word)], word
    return text, None


@given(
    st.text(LETTERS, max_size=30),
    st.lists(st.text(LETTERS, min_size=1, max_size=4), max_size=3),
    st.lists(st.integers(0, 90)),
)
def test_the_text_does_not_depend_on_where_tokens_cut_it(text, stop, cuts):
    data, stream, sent = text.encode(), TextStream(stop), ""
    edges = [0, *sorted(cuts), None]
    for start, end in pairwise(edges):
        sent += stream.push(data[start:end])
        if stream.word:
            break
    assert (sent + stream.flush(), stream.word) == read_character_by_character(text, stop)


def test_only_what_may_begin_a_stop_string_is_held():
    stream = TextStream(["day, Wed"])
    assert [stream.push(piece) for piece in (b"Monday", b", T", b"ue")] == ["Mon", "day, T", "ue"]


def test_a_character_that_the_limit_cuts_is_left_out():
    stream = TextStream()
    assert stream.push("a🧭".encode()[:-1]) + stream.flush() == "a"
