from collections import Counter
from random import Random

import numpy as np
import pytest

from corral.backends.llama.chain import Chain
from corral.engine.generate.noise import gumbel
from corral.engine.generate.sampling import Bias, Sampler, log_probabilities, top_candidates
from corral.errors import CorralError
from corral.protocol import Sampling
from tests.tiny_models import load_tiny

SIZE = 5000
NO_BIAS = Bias({})


@pytest.fixture(scope="module")
def vocab(tmp_path_factory):
    model = load_tiny(tmp_path_factory.mktemp("model"), "llama", vocab_size=SIZE)
    return model.vocab


def random_sampling(random):
    options = {
        "temperature": [0.3, 1.0, 1.7],
        "top_k": [0, 1, 5, 200, 3000],
        "top_p": [0.5, 1.0],
        "min_p": [0.0, 0.3],
        "typical_p": [0.6],
        "top_n_sigma": [1.5],
        "repeat_penalty": [0.5, 2.0],
        "repeat_last_n": [-1, 0, 4],
        "frequency_penalty": [-1.0, 1.5],
        "presence_penalty": [-2.0, 2.0],
        "dry_multiplier": [3.0],
        "xtc_probability": [0.7],
        "samplers": [tuple(random.sample(Sampling().samplers, 9))],
    }
    chosen = {name: random.choice(v) for name, v in options.items() if random.random() < 0.35}
    return Sampling(seed=random.randrange(1000), **chosen)


def test_cutting_to_the_top_never_changes_what_llama_cpp_chooses(vocab):
    for seed in range(150):
        sampling = random_sampling(Random(seed))
        ours = Sampler(vocab, sampling, NO_BIAS, choice=0, longest=100)
        whole = Chain(vocab, list(sampling.samplers), sampling, sampling.seed, longest=100)
        generator = np.random.default_rng(seed)
        favourites = generator.normal(0, 3, SIZE)
        for draw in range(25):
            logits = (favourites + generator.normal(0, 0.5, SIZE)).astype(np.float32)
            left, scores = whole.narrow(np.arange(SIZE), logits)
            whole.accept(expected := left[np.argmax(scores + gumbel(sampling.seed, draw, left))])
            assert ours.choose(logits.copy()) == expected, sampling


@pytest.mark.parametrize("size", [10, 1024, 1500, 49_152, 151_936])
@pytest.mark.parametrize("k", [1, 40, 1024, 2000])
def test_candidates_include_the_top_wherever_it_lies(size, k):
    generator = np.random.default_rng(size + k)
    shuffled = generator.normal(size=size).astype(np.float32)
    for logits in (shuffled, np.sort(shuffled), shuffled.round()):
        assert set(np.argsort(-logits)[:k]) <= set(top_candidates(logits, k))


def test_tokens_are_drawn_in_proportion_and_choices_independently(vocab):
    logits = np.full(SIZE, -30, np.float32)
    logits[[7, 70, 700]] = np.log([0.6, 0.3, 0.1])
    sampling = Sampling(temperature=1, top_p=1, min_p=0, seed=5)
    firsts = Counter(
        Sampler(vocab, sampling, NO_BIAS, choice, longest=1).choose(logits)
        for choice in range(3000)
    )
    shares = {token: count / 3000 for token, count in firsts.items()}
    assert shares == pytest.approx({7: 0.6, 70: 0.3, 700: 0.1}, abs=0.03)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"temperature": 0.5}, [25, 9, 4]),
        ({"top_p": 0.7}, [5, 3, 0]),
        ({"xtc_probability": 1, "xtc_threshold": 0.25}, [0, 3, 2]),
    ],
)
def test_one_streams_draws_are_independent_and_follow_the_stages(vocab, options, expected):
    logits = np.full(SIZE, -30, np.float32)
    logits[:3] = np.log([5, 3, 2])
    sampling = Sampling(**{"temperature": 1, "top_p": 1, "seed": 3} | options)
    sampler = Sampler(vocab, sampling, NO_BIAS, 0, longest=1)
    pairs = Counter((sampler.choose(logits), sampler.choose(logits)) for _ in range(2000))
    shares = np.outer(expected, expected) / sum(expected) ** 2
    assert [pairs[pair] / 2000 for pair in np.ndindex(3, 3)] == pytest.approx(shares.flat, abs=0.03)


def test_luck_foretells_a_later_draw(vocab):
    sampler = Sampler(vocab, Sampling(temperature=0.7, top_p=1, seed=9), NO_BIAS, 0, longest=9)
    logits = np.where(np.arange(SIZE) < 20, np.linspace(0, 99, SIZE), -99).astype(np.float32)
    foretold = [np.argmax(logits[:20] + sampler.luck(np.arange(20), ahead)) for ahead in range(9)]
    assert [sampler.choose(logits) for _ in range(9)] == foretold


def test_presence_counts_the_whole_reply_unless_a_window_is_given(vocab):
    def reply(**window):
        sampling = Sampling(temperature=0, presence_penalty=2, **window)
        sampler = Sampler(vocab, sampling, NO_BIAS, 0, longest=200)
        return [sampler.choose(np.linspace(1, 0, SIZE, dtype=np.float32)) for _ in range(100)]

    assert reply() == list(range(100))
    assert reply(repeat_last_n=3) == [0, 1, 2, 3] * 25


@pytest.mark.parametrize("mirostat", [0, 1, 2])
def test_a_banned_token_is_never_chosen(vocab, mirostat):
    bias = Bias(dict.fromkeys(range(2, SIZE), -np.inf))
    sampler = Sampler(vocab, Sampling(mirostat=mirostat, seed=1), bias, 0, longest=50)
    assert {sampler.choose(np.zeros(SIZE, np.float32)) for _ in range(50)} <= {0, 1}


def test_a_bias_passes_over_the_tokens_that_a_draft_model_lacks():
    Bias({1: 2.0, 7: -np.inf}).apply(logits := np.zeros(3, np.float32))
    assert logits.tolist() == [0, 2, 0]


def test_logits_that_are_not_numbers_are_an_error(vocab):
    with pytest.raises(CorralError, match="finite"):
        Sampler(vocab, Sampling(), NO_BIAS, 0, 1).choose(np.full(SIZE, np.nan, np.float32))


def test_log_probabilities_sum_to_one_and_list_the_best_first():
    logprobs, best = log_probabilities(np.array([1000, 1002, 1001], np.float32), top=2)
    assert np.exp(logprobs).sum() == pytest.approx(1)
    assert best == [1, 2]
