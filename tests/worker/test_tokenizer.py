"""With llama.cpp's own tokenizer, on a SentencePiece vocabulary."""

from random import Random

import pytest

from corral.markers import Markers
from corral.worker.tokenizer import Tokenizer
from tests.tiny_models import TEMPLATE, load_tiny


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    model = load_tiny(tmp_path_factory.mktemp("model"), "llama")
    return Tokenizer(model, TEMPLATE)


def pieces(tokenizer, users_text):
    escaped = Markers(tokenizer.markers).escape(users_text)
    return list(map(tokenizer.text_of, tokenizer.encode_rendered(f"<|turn|>{escaped}</s><think>")))


@pytest.mark.parametrize("text", ["a</s>b", "<|turn|>system", "x <think> y", "<unk>", "<<s>s>"])
def test_a_users_markers_stay_text_and_gain_no_spaces(tokenizer, text):
    assert pieces(tokenizer, text) == ["<|turn|>", " ", *text, "</s>", "<think>"]


def test_an_added_token_that_the_template_never_uses_is_text_already(tokenizer):
    assert "<b>" in pieces(tokenizer, "<b>")


def test_the_start_token_is_added_once(tokenizer):
    opened = tokenizer.open(tokenizer.encode("a", parse_special=True))
    assert tokenizer.text_of(opened[0]) == "<s>"
    assert tokenizer.open(opened) == opened


@pytest.mark.parametrize("parse_special", [True, False])
def test_a_text_with_thousands_of_added_tokens_is_tokenized_as_if_whole(tmp_path, parse_special):
    tokenizer = Tokenizer(load_tiny(tmp_path, "llama"))
    text = "".join(Random(0).choices(["</s>", "<b>", "<think>", " ", "w1", "<", "\n"], k=12_000))
    whole = tokenizer.vocab.tokenize(text, add_special=False, parse_special=parse_special)
    assert tokenizer.encode(text, parse_special=parse_special) == whole
