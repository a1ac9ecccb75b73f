import base64
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest

PATH = "/v1/embeddings"
CAT_FOR_OPENAI = [791, 8415, 374, 389, 279, 2007]
"""What LangChain sends for "The cat is on the table". MiniLM has a token for each of these."""


@pytest.fixture
def embed(starters):
    def embed(texts, **options):
        data = starters.post(PATH, input=texts, **options)["data"]
        assert [item["index"] for item in data] == list(range(len(data)))
        return np.array([item["embedding"] for item in data])

    return embed


def test_the_sdk_gets_vectors_that_carry_meaning(starters):
    texts = ["A cat sat on the mat", "The kitten lay on a rug", "Interest rates rose"]
    reply = starters.openai.embeddings.create(model="embed", input=texts)
    cat, kitten, rates = (np.array(item.embedding) for item in reply.data)
    assert cat @ kitten > 0.5 > 0.2 > cat @ rates
    assert reply.usage.prompt_tokens == 8 + 8 + 5


def test_base64_is_the_same_unit_vector_as_floats(starters, embed):
    (item,) = starters.post(PATH, input="tea", encoding_format="base64")["data"]
    vector = np.frombuffer(base64.b64decode(item["embedding"]), "<f4")
    assert vector.tolist() == embed("tea")[0].tolist()
    assert np.linalg.norm(vector) == pytest.approx(1)


def test_dimensions_keeps_the_leading_values_as_a_unit_vector(embed):
    leading = embed("tea")[0, :16]
    assert embed("tea", dimensions=16)[0] == pytest.approx(
        leading / np.linalg.norm(leading), abs=1e-6
    )


def test_every_norm(embed):
    raw = embed("tea", embd_normalize=-1)[0]
    assert np.linalg.norm(raw) > 2
    assert embed("tea", embd_normalize=0)[0] == pytest.approx(
        raw / abs(raw).max() * 32760, rel=1e-5
    )
    for p in (1, 2, 3, 64):
        assert embed("tea", embd_normalize=p)[0] == pytest.approx(
            raw / np.linalg.norm(raw, p), rel=1e-4
        )


@pytest.mark.parametrize("add_special", [False, True])
def test_the_models_own_token_ids_embed_as_their_text_does(starters, embed, add_special):
    tokenized = starters.post("/tokenize", model="embed", content="tea", add_special=add_special)
    ids, expected = tokenized["tokens"], embed("tea").tolist()
    assert embed(ids, own_token_ids=True).tolist() == expected
    assert embed([ids] * 2, own_token_ids=True).shape == (2, 384)
    assert starters.post("/embedding", content=ids)[0]["embedding"] == expected


@pytest.mark.parametrize("ids", [CAT_FOR_OPENAI, [CAT_FOR_OPENAI], [[100_257]], [[101, 5, 102]]])
def test_ids_that_may_be_another_tokenizers_are_refused_with_the_cure(starters, ids):
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False") as caught:
        starters.openai.embeddings.create(model="embed", input=ids)
    assert (caught.value.code, caught.value.param) == ("foreign_token_ids", "input")
    assert "own_token_ids" in caught.value.message


def test_own_ids_must_be_in_the_vocabulary(starters):
    error = starters.refusal(PATH, input=[100_257], own_token_ids=True)
    assert "not in this model's vocabulary" in error["message"]


def test_jinas_and_voyages_fields(starters, embed):
    assert embed("tea", output_dimension=16).tolist() == embed("tea", dimensions=16).tolist()
    assert embed("tea", normalized=False).tolist() == embed("tea", embd_normalize=-1).tolist()
    assert embed("tea", embedding_type="base64") == embed("tea", encoding_format="base64")
    for field, value in [("late_chunking", True), ("output_dtype", "int8")]:
        assert starters.refusal(PATH, input="tea", **{field: value})["param"] == field


@pytest.mark.parametrize("asked", [{"truncate": True}, {"truncation": True}, {"truncate": "END"}])
def test_a_long_input_is_cut_if_the_client_asks(embed, asked):
    assert embed("tea " * 510 + "war " * 99_999, **asked).tolist() == embed("tea " * 510).tolist()


def test_text_far_behind_blanks_is_read_or_else_refused(starters, embed):
    assert embed("green" + " " * 200_000 + "tea").tolist() == embed("green tea").tolist()
    error = starters.refusal(PATH, input="green" + " " * 2**20 + "tea")
    assert "over 1048576 bytes" in error["message"]


def test_a_vector_does_not_depend_on_its_neighbours(embed):
    texts = [f"passage {n} " + "about rivers and hills " * (n * 7 % 40) for n in range(24)]
    with ThreadPoolExecutor(4) as pool:
        together = np.vstack(list(pool.map(embed, [texts[at : at + 6] for at in range(0, 24, 6)])))
    alone = np.vstack([embed(text) for text in texts])
    assert (together * alone).sum(axis=1).min() > 0.9999


def test_more_inputs_than_a_pack_has_slots(embed):
    vectors = embed(["a", "b"] * 200)
    assert (vectors[::2] @ vectors[0]).min() > 0.9999 > (vectors[1::2] @ vectors[0]).max()


def test_an_input_at_the_limit_is_embedded_whole_and_one_over_it_is_refused(starters, embed):
    start = "word " * 500
    assert starters.post(PATH, input=start + "tea " * 10)["usage"]["prompt_tokens"] == 512
    assert embed(start + "tea " * 10)[0] @ embed(start + "war " * 10)[0] < 0.999
    error = starters.refusal(PATH, input=["tea", start + "tea " * 11])
    assert (error["code"], error["param"]) == ("context_length_exceeded", "input")
    assert "Input 1 has 513 tokens" in error["message"]


def test_control_tokens_in_an_input_stay_text(starters):
    assert starters.post(PATH, input="[SEP]")["usage"]["prompt_tokens"] == 5
