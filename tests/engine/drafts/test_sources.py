"""The sources of guesses that need no second model."""

import numpy as np
import pytest

from corral.engine.drafts import recycling
from corral.engine.drafts.chances import contenders, guesses_of
from corral.engine.drafts.lookup import EarlierReplies, Lookup
from corral.engine.drafts.punctuation import AFTER_FORCED, Punctuation
from corral.engine.drafts.recycling import Predictions, favoured
from corral.engine.drafts.tree import likeliest


def line_of(lookup):
    lookup.search()
    path = ()
    while guess := lookup.guess(path):
        path += (guess[0],)
    return list(path)


def test_the_longest_match_is_followed_and_only_along_its_own_path():
    lookup = Lookup([1, 2, 3, 4, 5, 9, 2, 3, 7, 1], (), EarlierReplies())
    for token in (2, 3):
        lookup.see(token)
    assert line_of(lookup)[:3] == [4, 5, 9]
    assert lookup.guess((7,)) is None


def test_a_prediction_comes_before_earlier_replies_and_those_do_not_run_together():
    earlier = EarlierReplies()
    earlier.add([20, 21, 22])
    earlier.add([30, 31])
    assert line_of(Lookup([-5, 1], [7, 8, 9], earlier)) == [7, 8, 9]
    assert line_of(Lookup([1, 20], (), earlier)) == [21, 22]


def test_a_kind_of_match_that_is_often_wrong_loses_trust():
    fickle, chances = Lookup([1, 2, 3], (), EarlierReplies()), []
    for fresh in range(10, 30):
        for token in (1, 2):
            fickle.see(token)
        fickle.search()
        chances.append(fickle.guess(())[1])
        fickle.see(fresh)
    assert chances[-1] < chances[0] / 3


def test_a_longer_context_outweighs_a_shorter_and_a_later_prediction_an_earlier():
    predictions = Predictions()
    predictions.learn((1, 2, 3), {10: 0.9, 11: 0.1})
    predictions.learn((8, 9, 3), {12: 1.0})
    assert likeliest(predictions.guess((1, 2, 3))) == 10
    assert likeliest(predictions.guess((7, 7, 3))) == 12
    for _ in range(5000):
        predictions.learn((1, 2, 3), {11: 1.0})
    guesses = predictions.guess((1, 2, 3))
    assert guesses[11] == pytest.approx(sum(guesses.values()))
    assert 0.8 < guesses[11] <= 1


def test_the_table_is_bounded_and_keeps_what_is_in_use(monkeypatch):
    monkeypatch.setattr(recycling, "MOST_CONTEXTS", 40)
    predictions = Predictions()
    for token in range(100, 400):
        predictions.learn((token,) * 3, {token: 1.0})
        predictions.learn((1, 2, 3), {7: 1.0})
    assert len(predictions._after) == 40
    assert 100 not in predictions.guess((100,) * 3)
    assert len(predictions.guess((1, 2, 3))) < 40


def test_a_token_that_was_nearly_chosen_is_favoured():
    logits = np.array([0, -5, -20, -np.inf], np.float32)
    guesses = favoured(dict.fromkeys(range(4), 0.2), logits, chosen=0)
    assert likeliest(guesses) == 1
    assert sum(guesses.values()) == pytest.approx(0.8)


@pytest.mark.parametrize(
    ("logits", "expected"),
    [([0, -np.inf, 0, -9], {0: 0.5, 2: 0.5}), ([np.nan, 1], {}), ([-np.inf] * 2, {})],
)
def test_any_logits_give_guesses(logits, expected):
    logits = np.array(logits, np.float32)
    tokens = contenders(logits)
    assert guesses_of(tokens, logits[tokens]) == expected


def test_punctuation_is_learnt_and_words_are_not():
    pieces = [b'",', b"\n ", b" ", b"secret"]
    punctuation = Punctuation(pieces.__getitem__)
    for previous, token in [(0, 1), (0, 1), (2, 3), (3, 0), (AFTER_FORCED, 3)]:
        punctuation.note(previous, token)
    assert punctuation.after(0).token == 1
    assert punctuation.after(2) is punctuation.after(3) is punctuation.after(AFTER_FORCED) is None
    for _ in range(3):
        punctuation.note(0, 2)
    assert punctuation.after(0).token == 2
