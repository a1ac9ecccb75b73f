"""When each word is spoken, from where the decoder looked in the sound as it wrote the word."""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from corral.backends.llama.batch import Floats

_SMOOTHING = 7
"""The width of the median filter, in positions."""
_WITHOUT_SPACES = {"zh", "yue", "ja", "th", "lo", "my", "km", "bo"}
_PUNCTUATION = ' \n.,;:!?"()[]-…“”„«»¿¡。、\uff0c\uff01\uff1f'


def token_starts(scores: Floats) -> list[int]:
    """The position at which each token begins, given the scores by head, token and position."""
    shares = np.exp(scores - scores.max(axis=2, keepdims=True))
    shares /= shares.sum(axis=2, keepdims=True)
    shares = (shares - shares.mean(axis=1, keepdims=True)) / (shares.std(axis=1)[:, None] + 1e-9)
    padded = np.pad(shares, [(0, 0), (0, 0), (_SMOOTHING // 2,) * 2], "edge")
    smooth = (np.median(sliding_window_view(head, _SMOOTHING, axis=1), axis=2) for head in padded)
    return best_path(sum(smooth, np.zeros(scores.shape[1:], np.float32)))


def best_path(gains: Floats) -> list[int]:
    """Dynamic time warping: the column at which the path with the most gain enters each row.

    The path leads from the first cell to the last, by steps to the right, down, or both.
    """
    columns, sums = np.arange(gains.shape[1]), gains.cumsum(axis=1, dtype=float)
    totals, entries = sums[0], []
    for row, row_sums in zip(gains[1:], sums[1:], strict=True):
        from_left = np.r_[-np.inf, totals[:-1]]
        # A path that enters at a column gains this, plus the row's sum up to where it leaves.
        entering = np.maximum(totals, from_left) - (row_sums - row)
        best = np.maximum.accumulate(entering)
        entry = np.maximum.accumulate(np.where(entering == best, columns, 0))
        entries.append((entry, from_left > totals))
        totals = best + row_sums
    column, starts = int(columns[-1]), []
    for entry, is_diagonal in reversed(entries):
        starts.append(start := int(entry[column]))
        column = start - int(is_diagonal[start])
    return [0, *reversed(starts)]


def words_in(pieces: Sequence[bytes], language: str) -> list[tuple[str, int, int]]:
    """Each word without its punctuation, with its first piece and the one after its last."""

    def begins_word(piece: bytes) -> bool:
        continues_character = b"\x80" <= piece < b"\xc0"  # One of Whisper's pieces is empty.
        return not continues_character if language in _WITHOUT_SPACES else piece[:1].isspace()

    starts = [at for at, piece in enumerate(pieces) if not at or begins_word(piece)]
    words = []
    for start, stop in zip(starts, [*starts[1:], len(pieces)], strict=True):
        if word := _bare(b"".join(pieces[start:stop])):
            # A final mark takes up the pause after its word.
            last = max(at for at in range(start, stop) if _bare(pieces[at]))
            words.append((word, start, last + 1))
    return words


def _bare(piece: bytes) -> str:
    return piece.decode(errors="replace").strip(_PUNCTUATION)
