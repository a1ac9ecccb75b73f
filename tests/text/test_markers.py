from hypothesis import given
from hypothesis import strategies as st

from corral.text.markers import ESCAPE, Markers, unescape


@given(st.sets(st.text("<|>a", min_size=2, max_size=4)), st.text(f"<|>a\n{ESCAPE}"))
def test_escaped_text_holds_no_marker_and_comes_back_whole(words, text):
    markers = Markers(words)
    escaped = markers.escape(text)
    assert markers.split(escaped) == [escaped]
    assert unescape(escaped) == text


def test_the_longest_marker_wins():
    assert Markers(["<a>", "<a>>", "[b]"]).split("x<a>>[b]") == ["x", "<a>>", "", "[b]", ""]
