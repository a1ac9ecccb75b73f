"""With llama.cpp's own tokenizer, on a SentencePiece vocabulary."""

import re
from random import Random

import pytest

from corral.errors import InvalidRequest
from corral.text.markers import Markers
from corral.worker.prepare.text_pieces import PIECE, tokenize_in_pieces
from corral.worker.prepare.tokenizer import Tokenizer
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


def test_a_long_text_goes_in_small_pieces_and_gets_the_tokens_of_the_whole(tokenizer):
    words = ["w1", " w2", " ", "  ", "\n", "1234567", "é", "中文", "😀", ",", "a" * 300]
    text, sizes = "".join(Random(0).choices(words, k=4000)), []

    def encode(piece):
        sizes.append(len(piece))
        return tokenizer.vocab.tokenize(piece, add_special=False, parse_special=False)

    for each in (text, "a" * 5 * PIECE):
        in_pieces = [token for tokens in tokenize_in_pieces(each, encode) for token in tokens]
        assert max(sizes) < PIECE + 500
        assert in_pieces == tokenizer.vocab.tokenize(each, add_special=False, parse_special=False)


@pytest.mark.parametrize("added", ["", " "], ids=["as Llama 3", "with SentencePiece's space"])
@pytest.mark.parametrize("opening", ["", "3.", "Pi is 3.", "a" * 300 + " "])
def test_a_run_longer_than_a_piece_falls_into_the_tokens_of_the_whole(added, opening):
    def encode(text):
        assert len(text) < PIECE + 500
        return whole(text)

    def whole(text):
        return re.findall(r"[ \d]\d{0,2}|={1,64}|.", added + text, re.DOTALL)

    for run in ("".join(Random(0).choices("0123456789", k=3 * PIECE)), "=" * 3 * PIECE):
        in_pieces = tokenize_in_pieces(opening + run, encode)
        assert [token for tokens in in_pieces for token in tokens] == whole(opening + run)


def test_a_text_of_too_many_tokens_is_refused(tokenizer, monkeypatch):
    monkeypatch.setattr("corral.worker.prepare.tokenizer.MOST_TOKENS", 100)
    for encode in (tokenizer.encode_rendered, tokenizer.encode_reply):
        with pytest.raises(InvalidRequest, match="more than the 100 tokens"):
            encode("😀" * 26)
