"""An embedder's own prompts, from its checkpoint to every embedding route."""

import numpy as np
import pytest
from gguf import PoolingType

from corral.config.sources import Folder
from corral.errors import ModelError
from corral.protocol.embedding_prompts import EmbeddingPrompts
from corral.store.fetch import fetch
from tests.store import tiny
from tests.support import serve
from tests.tiny_models import write_model

PATH = "/v1/embeddings"
PROMPTS = {"query": "ask: ", "passage": "tell: ", "Clustering": "group: ", "ended": "[SEP] "}
ROUTES = {
    PATH: ("input", lambda reply: reply["data"][0]["embedding"]),
    "/embedding": ("content", lambda reply: reply[0]["embedding"][0]),
    "/api/embed": ("input", lambda reply: reply["embeddings"][0]),
    "/api/embeddings": ("prompt", lambda reply: reply["embedding"]),
}


def prompted(checkpoint, prompts=PROMPTS, default=None):
    config = {"prompts": prompts, "default_prompt_name": default}
    return checkpoint.but({"config_sentence_transformers.json": config})


BERT = tiny.BERT.but(tiny.modules(pooling_mode="mean"))
QWEN = tiny.EMBEDDERS["qwen3-embedding"]
CHECKPOINTS = {
    "bare": BERT,
    "prompted": prompted(BERT),
    "defaulted": prompted(BERT, default="query"),
    "qwen": prompted(QWEN.but(tiny.modules(pooling_mode="lasttoken", include_prompt=False))),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("prompts")
    files = {
        name: fetch(Folder(checkpoint.write(root / name), "F32"), root / "home")
        for name, checkpoint in CHECKPOINTS.items()
    }
    files["converted"] = write_model(
        root, "llama", extend=lambda w: w.add_pooling_type(PoolingType.MEAN)
    )
    with serve(*(f"{name}={path}" for name, path in files.items())) as server:
        yield server


@pytest.fixture
def embed(server):
    def embed(model, text, path=PATH, **options):
        field, vector_in = ROUTES[path]
        return vector_in(server.post(path, model=model, **{field: text}, **options))

    return embed


@pytest.mark.parametrize("path", ROUTES)
@pytest.mark.parametrize(
    ("model", "asked", "prompt"),
    [
        ("prompted", {}, ""),
        ("prompted", {"prompt_name": "query"}, "ask: "),
        ("prompted", {"input_type": "search_query"}, "ask: "),
        ("prompted", {"input_type": "search_document"}, "tell: "),
        ("prompted", {"input_type": "document"}, "tell: "),
        ("prompted", {"task": "retrieval.passage"}, "tell: "),
        ("prompted", {"task": "separation"}, "group: "),
        ("prompted", {"prompt_name": "passage", "input_type": "query"}, "tell: "),
        ("defaulted", {}, "ask: "),
        ("defaulted", {"prompt_name": "passage"}, "tell: "),
        ("defaulted", {"prompt_name": False}, ""),
        ("defaulted", {"prompt_name": "", "input_type": ""}, "ask: "),
        ("defaulted", {"input_type": "classification"}, "ask: "),
        ("bare", {"input_type": "search_query"}, ""),
    ],
    ids=str,
)
def test_the_prompt_goes_before_the_text(embed, path, model, asked, prompt):
    assert embed(model, "tea", path, **asked) == embed("bare", prompt + "tea", path)


def test_a_decoders_prompt_is_tokenized_with_its_text(embed):
    with_prompt = embed("qwen", "the tea", prompt_name="query")
    assert with_prompt == embed("qwen", "ask: the tea")
    assert np.dot(with_prompt, embed("qwen", "the tea")) < 0.99


def test_a_control_token_counts_in_the_prompt_and_stays_text_in_the_input(server, embed):
    def ids(text, parse_special):
        reply = server.post("/tokenize", model="bare", content=text, parse_special=parse_special)
        return reply["tokens"]

    expected = embed("bare", ids("[SEP]", True) + ids("a [SEP] b", False), own_token_ids=True)
    assert embed("prompted", "a [SEP] b", prompt_name="ended") == expected


@pytest.mark.parametrize("param", ["prompt_name", "input_type", "task"])
def test_an_unknown_name_is_refused_with_the_known_ones(server, param):
    error = server.refusal(PATH, model="prompted", input="tea", **{param: "image"})
    assert error["param"] == param
    assert "query, passage, Clustering, ended" in error["message"]


@pytest.mark.parametrize("param", ["prompt_name", "input_type", "task"])
def test_a_file_that_records_no_prompts_embeds_plain_text_and_refuses_a_prompt(server, param):
    assert server.post(PATH, model="converted", input="tea")["usage"]["prompt_tokens"] == 5
    error = server.refusal(PATH, model="converted", input="tea", **{param: "query"})
    assert error["param"] == param
    assert "corral rm" in error["message"]


def test_token_ids_never_lose_a_default_prompt_unnoticed(server, embed):
    ids = {"input": [9, 10], "own_token_ids": True}
    assert "prompt_name" in server.refusal(PATH, model="defaulted", **ids)["message"]
    reply = server.post(PATH, model="defaulted", prompt_name=False, **ids)
    assert reply["data"] == server.post(PATH, model="bare", **ids)["data"]


def test_a_cut_input_keeps_its_prompt_and_is_reported(server, embed):
    long = "tea " * 300
    assert embed("defaulted", long, truncate=True) == embed("bare", f"ask: {long}", truncate=True)
    both = {"model": "defaulted", "input": ["tea", long], "truncate": True}
    assert server.post(PATH, **both)["truncated"] == [1]
    assert server.post("/api/embed", **both)["truncated"] == [1]
    assert [row.get("truncated") for row in server.post("/embedding", **both)] == [None, True]
    assert server.post("/api/embeddings", model="bare", prompt=long)["truncated"] is True
    assert "truncated" not in server.post("/api/embed", model="bare", input="tea")


@pytest.mark.parametrize(
    ("prompts", "purpose", "expected"),
    [
        ({"query": "q"}, "search_document", ""),
        ({"query": "q", "document": "", "passage": "p"}, "document", "p"),
        ({"query": "q", "Retrieval-document": "d"}, "retrieval.passage", "d"),
        ({"query": "q", "STS": "s"}, "text-matching", "s"),
        ({"query": "q", "code.query": "c"}, "code.query", "c"),
    ],
)
def test_a_purpose_finds_the_models_name_for_it(prompts, purpose, expected):
    known = EmbeddingPrompts(prompts, default_prompt_name="query")
    assert known.text(known.name_for(purpose, "input_type")) == expected


CROSS_ENCODER = tiny.RERANKERS["xlmr-reranker"].but({"modules.json": []})
REFUSED = {
    "include_prompt": prompted(tiny.BERT.but(tiny.modules(include_prompt=False))),
    "no prompt for its default_prompt_name": prompted(BERT, default="missing"),
    "cross-encoder with a default_prompt_name": prompted(CROSS_ENCODER, default="query"),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_prompts_that_cannot_be_honoured_stop_the_import(tmp_path, reason):
    with pytest.raises(ModelError, match=reason):
        fetch(Folder(REFUSED[reason].write(tmp_path / "model")), tmp_path / "home")
