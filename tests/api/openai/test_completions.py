import pytest

PATH = "/v1/completions"

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # as the SDK calls this route


@pytest.fixture
def create(starters):
    def create(prompt, **options):
        return starters.openai.completions.create(
            model="chat", prompt=prompt, temperature=0, **options
        )

    return create


def test_the_default_limit_is_openais(create):
    reply = create("Once upon a time")
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (16, "length")


def test_token_ids_and_lists_give_the_same_text(starters, create):
    prompts = ["The capital of France is", "One, two, three,"]
    ids = [starters.post("/tokenize", content=prompt)["tokens"] for prompt in prompts]
    assert create(ids[0], max_tokens=1).choices[0].text == " Paris"
    for given in (prompts, ids):
        reply = create(given, max_tokens=1, n=2)
        assert [choice.text for choice in reply.choices] == [" Paris", " Paris", " four", " four"]
        assert [choice.index for choice in reply.choices] == [0, 1, 2, 3]
        assert reply.usage.prompt_tokens == len(ids[0] + ids[1])


def test_echo_scores_each_token_at_its_own_position(create):
    create("Snow is white")  # A cached prompt must be scored all the same.
    (choice,) = create("Snow is white", echo=True, logprobs=2, max_tokens=1).choices
    scores = choice.logprobs
    assert scores.tokens[:3] == ["Snow", " is", " white"]
    assert "".join(scores.tokens) == choice.text
    assert scores.text_offset == [0, 4, 7, 13]
    assert [value is None for value in scores.token_logprobs] == [True, False, False, False]
    assert scores.top_logprobs[0] is None
    for at in range(1, 4):
        predicted = create(choice.text[: scores.text_offset[at]], logprobs=2, max_tokens=1)
        top = scores.top_logprobs[at]
        assert top[scores.tokens[at]] == scores.token_logprobs[at]
        best = predicted.choices[0].logprobs
        assert top[best.tokens[0]] == pytest.approx(best.token_logprobs[0], abs=0.15)


def test_a_long_prompt_is_scored_whole_with_nothing_generated(create):
    prompt = "é🧭 and so on, " * 100
    reply = create(prompt, echo=True, logprobs=1, max_tokens=0)
    scores = reply.choices[0].logprobs
    assert (reply.choices[0].text, reply.usage.completion_tokens) == (prompt, 0)
    assert len(scores.token_logprobs) == reply.usage.prompt_tokens > 600
    assert scores.text_offset == sorted(scores.text_offset)
    assert prompt[scores.text_offset[-1] :] == scores.tokens[-1]
    assert max(scores.token_logprobs[-20:-1]) > -0.01


def test_a_stream_joins_to_the_whole_reply(create):
    options = {"echo": True, "logprobs": 1, "max_tokens": 8, "stop": " six"}
    (whole,) = create("One, two, three,", **options).choices
    parts = [chunk.choices[0] for chunk in create("One, two, three,", stream=True, **options)]
    assert "".join(part.text for part in parts) == whole.text == "One, two, three, four, five,"
    assert [token for part in parts for token in part.logprobs.tokens] == whole.logprobs.tokens
    assert parts[-1].finish_reason == "stop"


def test_characters_split_over_tokens_arrive_whole(starters, create):
    size = len(starters.post("/tokenize", content="ᚠ🧭")["tokens"])
    assert size > 3
    parts = [chunk.choices[0].text for chunk in create("ᚠ🧭" * 12, max_tokens=size, stream=True)]
    assert parts == ["ᚠ", "🧭"]


def test_a_raw_prompt_may_hold_control_tokens(create):
    assert create("<|im_start|>", max_tokens=0).usage.prompt_tokens == 1


def test_an_empty_prompt_starts_a_document(create):
    assert create("", max_tokens=3).usage.prompt_tokens == 1


def test_one_overlong_prompt_refuses_the_list(starters):
    error = starters.refusal(PATH, prompt=[[1], [1] * 8192], stream=True)
    assert (error["code"], error["param"]) == ("context_length_exceeded", "prompt")
