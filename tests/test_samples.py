"""Home folders that earlier versions wrote open whole. `samples/make.py` made them."""

import json
import shutil
import sqlite3
import subprocess
import time
from contextlib import closing
from importlib.metadata import version
from pathlib import Path

import pytest

from tests.samples.make import ARGUMENTS, KEY, SOURCE, set_model_times
from tests.support import CORRAL, environment, serve
from tests.tiny_server import bearer

SAMPLES = sorted(path.parent for path in Path(__file__).parent.glob("samples/*/answers.json"))


@pytest.fixture(scope="module", params=SAMPLES, ids=lambda path: path.name)
def sample(request):
    return request.param


@pytest.fixture(scope="module")
def answers(sample):
    """What the version that wrote the sample answered."""
    return json.loads((sample / "answers.json").read_text())


@pytest.fixture(scope="module")
def env(sample, tmp_path_factory):
    """A copy of the home folder, and no hub from which the model could be fetched again."""
    home = shutil.copytree(sample / "home", tmp_path_factory.mktemp("sample") / "home")
    set_model_times(home)
    with closing(sqlite3.connect(home / "responses.sqlite3")) as database, database:
        database.execute("UPDATE responses SET stored_at = ?", [time.time()])  # They expire.
    return {"CORRAL_HOME": str(home), "HF_HUB_OFFLINE": "1"}


@pytest.fixture(scope="module")
def server(env):
    with serve(SOURCE, *ARGUMENTS, env=env) as server:
        server.http.headers.update(bearer(KEY))
        yield server


def test_the_model_is_listed(env):
    listing = subprocess.check_output([CORRAL, "list"], env=environment(**env), text=True)
    assert SOURCE in listing.split()


def test_stored_responses_are_returned_as_they_were(server, answers):
    for path, expected in answers["responses"].items():
        assert server.http.get(path).json() == expected


def test_a_stored_conversation_continues(server, answers):
    reply = server.post("/v1/responses", **answers["follow_up"]["request"])
    assert reply["usage"]["input_tokens"] == answers["follow_up"]["reply"]["usage"]["input_tokens"]


def test_a_saved_state_is_restored_and_scores_as_it_did(server, answers):
    saved, completion = answers["saved"], answers["completion"]
    restored = server.post("/slots/0?action=restore", filename=saved["filename"])
    assert restored["n_restored"] == saved["n_saved"]
    # Another llama.cpp cannot read the KV state, so it computes it again from the tokens.
    is_same_llama = answers["llama-cpp-python"] == version("llama-cpp-python")
    assert restored["n_read"] == (saved["n_written"] if is_same_llama else 0)

    reply = server.post("/v1/completions", **completion["request"])
    assert reply["usage"] == completion["reply"]["usage"]
    score, expected = (
        each["choices"][0]["logprobs"]["token_logprobs"] for each in (reply, completion["reply"])
    )
    assert score == pytest.approx(expected, abs=0.05)
