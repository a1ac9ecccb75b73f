from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.engine.probing import assert_scores_as_alone, cached, complete, random_tokens
from tests.support import serve_config
from tests.tiny_models import write_adapter, write_model

CONFIG = """
[models.base]
source = "llama.gguf"
parallel = 3
lora_list = [{name = "one", source = "one.gguf"}, {name = "two", source = "two.gguf", scale = 0.5}]
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    write_model(folder, "llama")
    write_adapter(folder, "one", seed=1)
    write_adapter(folder, "two", seed=2)
    with serve_config(folder, CONFIG) as server:
        yield server


def scores(server, model, **options):
    reply = complete(server, model, random_tokens(20), 0, echo=True, **options)
    return reply["choices"][0]["logprobs"]["token_logprobs"][1:]


def test_a_name_is_the_same_as_its_scales(server):
    assert [model.id for model in server.openai.models.list()] == ["base", "one", "two"]
    base, one, two = (scores(server, name) for name in ("base", "one", "two"))
    assert scores(server, "base", lora=[{"id": 1, "scale": 0.5}]) == two
    assert (
        scores(server, "one", lora=[])
        == scores(server, "one", lora=[{"id": 0, "scale": 0}])
        == base
    )
    assert one != pytest.approx(base, abs=0.1)
    assert two != pytest.approx(scores(server, "base", lora=[{"id": 1}]), abs=0.1)
    assert server.refusal("/v1/completions", prompt="a", lora=[{"id": 2}])["param"] == "lora"


def test_adapters_share_no_cache_entry(server):
    prompt = random_tokens(60, seed=1)
    names = ("base", "one", "two", "one")
    assert [cached(complete(server, name, prompt, 1)) for name in names] == [0, 0, 0, 59]


def test_mixed_traffic_scores_as_each_adapter_does_alone(server):
    prompt, names = random_tokens(30, seed=2), ["base", "one", "two"] * 3
    with ThreadPoolExecutor(9) as pool:
        replies = list(pool.map(lambda name: complete(server, name, prompt, 200), names))
    for name, reply in zip(names, replies, strict=True):
        assert_scores_as_alone(server, name, prompt, reply)
