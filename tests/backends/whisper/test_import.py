"""Whisper's settings, as fine-tuned and distilled models state them."""

import json
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

from corral.config.sources import parse_source
from corral.errors import ModelError
from corral.modelinfo.header import read_header
from corral.modelinfo.whisper import read_config
from corral.store.fetch import fetch
from tests.sounds import WHISPER

pytestmark = pytest.mark.thorough


def imported(tmp_path, **settings):
    (folder := tmp_path / "tuned").mkdir()
    for name in ("model.safetensors", "tokenizer.json"):
        (folder / name).symlink_to(hf_hub_download(WHISPER, name))
    for name in ("config.json", "generation_config.json"):
        stated = json.loads(Path(hf_hub_download(WHISPER, name)).read_bytes())
        (folder / name).write_text(json.dumps(stated | settings))
    return read_config(read_header(fetch(parse_source(f"{folder}:F32", tmp_path), tmp_path)))


def test_null_settings_and_the_heads_of_a_larger_model_give_way_to_defaults(tmp_path):
    config = imported(tmp_path, suppress_tokens=None, alignment_heads=[[1, 0], [25, 6]])
    assert config.suppress_tokens == []
    assert config.heads_that_align == [(layer, head) for layer in (2, 3) for head in range(6)]


def test_a_model_of_many_languages_is_not_taken_for_an_english_one(tmp_path):
    with pytest.raises(ModelError, match="lang_to_id is missing"):
        imported(tmp_path, lang_to_id=None)


def test_a_servers_parallel_can_only_lower_the_slots(tmp_path):
    config = imported(tmp_path)
    assert [config.slots(parallel) for parallel in (None, 2, 64)] == [8, 2, 8]
