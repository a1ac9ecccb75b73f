from functools import cache

import numpy as np
import pytest

from corral.engine.transcribe.alignment import best_path, words_in


@pytest.mark.parametrize("seed", range(30))
def test_the_path_is_the_one_that_a_plain_search_finds(seed):
    random = np.random.default_rng(seed)
    gains = random.normal(size=random.integers(1, 9, 2))

    @cache
    def best_to(row, column):
        """The gain, and the column at which each row is entered."""
        ways = [] if row or column else [(0, (0,))]
        ways += [best_to(row, column - 1)] if column else []
        for above in {column, max(column - 1, 0)} if row else ():
            gain, entries = best_to(row - 1, above)
            ways.append((gain, (*entries, column)))
        gain, entries = max(ways)
        return gain + gains[row, column], entries

    assert tuple(best_path(gains)) == best_to(gains.shape[0] - 1, gains.shape[1] - 1)[1]


def test_words_are_split_at_spaces_and_end_before_their_marks():
    pieces = [b" It", b"'s", b" caf", b"\xc3", b"\xa9", b",", b" -", b" no", b"?"]
    assert words_in(pieces, "en") == [("It's", 0, 2), ("café", 2, 5), ("no", 7, 8)]


def test_a_script_without_spaces_is_split_between_characters():
    pieces = ["你好".encode(), "嗎".encode()[:2], "嗎".encode()[2:], "。".encode()]
    assert words_in(pieces, "zh") == [("你好", 0, 1), ("嗎", 1, 3)]


def test_an_empty_piece_is_part_of_no_word():
    assert words_in([b" a", b"", b" b"], "en") == [("a", 0, 1), ("b", 2, 3)]
    assert words_in([b"a", b"", b"b"], "ja") == [("a", 0, 1), ("b", 2, 3)]
