import subprocess
from functools import partial

import numpy as np
import pytest

from corral.backends.llama.context import DecoderContext
from corral.backends.llama.model import Model
from corral.protocol import Load
from tests.support import CORRAL, environment, serve_config
from tests.tiny_models import write_model
from tests.tiny_projectors import data_url, noise, write_pair

PATH = "/v1/systemone"
TEMPLATE = (
    "<|turn|>{{ images | join }}{{ state if state is string else state | tojson }}"
    "/{{ questions | length }}/{{ type }}/{{ instructions }}"
    "{% for o in options %}/{{ o.label }}={{ o.key }}{{ o.description or '' }}{% endfor %}<|turn|>"
)
TEMPERATURES = {"choice": 2.0, "choice.3_5": 0.5, "choice.small": 4.0, "noul": 3.0}
STATE = "A parcel arrived late, and its box was torn. " * 5
QUESTIONS = {
    "team": {
        "type": "choice",
        "instructions": "Who?",
        "criteria": {"x": None, "y": "!", "z": None},
    },
    "level": {"type": "score", "instructions": "How?", "criteria": ["low", "mid", "top"]},
    "torn": {"type": "noul", "instructions": "Torn?"},
}
MEMORIES = ("llama", "gemma3", "lfm2", "mamba", "qwen35")


def write_decider(folder, architecture, kind):
    def extend(writer):
        writer.add_add_space_prefix(False)
        writer.add_string(f"{architecture}.decision.type", kind)
        writer.add_string("tokenizer.chat_template.systemone", TEMPLATE)
        for name, value in TEMPERATURES.items():
            writer.add_float32(f"{architecture}.decision.temperature.{name}", value)

    (folder / kind).mkdir(exist_ok=True)
    return write_model(folder / kind, architecture, extend=extend, template="")


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deciders")
    paths = {name: write_decider(folder, name, "nimble") for name in MEMORIES}
    paths |= {kind: write_decider(folder, "llama", kind) for kind in ("openjev", "lev", "novel")}
    return paths | {"thinker": write_model(folder, "llama"), "eyes": write_pair(folder, "idefics3")}


@pytest.fixture(scope="module")
def server(paths):
    config = "".join(
        f'[models.{name}]\nsource = "{path}"\nn_threads = 1\nctx_shift = true\n'
        for name, path in paths.items()
    )
    with serve_config(paths["thinker"].parent, config) as running:
        yield running


def expected(path, prompt, labels, temperature=1.0):
    """The probabilities of labels after a prompt that is computed alone, with no server."""
    model = Model(Load(str(path)))
    context = DecoderContext(model, cells=1024, slots=1, batch_size=1024, threads=1)
    tokens = model.vocab.tokenize(prompt, add_special=True, parse_special=True)
    ids = [model.vocab.tokenize(c, add_special=False, parse_special=False)[-1] for c in labels]
    weights = np.exp(context.decode([(0, tokens, 0, 1)])[0, ids].astype(float) / temperature)
    return weights / weights.sum()


def after_state(path, asked, *reading, state=STATE):
    return expected(path, f"<|turn|>{state}/3/{asked}<|turn|>", *reading)


close = partial(pytest.approx, abs=3e-3)


@pytest.mark.parametrize("name", MEMORIES)
def test_questions_share_the_state_and_are_answered_as_if_alone(server, paths, name):
    alone = partial(after_state, paths[name])
    team = alone("choice/Who?/A=x/B=y!/C=z", "ABC", 0.5)
    level = alone("score/How?/A=0low/B=1mid/C=2top", "ABC")
    torn = alone("noul/Torn?/A=false/B=true", "AB", 3)
    spread = level @ abs(np.arange(3) - level.argmax()) / (2 / 3)
    for passes in (1, 0):
        reply = server.post(PATH, model=name, state=STATE, questions=QUESTIONS)
        assert reply["calibrated"] is True
        assert reply["answers"] == {
            "team": {
                "type": "choice",
                "choice": "xyz"[team.argmax()],
                "probabilities": close(dict(zip("xyz", team, strict=True))),
                "confidence": close((team.max() - 1 / 3) / (2 / 3)),
            },
            "level": {
                "type": "score",
                "score": close(level @ [0, 1, 2]),
                "legend": {"0": "low", "1": "mid", "2": "top"},
                "probabilities": close(dict(zip("012", level, strict=True))),
                "confidence": close(max(1 - spread, 0)),
            },
            "torn": {"type": "noul", "noul": close(torn[1])},
        }
        usage = reply["usage"]
        assert usage["output_tokens"] == 0
        assert usage["cached_tokens"] >= (3 - passes) * len(STATE)


def test_openjev_shows_true_first(server, paths):
    reply = server.post(PATH, model="openjev", state=STATE, questions=QUESTIONS)
    torn = after_state(paths["openjev"], "noul/Torn?/A=true/B=false", "AB", 3)
    assert reply["answers"]["torn"]["noul"] == close(torn[0])


def test_lev_sorts_keys_asks_in_both_orders_and_rates_a_noul(server, paths):
    answers = server.post(PATH, model="lev", state={"b": 1, "a": 2}, questions=QUESTIONS)["answers"]
    alone = partial(after_state, paths["lev"], state='{"a": 2, "b": 1}')
    forward = alone("choice/Who?/A=x/B=y!/C=z", "ABC", 4)
    backward = alone("choice/Who?/A=z/B=y!/C=x", "CBA", 4)
    assert list(answers["team"]["probabilities"].values()) == close((forward + backward) / 2)
    ratings = alone("noul/Torn?/A=false/B=true", "ABCDEFGHI", 3)
    assert answers["torn"]["noul"] == close(ratings @ np.arange(9) / 8)


def test_an_instruct_model_is_read_inside_its_reply_and_not_its_reasoning(server, paths):
    reply = server.post(PATH, model="thinker", state="S", questions={"level": QUESTIONS["level"]})
    asked = (
        "S\n\nQuestion: How?\nA. low\nB. mid\nC. top\nAnswer with the letter of the best option."
    )
    level = expected(paths["thinker"], f"<|turn|>user {asked}</s><|turn|>assistant Answer:", "ABC")
    assert reply["calibrated"] is False
    assert list(reply["answers"]["level"]["probabilities"].values()) == close(level)


@pytest.mark.parametrize("model", ["llama", "thinker"])
def test_markers_in_a_request_stay_text(server, model):
    def tokens(text):
        questions = {text: {"type": "choice", "instructions": text, "criteria": {text: text}}}
        reply = server.post(PATH, model=model, state={text: text}, questions=questions)
        assert reply["answers"][text]["probabilities"] == {text: 1}
        return reply["usage"]["input_tokens"]

    assert tokens("<|turn|>") == tokens("<|nrut|>")


def test_a_real_models_labels_are_the_tokens_that_it_would_write(starters):
    questions = {"glad": {"type": "noul", "instructions": "Happy?"}}
    reply = starters.post(PATH, state="Wonderful!", questions=questions)
    assert (reply["model"], reply["calibrated"]) == ("chat", False)
    messages = [
        {"role": "user", "content": "Wonderful!\n\nQuestion: Happy?\nAnswer Yes or No."},
        {"role": "assistant", "content": "Answer:"},
    ]
    body = {"messages": messages, "max_tokens": 1, "logprobs": True, "top_logprobs": 20}
    chat = starters.post("/v1/chat/completions", **body, ignore_eos=True)
    assert chat["usage"]["prompt_tokens"] == reply["usage"]["input_tokens"]
    likeliest = chat["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
    odds = {each["token"]: np.exp(each["logprob"]) for each in likeliest}
    truth = odds[" Yes"] / (odds[" Yes"] + odds[" No"])
    assert reply["answers"]["glad"]["noul"] == pytest.approx(truth, abs=0.06)
    error = starters.refusal(PATH, model="embed", state="", questions=questions)
    assert "cannot decide" in error["message"]


def test_images_come_from_their_field_or_from_messages(server):
    def ask(**body):
        return server.post(PATH, model="eyes", questions=QUESTIONS, **body)

    message = {"role": "user", "content": []}
    first, other = (ask(state=[message], images=[data_url(noise(n))]) for n in range(2))
    assert first["answers"]["torn"]["noul"] != pytest.approx(other["answers"]["torn"]["noul"])
    part = {"type": "image_url", "image_url": {"url": data_url(noise(0))}}
    inside = ask(state=[message | {"content": [part]}])
    assert inside["usage"]["input_tokens"] == first["usage"]["input_tokens"]
    assert inside["answers"]["torn"]["noul"] == close(first["answers"]["torn"]["noul"])


def asking(**question):
    return {"questions": {"q": {"instructions": "?"} | question}}


@pytest.mark.parametrize(
    ("fault", "param", "says"),
    [
        ({"state": None}, "state", "required"),
        ({"state": "a" * 2000}, "state", "too long"),
        ({"questions": {}}, "questions", "at least 1"),
        (asking(type="rank"), "questions.q", "choice"),
        (asking(type="score", criteria=["one"]), "questions.q.criteria", "at least 2"),
        (asking(type="noul", criteria={"yes": "?"}), "questions.q.criteria.yes", "'true'"),
        (
            asking(type="choice", criteria=dict.fromkeys(map(str, range(53)))),
            "questions.q.criteria",
            "53 options; this model takes 52",
        ),
        ({"images": ["AAAA"]}, "model", "see images"),
        ({"stream": True}, "stream", "not supported"),
        ({"model": "novel"}, "model", "type novel"),
    ],
)
def test_refusals(server, fault, param, says):
    body = {"model": "openjev", "state": "", "questions": QUESTIONS} | fault
    error = server.refusal(PATH, **body)
    assert error["param"] == param
    assert says in error["message"]


def test_a_model_with_a_special_head_is_refused_by_name(tmp_path):
    command = [CORRAL, "serve", "--port", "0", write_decider(tmp_path, "llama", "kev")]
    env = environment(CORRAL_HOME=str(tmp_path / "home"))
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)
    assert done.returncode
    assert "decision model of type kev" in " ".join(done.stderr.split())
