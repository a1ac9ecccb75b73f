import pytest

from corral.errors import ModelError
from corral.store import gguf_names

NAMES = [
    "README.md",
    "imatrix_unsloth.gguf",
    "m-bf16.imatrix.gguf",
    "mmproj-F16.gguf",
    "m.mmproj-Q8_0.gguf",
    "m-BF16.gguf",
    "m.Q4_K_M.gguf",
    "m-UD-Q4_K_M.gguf",
    "m-UD-Q4_K_XL.gguf",
    "m-IQ4_XS.gguf",
    "m_q4_0.gguf",
    "m-Q4_0_4_8.gguf",
    "m-fp32.gguf",
    "m-bf16-Q5_K_S.gguf",
    "m-q6_k.gguf",
    "m-q6_k-00001-of-00002.gguf",
    "m-q6_k-00002-of-00002.gguf",
    "Q8_0/m-00002-of-00002.gguf",
    "Q8_0/m-00001-of-00002.gguf",
]


def choose(names, tag=None):
    return gguf_names.choose(gguf_names.models(names, tag), tag)


@pytest.mark.parametrize(
    ("tag", "name"),
    [
        (None, "m.Q4_K_M.gguf"),
        ("q4_k_m", "m.Q4_K_M.gguf"),
        ("UD-Q4_K_M", "m-UD-Q4_K_M.gguf"),
        ("Q4_K_XL", "m-UD-Q4_K_XL.gguf"),
        ("Q4_0", "m_q4_0.gguf"),
        ("BF16", "m-BF16.gguf"),
        ("F32", "m-fp32.gguf"),
        ("Q5_K_S", "m-bf16-Q5_K_S.gguf"),
        ("Q6_K", "m-q6_k.gguf"),
        ("Q8_0", "Q8_0/m-00001-of-00002.gguf"),
        ("m-00002-of-00002.gguf", "Q8_0/m-00001-of-00002.gguf"),
    ],
)
def test_a_tag_picks_one_model(tag, name):
    assert choose(NAMES, tag) == name


@pytest.mark.parametrize("tag", ["Q4_K", "F16", "Q4_XS", "mmproj-F16.gguf"])
def test_a_near_miss_is_no_match(tag):
    with pytest.raises(ModelError, match="Choose one of: BF16, F32, IQ4_XS, Q4_0, "):
        choose(NAMES, tag)


def test_the_default_falls_back_to_what_there_is():
    assert choose(["m-F16.gguf", "m-Q8_0.gguf", "m-Q2_K.gguf"]) == "m-Q8_0.gguf"
    assert choose(["model.gguf", "mmproj.gguf"]) == "model.gguf"


def test_with_no_usual_type_the_default_is_the_nearest_to_four_bits():
    assert choose(["m-IQ1_M.gguf", "m-UD-Q3_K_XL.gguf", "m-Q2_K.gguf"]) == "m-UD-Q3_K_XL.gguf"
    assert choose(["m-Q3_K_M.gguf", "m-Q5_K_S.gguf"]) == "m-Q5_K_S.gguf"


def test_a_publishers_own_spelling_of_a_type():
    assert choose(["m-Q3KM.gguf", "m-Q4KM.gguf"], "q4km") == "m-Q4KM.gguf"


@pytest.mark.parametrize("model", ["sloop-UD-Q3_K_XL.gguf", "Q3_K_XL/Sloop-Flash-Q3_K_XL.gguf"])
@pytest.mark.parametrize(
    "side",
    [
        *(f"{kind}-sloop-Q8_0.gguf" for kind in ("mtp", "dflash", "eagle3", "dspark", "vocoder")),
        *(f"sloop-{kind}-Q8_0.gguf" for kind in ("mtp", "MTP", "DFlash2", "draft", "LoRA")),
        "MTP/sloop-Q8_0.gguf",
        "tokenizer-sloop-Q8_0.gguf",
    ],
)
def test_a_side_file_is_chosen_only_by_its_name(model, side):
    assert choose([model, side]) == model
    with pytest.raises(ModelError, match="There is no Q8_0 file"):
        choose([model, side], "Q8_0")
    assert choose([model, side], side) == side


def test_a_model_may_be_named_after_the_head_that_it_holds():
    names = ["sloop-MTP-Q8_0.gguf", "mtp-sloop-Q4_0.gguf", "draft/sloop-DFlash-Q4_0.gguf"]
    assert choose(names) == "sloop-MTP-Q8_0.gguf"
    assert gguf_names.models(["mtp-sloop-Q4_0.gguf", "ggml-vocab-sloop.gguf"]) == []


def test_an_adapter_is_told_from_the_model_beside_it():
    assert gguf_names.adapters(["m-Q4_K_M.gguf", "m-lora-F16.gguf"], None) == ["m-lora-F16.gguf"]


def test_two_models_are_not_guessed_between():
    with pytest.raises(ModelError, match=r"Name one after a colon: a-Q8_0\.gguf, b-Q8_0\.gguf"):
        choose(["a-Q8_0.gguf", "b-Q8_0.gguf"])


@pytest.mark.parametrize(
    ("model", "others", "head"),
    [
        ("m-Q4_K_M", "mtp-m-BF16 mtp-m-Q8_0", "mtp-m-Q8_0"),
        ("m-Q4_K_M", "mtp-m-Q4_0 mtp-m-Q4_K_M", "mtp-m-Q4_K_M"),
        ("m-Q4_K_M", "mtp-m MTP/mtp-m-Q4_K_M", "mtp-m"),
        ("Q8_0/m-Q8_0", "mtp-m-Q8_0 Q8_0/mtp-m-F16 F16/mtp-m-Q8_0", "Q8_0/mtp-m-F16"),
        ("big-Q4_0", "small-Q4_0 mtp-small-Q4_0 mtp-big-F16", "mtp-big-F16"),
        ("m-Q4_0", "m-mtp-Q4_0 eagle3-m-Q4_0", None),
        ("mtp-m-Q4_0", "m-Q4_0", None),
    ],
)
def test_the_draft_head_is_the_nearest_in_folder_and_then_in_precision(model, others, head):
    names = [f"{name}.gguf" for name in (model, *others.split())]
    assert gguf_names.draft_head(names, names[0]) == (head and f"{head}.gguf")
