import pytest

from corral.modelinfo.header import Header
from corral.modelinfo.model_file import ModelFile, read_prompts
from corral.protocol import Load
from tests.tiny_models import write_model


def test_prompts_are_found_under_the_key_that_stored_imports_have():
    header = Header({"corral.embedding_prompts": '{"prompts": {"query": "ask: "}}'}, {})
    assert read_prompts(header).text("query") == "ask: "


@pytest.mark.parametrize(
    ("own", "scale", "longest"),
    [
        ({}, 4, 4096),
        ({"factor": 8.0}, 8, 1024),
        ({"factor": 8.0}, 16, 2048),
        ({"factor": 4.0, "original_context_length": 200}, 8, 1600),
    ],
)
def test_a_rope_scale_replaces_the_files_own(tmp_path, own, scale, longest):
    metadata = {f"llama.rope.scaling.{key}": value for key, value in own.items()}
    spec = Load(
        str(write_model(tmp_path, "llama")), override_kv=metadata, rope_freq_scale=1 / scale
    )
    assert ModelFile(spec).stretched(1024) == longest
