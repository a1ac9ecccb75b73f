"""Imported models compute what transformers does. make_reference.py stored its answers."""

import json
from contextlib import closing
from pathlib import Path

import llama_cpp
import numpy as np
import pytest

from corral.config.sources import Folder, Repository
from corral.store.fetch import fetch
from tests.store import texts, tiny
from tests.support import CHAT, EMBED, HOME, serve

REFERENCE = json.loads(Path(__file__).with_name("reference.json").read_text())
STARTERS = ("chat", "embed", "rerank")
TINY = (*tiny.ALL, "xlmr-vocabulary")


@pytest.fixture(scope="module")
def tiny_files(tmp_path_factory):
    root = tmp_path_factory.mktemp("tiny")
    checkpoints = tiny.ALL | {"xlmr-vocabulary": tiny.with_real_xlmr_vocabulary()}
    return {
        name: fetch(Folder(checkpoint.write(root / name), "F32"), root / "home")
        for name, checkpoint in checkpoints.items()
    }


@pytest.fixture(scope="module")
def tiny_server(tiny_files):
    with serve(*(f"{name}={path}" for name, path in tiny_files.items())) as server:
        yield server


@pytest.fixture
def server(request, model):
    return request.getfixturevalue("starters" if model in STARTERS else "tiny_server")


def passages(model):
    if model in tiny.LONG_EMBEDDERS | tiny.JUDGES:
        return texts.WITH_A_LONG_ONE
    return texts.PASSAGES if model in STARTERS else texts.SHORT_PASSAGES


@pytest.mark.parametrize("model", [*tiny.LONG_EMBEDDERS, *tiny.JUDGES])
def test_the_long_passage_is_long(server, model):
    assert len(server.post("/tokenize", model=model, content=passages(model)[-1])["tokens"]) > 1500


@pytest.mark.parametrize("model", STARTERS + TINY)
def test_token_ids(server, model):
    tokens = [
        server.post("/tokenize", model=model, content=text, add_special=True)["tokens"]
        for text in texts.AWKWARD
    ]
    assert tokens == REFERENCE[f"tokens/{model}"]


@pytest.mark.parametrize(
    "model", ["chat", "embed", *tiny.GENERATORS, "bert-cased", "xlmr-vocabulary"]
)
def test_other_llama_cpp_programs_can_tokenize_with_an_import(tiny_files, model):
    path = tiny_files.get(model) or fetch(Repository(CHAT if model == "chat" else EMBED), HOME)
    with closing(llama_cpp.Llama(str(path), vocab_only=True, verbose=False)) as llama:
        for index in texts.SAME_IN_LLAMA_CPP:
            tokens = llama.tokenize(texts.AWKWARD[index].encode())
            assert tokens == REFERENCE[f"tokens/{model}"][index]


def test_smollm2_splits_digits_as_it_was_trained_to(starters):
    """transformers 5 leaves this step of tokenizer.json out, and gives [81, 216, 216, 33, 34]."""
    assert starters.post("/tokenize", model="chat", content="a  12")["tokens"] == [81, 256, 33, 34]


@pytest.mark.parametrize("model", ["chat", *tiny.GENERATORS])
def test_prompt_logprobs(server, model):
    expected = REFERENCE[f"logprobs/{model}"]
    reply = server.post(
        "/v1/completions",
        model=model,
        prompt=expected["prompt"],
        echo=True,
        logprobs=1,
        max_tokens=0,
    )
    errors = np.abs(
        np.subtract(reply["choices"][0]["logprobs"]["token_logprobs"][1:], expected["logprobs"])
    )
    # The real model is quantised; the tiny ones lose only what an F16 KV memory does.
    assert errors.max() < (0.4 if model == "chat" else 0.03)


@pytest.mark.parametrize("model", ["embed", *tiny.EMBEDDERS, *tiny.LONG_EMBEDDERS])
def test_embeddings(server, model):
    expected = np.array(REFERENCE[f"embeddings/{model}"])
    reply = server.post("/v1/embeddings", model=model, input=passages(model))
    vectors = np.array([item["embedding"] for item in reply["data"]])
    cosines = (vectors * expected).sum(axis=1) / np.linalg.norm(expected, axis=1)
    assert cosines.min() >= 0.9999


@pytest.mark.parametrize("model", ["rerank", *tiny.RERANKERS, *tiny.JUDGES])
def test_rerank_logits(server, model):
    for query, expected in zip(texts.QUERIES, REFERENCE[f"logits/{model}"], strict=True):
        documents = passages(model)
        reply = server.post(
            "/v1/rerank", model=model, query=query, documents=documents, raw_scores=True
        )
        results = sorted(reply["results"], key=lambda result: result["index"])
        logits = [result["relevance_score"] for result in results]
        assert logits == pytest.approx(expected, abs=0.1 if model == "rerank" else 0.01)
