"""PEFT adapters: imported ones compute what merged weights do, and the rest are refused."""

import json

import numpy as np
import pytest

from corral.config.sources import Folder, GgufFile
from corral.errors import ModelError
from corral.store.catalog import locate
from corral.store.fetch import fetch
from tests.store import tiny
from tests.store.test_parity import REFERENCE
from tests.support import serve
from tests.tiny_models import write_model

LORA = tiny.ADAPTERS["llama-everywhere"]


@pytest.fixture
def home(tmp_path):
    return tmp_path / "home"


@pytest.fixture
def base(tmp_path, home):
    return fetch(Folder(LORA.base.write(tmp_path / "base")), home)


@pytest.fixture
def source(tmp_path):
    return Folder(LORA.write(tmp_path / "peft"))


@pytest.mark.parametrize("name", tiny.ADAPTERS)
def test_an_adapter_gives_the_logprobs_of_merged_weights(tmp_path, home, name):
    adapter, expected = tiny.ADAPTERS[name], REFERENCE[f"logprobs/{name}"]
    adapter.write(tmp_path / "peft")
    adapter.base.write(tmp_path / "base")
    config = tmp_path / "corral.toml"
    config.write_text(
        '[models.plain]\nsource = "./base:F32"\nlora_list = [{name = "tuned", source = "./peft"}]'
    )

    def error(model):
        request = {"prompt": expected["prompt"], "echo": True, "logprobs": 1, "max_tokens": 0}
        (choice,) = server.post("/v1/completions", model=model, **request)["choices"]
        return np.abs(np.subtract(choice["logprobs"]["token_logprobs"][1:], expected["logprobs"]))

    with serve("--config", config, env={"CORRAL_HOME": str(home)}) as server:
        assert error("tuned").max() < 0.03
        assert error("plain").max() > 1


def test_a_gguf_adapter_is_used_where_it_is(tmp_path, base, home):
    path = tmp_path / "lora.gguf"
    path.touch()
    assert locate(GgufFile(path), home, base) == path
    assert locate(Folder(tmp_path), home, base) == path


def test_an_import_holds_until_the_adapter_or_its_base_changes(source, base, home):
    assert locate(source, home, base) is None
    assert fetch(source, home, base) == locate(source, home, base)

    LORA.but(lora_alpha=16).write(source.path)
    assert locate(source, home, base) is None
    fetch(source, home, base)
    base.write_bytes(base.read_bytes() + bytes(32))
    assert locate(source, home, base) is None


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("use_dora", True),
        ("modules_to_save", ["norm"]),
        ("bias", "all"),
        ("lora_bias", True),
        ("peft_type", "IA3"),
        ("init_lora_weights", "pissa"),
        ("alora_invocation_tokens", [1]),
    ],
)
def test_what_is_not_plain_lora_is_refused_by_name(source, base, home, key, value):
    LORA.but(**{key: value}).write(source.path)
    with pytest.raises(ModelError, match="merge_and_unload") as refusal:
        fetch(source, home, base)
    assert f"{key} = {json.dumps(value)}" in refusal.value.message


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (LORA.base.but(num_key_value_heads=4), r"k_proj is \(32, 64\), .* is \(64, 64\)"),
        (LORA.base.but(vocab_size=400), r"lm_head is \(384, 64\)"),
        (LORA.base.but(num_hidden_layers=1), "has no model.layers.1"),
        (LORA.base.but(tie_word_embeddings=True), "embeddings are tied"),
    ],
)
def test_a_base_that_does_not_fit_is_refused(tmp_path, source, home, other, message):
    base = fetch(Folder(other.write(tmp_path / "other")), home)
    with pytest.raises(ModelError, match=message):
        fetch(source, home, base)


def test_another_architecture_is_sent_to_llama_cpps_converter(tmp_path, source, home):
    with pytest.raises(ModelError, match=r"'mamba'.*convert_lora_to_gguf"):
        fetch(source, home, write_model(tmp_path, "mamba"))


def test_an_adapter_served_as_a_model_says_where_it_belongs(source, home):
    with pytest.raises(ModelError, match="lora_list"):
        fetch(source, home)
