"""Embedders and rerankers as a worker serves them, from tiny files."""

import tracemalloc

import gguf
import numpy as np
import pytest

from corral.backends.llama.context import EncoderContext
from corral.backends.llama.model import Model
from corral.backends.llama.options import ContextOptions
from corral.errors import InvalidRequest
from corral.protocol import Embed, Load, Rerank
from corral.worker.load.loader import load
from corral.worker.prepare import encoding
from corral.worker.prepare.excerpts import MOST_BYTES, excerpt
from tests import tiny_models
from tests.engine.probing import random_tokens
from tests.support import KERNELS
from tests.tiny_models import WIDTH, write_model


def served(path, **settings):
    return load(
        Load(str(path), n_threads=2, kernel_folder=str(KERNELS), **settings), lambda _: None
    )


def vectors(model, inputs):
    _, enqueue = model.prepare(Embed(inputs, normalize=-1))
    enqueue()
    while not (events := model.engine.step()):
        pass
    return np.array([np.frombuffer(row, "<f4") for row in events[0].rows])


def in_one_pass(path, pooling, inputs, **options):
    sizes = {"cells": 1024, "slots": 1, "batch_size": 1024, "threads": 1}
    context = EncoderContext(Model(Load(str(path))), pooling, ContextOptions(**options), **sizes)
    return np.vstack([context.encode([tokens]) for tokens in inputs])


def started(model, *lengths):
    return [model.tokenizer.frame(random_tokens(length)) for length in lengths]


def write_as(folder, architecture, like, monkeypatch, **options):
    """A file of `architecture`, with the tensors of the tiny model `like`."""
    writer = gguf.GGUFWriter
    monkeypatch.setattr(tiny_models.gguf, "GGUFWriter", lambda path, _: writer(path, architecture))
    return write_model(folder, like, **options)


@pytest.mark.parametrize(
    ("architecture", "like", "stated"),
    [
        ("gemma-embedding", "gemma3", None),
        ("gemma-embedding", "gemma3", True),
        ("llama-embed", "llama", None),
        ("llama", "llama", False),
        ("lfm2", "lfm2", False),
    ],
)
def test_a_bidirectional_model_reads_a_long_input_in_one_pass(
    tmp_path, monkeypatch, architecture, like, stated
):
    def extend(writer):
        if stated is not None:
            writer.add_causal_attention(stated)

    path = write_as(tmp_path, architecture, like, monkeypatch, extend=extend)
    model = served(path, pooling_type="mean")
    inputs = started(model, 900, 30, 40)
    expected = in_one_pass(path, "mean", inputs, bidirectional=True)
    assert vectors(model, inputs) == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize("pooling", ["mean", "cls", "last"])
@pytest.mark.parametrize("architecture", ["llama", "gemma3", "lfm2", "mamba", "qwen35"])
@pytest.mark.thorough
def test_a_decoder_pools_over_passes_and_packs_as_over_one_pass(tmp_path, architecture, pooling):
    path = write_model(tmp_path, architecture)
    model = served(path, pooling_type=pooling)
    inputs = started(model, 30, 900, 70, 5, 512)
    assert vectors(model, inputs) == pytest.approx(in_one_pass(path, pooling, inputs), abs=0.02)


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    def extend(writer):
        writer.add_sep_token_id(4)
        writer.add_tensor("cls.weight", np.eye(WIDTH, dtype=np.float32))

    return served(write_model(tmp_path_factory.mktemp("reranker"), "bert", extend=extend))


def test_a_waiting_job_holds_its_query_once(reranker):
    job = Rerank("q" * 900, ["document"] * 1000)
    tracemalloc.start()
    accepted, _enqueue = reranker.prepare(job)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert accepted.prompt_tokens > 900_000
    assert held < accepted.prompt_tokens


def test_a_job_over_the_limit_of_tokens_is_refused(reranker, monkeypatch):
    monkeypatch.setattr(encoding, "MOST_TOKENS", 10_000)
    with pytest.raises(InvalidRequest, match=r"first 10 .* limit of 10,000 tokens"):
        reranker.prepare(Rerank("query", ["d" * 2000] * 50))


@pytest.mark.parametrize("blanks", [0, 16_380, 100_000])
def test_only_the_start_of_a_long_text_is_tokenized(blanks):
    words, lengths = [f"é{n}" for n in range(300_000)], []

    def encode(text):
        lengths.append(len(text.encode()))
        return text.split()

    assert excerpt(" " * blanks + " ".join(words), 512, encode) == (words[:512], True)
    assert max(lengths) <= 2 * blanks + 2**14 < MOST_BYTES
