"""A suggestion is made only when it is close enough to have been meant."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from corral.config.model import ModelSettings
from corral.config.settings import Settings
from corral.config.spelling import meant
from corral.config.validation import hint_for_unknown

OF_MODELS, OF_SERVER = list(ModelSettings.model_fields), list(Settings.model_fields)
LONG_NAMES = [name for name in OF_MODELS if len(name.rpartition("_")[2]) > 3]


@pytest.mark.parametrize(
    ("typed", "known"),
    [
        ("main_gpu", "min_p"),
        ("top_a", "top_p"),
        ("max_p", "min_p"),
        ("max_tokens", "image_max_tokens"),
        ("n_draft", "n_discard"),
        ("root", "host"),
        ("qwen2", "qwen3"),
        ("qwen3:4b", "qwen3:14b"),
        ("--", "port"),
    ],
)
def test_another_word_is_no_typo(typed, known):
    assert meant(typed, [known]) is None


@given(st.sampled_from(LONG_NAMES), st.data())
def test_one_slip_is_forgiven(name, data):
    at = data.draw(st.integers(2, len(name) - 2))
    start, (first, second, *_), end = name[:at], name[at:], name[at + 2 :]
    for middle in (second, first * 2 + second, "x" + second, second + first):
        assert meant((start + middle + end).upper(), [name]) == name


@pytest.mark.parametrize(
    ("key", "known", "hint"),
    [
        ("gpu_layers", OF_MODELS, "Did you mean n_gpu_layers?"),
        ("ngl", OF_MODELS, "Did you mean n_gpu_layers?"),
        ("num_ctx", OF_MODELS, "Did you mean ctx_size?"),
        ("temp", OF_MODELS, "Did you mean temperature?"),
        ("no_mmap", OF_MODELS, "Set use_mmap to false."),
        ("jinja", OF_MODELS, "Not needed"),
        ("model", OF_MODELS, "with `source`"),
        ("port", OF_MODELS, "at the top of the file"),
        ("top_k", OF_SERVER, "in a table such as [models.chat]"),
        ("colour", OF_MODELS, "The settings are: "),
    ],
)
def test_a_key_of_the_config_file(key, known, hint):
    assert hint in hint_for_unknown(key, known, OF_SERVER, OF_MODELS)
