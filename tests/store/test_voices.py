import pytest

from corral.errors import ModelError
from corral.store.voices import voice_files

AMY, BOB = "en/amy/en_US-amy-low.onnx", "en/bob/en_US-bob-low.onnx"
NAMES = {AMY, f"{AMY}.json", BOB, f"{BOB}.json", "onnx/model.onnx"}


@pytest.mark.parametrize("tag", ["en_US-amy-low", "EN_us-amy-low.onnx"])
def test_a_tag_picks_a_voice_and_its_config(tag):
    assert voice_files(NAMES, tag) == [AMY, f"{AMY}.json"]


def test_a_lone_voice_needs_no_tag_and_other_networks_are_no_voices():
    assert voice_files(NAMES - {AMY}, None) == [BOB, f"{BOB}.json"]
    assert voice_files({"onnx/model.onnx", "config.json"}, None) is None


@pytest.mark.parametrize("tag", [None, "en_US-amy-high"])
def test_a_failure_offers_names(tag):
    with pytest.raises(ModelError, match="such as: en_US-amy-low"):
        voice_files(NAMES, tag)
