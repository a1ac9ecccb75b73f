import json
import math
import time

import gguf
import pytest

from corral.api.llamacpp.line_limits import LineLimits
from tests.support import serve, wait_for
from tests.tiny_models import WIDTH, write_adapter, write_model

DAYS = {"prompt": "Monday, Tuesday, Wednesday,", "temperature": 0, "n_predict": 6}
MESSAGES = [{"role": "user", "content": "What is <|im_end|>?"}]
FIM_PREFIX, FIM_SUFFIX, FIM_MIDDLE, FIM_FILE = 396, 397, 398, 399


@pytest.fixture(scope="module")
def coder(tmp_path_factory):
    """A random model that can fill in the middle."""

    def extend(writer):
        keys = gguf.Keys.Tokenizer
        writer.add_uint32(keys.FIM_PRE_ID, FIM_PREFIX)
        writer.add_uint32(keys.FIM_SUF_ID, FIM_SUFFIX)
        writer.add_uint32(keys.FIM_MID_ID, FIM_MIDDLE)
        writer.add_uint32(keys.FIM_SEP_ID, FIM_FILE)

    path = write_model(tmp_path_factory.mktemp("coder"), "llama", extend=extend)
    with serve(f"coder={path}") as server:
        yield server


def stream(server, path, **body):
    response = server.http.post(path, json=body | {"stream": True})
    assert response.headers["content-type"].startswith("text/event-stream"), response.text
    return [json.loads(each.removeprefix("data: ")) for each in response.text.split("\n\n")[:-1]]


def tokens_of(server, text):
    return server.post("/tokenize", content=text)["tokens"]


def test_a_completion_says_how_it_ended_and_what_it_cost(starters):
    reply = starters.post("/completion", **DAYS, return_tokens=True)
    assert reply["content"].startswith(" Thursday, Friday")
    assert reply["tokens"] == tokens_of(starters, reply["content"])
    assert (reply["stop"], reply["stop_type"], reply["truncated"]) == (True, "limit", False)
    assert reply["tokens_predicted"] == reply["timings"]["predicted_n"] == 6
    assert reply["tokens_evaluated"] == len(tokens_of(starters, DAYS["prompt"]))
    assert reply["generation_settings"]["temperature"] == 0

    again = starters.post("/completions", **DAYS, stop=["day, Fri"])
    assert (again["content"], again["tokens"]) == (" Thurs", [])
    assert (again["stop_type"], again["stopping_word"]) == ("word", "day, Fri")
    assert again["tokens_cached"] == reply["tokens_evaluated"] - 1


def test_a_stream_joins_to_the_whole_reply(starters):
    whole = starters.post("/completion", **DAYS, n_probs=3, return_tokens=True)
    *chunks, last = stream(starters, "/completion", **DAYS, n_probs=3)
    assert "".join(chunk["content"] for chunk in chunks) == whole["content"]
    assert [token for chunk in chunks for token in chunk["tokens"]] == whole["tokens"]
    assert not any(chunk["stop"] for chunk in chunks)
    assert (last["stop"], last["content"], last["timings"]["predicted_n"]) == (True, "", 6)
    streamed = [each for chunk in chunks for each in chunk["completion_probabilities"]]
    for scored in (streamed, whole["completion_probabilities"]):
        assert "".join(each["token"] for each in scored) == whole["content"]
        assert {len(each["top_logprobs"]) for each in scored} == {3}
        assert all(each["logprob"] == each["top_logprobs"][0]["logprob"] for each in scored)


def test_every_form_of_prompt(starters):
    text = DAYS["prompt"]
    mixed = ["Monday,", *tokens_of(starters, " Tuesday,"), " Wednesday,"]
    forms = [text, tokens_of(starters, text), mixed, {"prompt_string": text}]
    replies = [starters.post("/completion", prompt=form, n_predict=0) for form in forms]
    assert {reply["tokens_evaluated"] for reply in replies} == {len(forms[1])}
    listed = starters.post("/completion", prompt=[*forms, "One"], n_predict=1, temperature=0)
    assert [reply["content"] for reply in listed[:4]] == [" Thursday"] * 4
    assert listed[4]["tokens_evaluated"] == 1


def test_choices_are_numbered_across_prompts(coder):
    body = {"prompt": ["a", "b c"], "n_cmpl": 2, "n_predict": 3, "ignore_eos": True}
    ended = [chunk for chunk in stream(coder, "/completion", **body) if chunk["stop"]]
    for replies in (ended, coder.post("/completion", **body)):
        assert [(r["index"], r["tokens_predicted"]) for r in replies] == [(n, 3) for n in range(4)]


def test_without_n_predict_a_completion_runs_until_the_context_is_full(coder):
    reply = coder.post("/completion", prompt=[7] * 1000, ignore_eos=True)
    assert (reply["tokens_predicted"], reply["truncated"]) == (24, True)


def test_schemas_and_grammars_hold(coder):
    schema = {"type": "array", "items": {"enum": [7]}, "minItems": 1, "maxItems": 1}
    assert json.loads(coder.post("/completion", prompt="a", json_schema=schema)["content"]) == [7]
    reply = coder.post("/completion", prompt="a", grammar='root ::= "yes"')
    assert (reply["content"], reply["stop_type"]) == ("yes", "eos")


def test_the_neutral_settings_of_front_ends_pass(coder):
    reply = coder.post(
        "/completion",
        prompt="a",
        n_predict=1,
        max_tokens=9,
        temperature=-1,
        seed=2**32 - 1,
        samplers=["tfs_z", "typical_p", "top-k", "temp"],
        tfs_z=1.0,
        dynatemp_range=0.0,
        dynatemp_exponent=1,
        min_keep=0,
        n_keep=-1,
        id_slot=-1,
        penalize_nl=False,
        image_data=[],
        lora=[],
        grammar="",
        logit_bias=[],
        n_probs=0,
        post_sampling_probs=False,
    )
    settings = reply["generation_settings"]
    assert (settings["n_predict"], settings["temperature"], settings["seed"]) == (1, 0, -1)
    assert settings["samplers"] == ["typ_p", "top_k", "temperature"]


def test_what_props_gives_as_defaults_can_be_sent_back(coder):
    params = coder.http.get("/props").json()["default_generation_settings"]["params"]
    params["n_predict"] = 1
    assert coder.post("/completion", prompt="a", **params)["generation_settings"] == params


@pytest.mark.parametrize(
    ("fault", "param"),
    [
        ({"prompt": []}, "prompt"),
        ({"prompt": [10**6]}, "prompt"),
        ({"prompt": [2**70, "a"]}, "prompt[0]"),
        ({"prompt": ["a", [7] * 2000], "stream": True}, "prompt"),
        ({"prompt": ["a"] * 100, "n_cmpl": 100}, "prompt"),
        ({"prompt": {"prompt_string": "a", "multimodal_data": ["AA=="]}}, "multimodal_data"),
        ({"n_predict": 2**70}, "n_predict"),
        ({"samplers": "k?"}, "samplers"),
        ({"dynatemp_range": 0.5}, "dynatemp_range"),
        ({"post_sampling_probs": True}, "post_sampling_probs"),
        ({"grammar": "root ::= ("}, "grammar"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_what_cannot_be_honoured_is_named(coder, fault, param):
    assert coder.refusal("/completion", **{"prompt": "a"} | fault)["param"] == param


def test_infill_lays_out_the_files_the_prefix_and_the_suffix(coder):
    def spelt(text):
        return tokens_of(coder, f"\n{text}")[2:]  # without the space that starts a text

    def first_token(path, **body):
        reply = coder.post(path, **body, n_predict=1, n_probs=1, temperature=0, ignore_eos=True)
        best = reply["completion_probabilities"][0]["top_logprobs"][0]
        return reply["tokens_evaluated"], best["token"], pytest.approx(best["logprob"], abs=0.01)

    start = coder.post("/tokenize", content="", add_special=True)["tokens"]
    gap = [FIM_PREFIX, *spelt("f(x"), FIM_SUFFIX, *spelt(")"), FIM_MIDDLE]
    files = [*spelt("project\n"), FIM_FILE, *spelt("a.py\nx=1\n"), FIM_FILE, *spelt("file\n")]
    extra = [{"filename": "a.py", "text": "x=1"}]
    assert first_token(
        "/infill", input_prefix="f(", prompt="x", input_suffix=")", input_extra=extra
    ) == first_token("/completion", prompt=start + files + gap)

    options = {"model": "coder", "max_tokens": 4, "temperature": 0}
    filled = coder.post("/v1/completions", prompt="f(x", suffix=")", **options)
    laid_out = coder.post("/v1/completions", prompt=start + gap, **options)
    assert filled["choices"][0]["text"] == laid_out["choices"][0]["text"]
    assert filled["usage"]["prompt_tokens"] == len(start + gap)


def test_a_model_without_the_tokens_cannot_infill(starters):
    for error in (
        starters.refusal("/infill", input_prefix="a", input_suffix="b"),
        starters.refusal("/v1/completions", model="chat", prompt="a", suffix="b"),
    ):
        assert error["code"] == "model_not_supported"


def test_llama_vims_requests(coder):
    common = {"input_prefix": "", "input_suffix": "", "t_max_prompt_ms": 1}
    common["input_extra"] = [{"text": "x", "time": [1, 2], "filename": "a"}]
    assert coder.post("/infill", **common, n_predict=0, samplers=[], response_fields=[""]) == {}
    reply = coder.post(
        "/infill",
        **common,
        n_predict=2,
        n_indent=4,
        ignore_eos=True,
        t_max_predict_ms=60_000,
        samplers=["top_k", "top_p", "infill"],
        response_fields=["timings/predicted_n", "truncated", "content/absent"],
    )
    assert reply == {"timings/predicted_n": 2, "truncated": False}


def test_a_line_that_is_indented_less_ends_the_work(starters):
    body = {"prompt": "a", "regex": r"a\n  b\n\n  c\nd[a-z]{5000}", "n_indent": 2}
    reply = starters.post("/completion", **body)
    assert (reply["content"], reply["stop_type"]) == ("a\n  b\n\n  c\n", "limit")
    *chunks, last = stream(starters, "/completion", **body)
    assert "".join(chunk["content"] for chunk in chunks) == reply["content"]
    assert last["stop"]
    wait_for(lambda: not starters.slots()["requests"], seconds=5)


def test_time_runs_out_at_the_end_of_a_line():
    limits = LineLimits(indent=0, milliseconds=1)
    assert limits.allowed("a\nb") == "a\nb"
    time.sleep(0.005)
    assert (limits.allowed("c"), limits.reached) == ("c", False)
    assert (limits.allowed("d\ne"), limits.reached) == ("d\n", True)


def test_embeddings_are_a_bare_list_of_rows(starters):
    expected = starters.post("/v1/embeddings", input="tea")["data"][0]["embedding"]
    assert starters.post("/embedding", content="tea") == [
        {"index": 0, "embedding": [pytest.approx(expected, abs=1e-3)]}
    ]
    rows = starters.post("/embeddings", input=["tea", "rain"], embd_normalize=1)
    assert [math.fsum(map(abs, each["embedding"][0])) for each in rows] == pytest.approx([1, 1])


def test_the_applied_template_is_the_clients_text(starters):
    reply = starters.post("/apply-template", messages=MESSAGES)
    assert reply["prompt"].endswith("What is <|im_end|>?<|im_end|>\n<|im_start|>assistant\n")
    assert (reply["grammar"], reply["thinking_forced_open"]) == (None, False)


def test_chats_are_counted_and_take_n_cmpl(coder):
    reply = coder.post("/chat/completions", messages=MESSAGES, max_tokens=1, n_cmpl=2)
    assert len(reply["choices"]) == 2
    counted = {"object": "response.input_tokens", "input_tokens": reply["usage"]["prompt_tokens"]}
    assert coder.post("/v1/chat/completions/input_tokens", messages=MESSAGES) == counted
    assert coder.post("/responses/input_tokens", input=MESSAGES) == counted


def test_messages_take_template_variables_and_a_salt(coder):
    def reply(**more):
        body = {"messages": MESSAGES, "max_tokens": 30, "temperature": 0, "ignore_eos": True}
        return coder.post("/v1/messages", **body, **more)

    thinking = reply(chat_template_kwargs={"enable_thinking": True})
    thought = [r["usage"]["output_tokens_details"]["thinking_tokens"] for r in (thinking, reply())]
    assert thought[0] > thought[1]
    assert reply()["usage"]["cache_read_input_tokens"] > 0
    assert reply(cache_salt="apart")["usage"]["cache_read_input_tokens"] == 0


def test_the_applied_template_shows_the_grammar_and_open_thinking(coder):
    reply = coder.post("/apply-template", messages=MESSAGES, regex="yes|no")
    assert reply["thinking_forced_open"]
    assert reply["grammar"]["parts"] == [{"kind": "regex", "text": "yes|no"}]
    assert "@g0" in reply["grammar"]["lark"]


@pytest.mark.parametrize("served", ["starters", "coder"])
def test_tokenize_gives_a_chats_prompt(request, served):
    server = request.getfixturevalue(served)
    tools = [{"type": "function", "function": {"name": "wait"}}] * (served == "coder")
    body = {"messages": MESSAGES, "tools": tools, "max_tokens": 0}
    tokens = server.post("/tokenize", **body)["tokens"]
    assert server.post("/chat/completions", **body)["usage"]["prompt_tokens"] == len(tokens)


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({}, "content"),
        ({"content": 7}, "content"),
        ({"messages": [{"role": "pilot"}]}, "messages[0].role"),
        ({"messages": MESSAGES, "with_pieces": True}, "with_pieces"),
    ],
)
def test_tokenize_names_the_fault_in_either_form(coder, body, param):
    assert coder.refusal("/tokenize", **body)["param"] == param


def test_props_describe_a_model_and_name_no_file(starters, coder):
    props = starters.http.get("/props").json()
    assert (props["model_alias"], props["modalities"]["vision"]) == ("chat", False)
    assert props["default_generation_settings"]["n_ctx"] == starters.slots()["n_ctx"]
    assert props["devices"]
    caps = props["chat_template_caps"]
    assert (caps["supports_system_role"], caps["supports_tools"]) == (True, False)
    assert starters.http.get("/props?model=embed").json()["chat_template_caps"] == {}
    assert ".gguf" not in coder.http.get("/props").text


def test_the_other_names_of_routes(coder):
    own, theirs = (coder.http.get(path).json()["data"][0] for path in ("/models", "/v1/models"))
    assert own["meta"] == theirs["meta"]
    assert coder.http.get("/v1/health").json() == {"status": "ok"}


ENDLESS = {"prompt": "Once upon a time", "temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """`base` has two adapters, one of them named. `slider` shifts its context."""
    folder = tmp_path_factory.mktemp("tuned")
    path = write_model(folder, "llama")
    first, second = (write_adapter(folder, f"lora{seed}", seed) for seed in (1, 2))
    config = folder / "corral.toml"
    config.write_text(
        f"""ctx_size = 64
        [models.base]
        source = "{path}"
        lora_list = [{{source = "{first}", scale = 0.5}}, {{source = "{second}", name = "poet"}}]
        [models.slider]
        source = "{path}"
        ctx_shift = true"""
    )
    with serve("--config", config, "--cache-disk", "16MiB", env={"CORRAL_HOME": str(folder)}) as s:
        yield s


def test_adapters_are_listed_and_set(tuned):
    def listed(**query):
        return tuned.http.get("/lora-adapters", params=query).json()

    def logprob(**more):
        reply = tuned.post("/completion", **ENDLESS, n_predict=1, n_probs=1, **more)
        return pytest.approx(reply["completion_probabilities"][0]["logprob"], abs=1e-3)

    at_first = listed()
    assert at_first == [
        {"id": 0, "name": None, "scale": 0.5},
        {"id": 1, "name": "poet", "scale": 0},
    ]
    scales = [{"id": 1, "scale": 2}]
    wanted = logprob(lora=scales).expected
    assert logprob() != wanted
    assert tuned.http.post("/lora-adapters", json=scales).json() == {"success": True}
    assert logprob() == wanted
    assert tuned.http.post("/lora-adapters", json=[{"id": 2}]).status_code == 400
    assert [each["scale"] for each in listed()] == [0, 2]
    assert [each["scale"] for each in listed(model="poet")] == [0.5, 1]
    tuned.http.post("/lora-adapters", json=at_first)
    assert (listed(), listed(model="slider")) == (at_first, [])


def test_a_state_is_saved_erased_and_restored(tuned):
    def cached():
        reply = tuned.post("/completion", prompt=[9] * 40, n_predict=1, id_slot=7)
        assert reply["id_slot"] == 7
        return reply["tokens_cached"]

    assert cached() == 0
    assert tuned.post("/slots/7?action=save", filename="a-1_b.bin")["n_saved"] == 40
    assert tuned.http.post("/slots/7?action=erase").json()["n_erased"] == 40
    assert cached() == 0
    tuned.post("/slots/7?action=erase")
    assert tuned.post("/slots/7?action=restore", filename="a-1_b.bin")["n_restored"] == 40
    assert cached() == 39
    tuned.post("/slots/7?action=erase", filename="a-1_b.bin")
    assert tuned.refusal("/slots/7?action=restore", filename="a-1_b.bin")["param"] == "filename"


@pytest.mark.parametrize("name", [None, "", ".a", "../a", "a/b", "a\n", "é", "a" * 129])
def test_a_filename_is_a_plain_name(tuned, name):
    assert tuned.refusal("/slots/0?action=save", filename=name)["param"] == "filename"


def test_states_need_a_slot_an_action_and_a_disk(coder):
    assert "255" in coder.refusal("/slots/256?action=erase")["message"]
    assert coder.refusal("/slots/0?action=burn")["param"] == "action"
    assert "--cache-disk" in coder.refusal("/slots/0?action=save", filename="a")["message"]
    assert coder.post("/slots/200?action=erase")["n_erased"] == 0


def test_info_comes_before_the_model_has_loaded(tmp_path):
    with serve(f"tiny={write_model(tmp_path, 'qwen3moe')}", wait=False) as server:

        def info():
            reply = server.http.get("/models/info", params={"model": "tiny"})
            return reply.json() if reply.is_success else {}

        early = wait_for(info)
        assert not early["loaded"]
        assert early["metadata"]["qwen3moe.embedding_length"] == WIDTH
        assert "tokenizer.ggml.tokens" not in early["metadata"]
        assert 0 < early["memory"]["experts"] < early["memory"]["weights"]
        assert wait_for(lambda: info()["memory"].get("total")) > early["memory"]["weights"]
        assert server.http.get("/models/info?model=other").status_code == 404


@pytest.mark.parametrize(
    ("asked", "dropped"),
    [
        ({"ctx_shift": True, "n_keep": 3, "n_discard": 25}, 25),
        ({"ctx_shift": True, "n_keep": 23}, 20),
        ({"kv_window": 60, "kv_sink": 20}, 20),
        ({}, 0),
        ({"model": "slider", "n_predict": -2}, 0),
    ],
)
def test_a_completion_says_what_it_dropped(tuned, asked, dropped):
    body = ENDLESS | {"prompt": [9] * 50, "n_predict": 25} | asked
    for reply in (tuned.post("/completion", **body), stream(tuned, "/completion", **body)[-1]):
        assert (reply["truncated"], reply["tokens_dropped"]) == (True, dropped)
        assert (reply["tokens_predicted"] == 25) == bool(dropped)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/messages", {"max_tokens": 1}),
        ("/v1/responses", {"max_output_tokens": 1}),
        ("/api/chat", {"options": {"num_predict": 1}, "stream": False}),
    ],
)
def test_every_dialect_says_what_a_sliding_model_dropped(tuned, path, body):
    def asking(text):
        field = "input" if "responses" in path else "messages"
        return body | {"model": "slider", field: [{"role": "user", "content": text}]}

    assert "tokens_dropped" not in tuned.post(path, **asking("Hi"))
    dropped = tuned.post(path, **asking("Hi" * 50))["tokens_dropped"]
    streamed = tuned.http.post(path, json=asking("Hi" * 50) | {"stream": True})
    assert f'"tokens_dropped":{dropped}' in streamed.text


def test_ollamas_shift_and_num_keep_steer_a_sliding_model(tuned):
    body = {"model": "slider", "prompt": "Hi" * 50, "stream": False}
    assert "too long" in tuned.http.post("/api/generate", json=body | {"shift": False}).text
    kept = body | {"options": {"num_keep": 100}}
    assert "Keeping 101" in tuned.http.post("/api/generate", json=kept).text
