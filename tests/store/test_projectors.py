"""Which `mmproj` file goes with a model, and what an imported one computes."""

import json

import llama_cpp
import numpy as np
import pytest
from llama_cpp import mtmd_cpp as mtmd

from corral.config.sources import Folder, GgufFile
from corral.modelinfo.header import read_header
from corral.store import gguf_names
from corral.store.catalog import locate, locate_projector
from corral.store.fetch import fetch
from tests.store import tiny
from tests.store.test_parity import REFERENCE


@pytest.mark.parametrize(
    ("model", "chosen", "others"),
    [
        ("m-Q8_0.gguf", None, ["mmproj.txt", "other/mmproj.gguf"]),
        ("m-Q8_0.gguf", "mmproj-m-f16.gguf", ["mmproj-m-Q8_0.gguf", "mmproj-m-f32.gguf"]),
        ("m.Q4_K_M.gguf", "m.mmproj-Q8_0.gguf", ["m.mmproj-Q4_0.gguf"]),
        ("Q8_0/m-Q8_0-00001-of-00002.gguf", "mmproj-BF16.gguf", ["mmproj-F32.gguf"]),
        ("m-7b-Q8_0.gguf", "mmproj-m-7b-Q8_0.gguf", ["m-2b-Q8_0.gguf", "mmproj-m-2b-F16.gguf"]),
        ("text-Q8_0.gguf", None, ["sees-Q8_0.gguf", "mmproj-sees-F16.gguf"]),
    ],
)
def test_the_choice_of_a_projector(model, chosen, others):
    assert gguf_names.projector(filter(None, [model, chosen, *others]), model) == chosen


def test_a_folder_has_its_projector_and_a_lone_file_has_none(tmp_path):
    for name in ("m.gguf", "mmproj-m.gguf"):
        (tmp_path / name).touch()
    assert locate_projector(Folder(tmp_path), tmp_path / "home") == tmp_path / "mmproj-m.gguf"
    assert locate_projector(GgufFile(tmp_path / "m.gguf"), tmp_path / "home") is None


def test_a_record_that_says_nothing_of_a_projector_opens(tmp_path):
    source, home = Folder(tiny.QWEN2.write(tmp_path / "model")), tmp_path / "home"
    path = fetch(source, home)
    record = json.loads(path.with_name("record.json").read_text())
    del record["projector"]
    path.with_name("record.json").write_text(json.dumps(record))
    assert (locate(source, home), locate_projector(source, home)) == (path, None)


def encode(model_path, projector_path, picture):
    """What mtmd makes of a picture's last tile, which is the whole of it."""
    model = llama_cpp.llama_model_load_from_file(
        bytes(model_path), llama_cpp.llama_model_default_params()
    )
    context = mtmd.mtmd_init_from_file(
        bytes(projector_path), model, mtmd.mtmd_context_params_default()
    )
    pixels = np.ctypeslib.as_ctypes(picture.ravel())
    bitmap = mtmd.mtmd_bitmap_init(picture.shape[1], picture.shape[0], pixels)
    chunks, marker = mtmd.mtmd_input_chunks_init(), mtmd.mtmd_default_marker()
    try:
        text = mtmd.mtmd_input_text(text=marker, text_len=len(marker), parse_special=True)
        assert (
            mtmd.mtmd_tokenize(context, chunks, text, (mtmd.mtmd_bitmap_p_ctypes * 1)(bitmap), 1)
            == 0
        )
        *_, tile = (
            chunk
            for index in range(mtmd.mtmd_input_chunks_size(chunks))
            if mtmd.mtmd_input_chunk_get_type(chunk := mtmd.mtmd_input_chunks_get(chunks, index))
        )
        assert mtmd.mtmd_encode_chunk(context, tile) == 0
        return mtmd.mtmd_get_output_embd(context)[
            : mtmd.mtmd_input_chunk_get_n_tokens(tile) * tiny.WIDTH
        ]
    finally:
        mtmd.mtmd_input_chunks_free(chunks)
        mtmd.mtmd_bitmap_free(bitmap)
        mtmd.mtmd_free(context)
        llama_cpp.llama_model_free(model)


def test_an_imported_projector_sees_what_transformers_does(tmp_path):
    source, home = Folder(tiny.IDEFICS3.write(tmp_path / "model")), tmp_path / "home"
    model = fetch(source, home)
    assert read_header(model).metadata["tokenizer.chat_template"] == "{{ messages[0].content }}"
    embeddings = encode(model, locate_projector(source, home), tiny.picture())
    assert embeddings == pytest.approx(REFERENCE["picture/idefics3"], abs=0.02)
