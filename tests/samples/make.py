"""Has an earlier corral fill a home folder, and records what it answered about its contents.

    python -m tests.samples.make CHECKOUT tests/samples/COMMIT

Run it on the last commit before a stored format changes. Never make a sample again or edit it.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

from tests.store import tiny
from tests.store.mock_hub import MockHub
from tests.support import CORRAL, environment, serve
from tests.tiny_server import bearer

SOURCE = "samples/tiny"
KEY = "the-key-of-the-samples"
ARGUMENTS = ("--cache-disk", "64MiB", "--api-key", KEY)
MODEL_MTIME_NS = 1_700_000_000 * 10**9
"""A state file depends on its model's modification time, which git does not keep."""

_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }} {{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant {% endif %}"
)
_INPUT = [
    {"role": "user", "content": "I am Zoë 🦓"},
    {"role": "assistant", "content": "Hello"},
    {"role": "user", "content": [{"type": "input_text", "text": "Who am I?"}]},
]


def set_model_times(home):
    for model in home.glob("models/*/*.gguf"):
        os.utime(model, ns=(MODEL_MTIME_NS, MODEL_MTIME_NS))


def _pull(scratch, env):
    files = tiny.QWEN2.but({"chat_template.jinja": _TEMPLATE}).write(scratch / "upload").iterdir()
    hub = MockHub()
    try:
        hub.repositories[SOURCE] = {path.name: path.read_bytes() for path in files}
        env = environment(**env, HF_ENDPOINT=hub.url, HF_HOME=str(scratch / "downloads"))
        # A record lists the paths of new downloads, so another home downloads the files first.
        for home in (str(scratch / "other"), env["CORRAL_HOME"]):
            subprocess.run([CORRAL, "pull", SOURCE], env=env | {"CORRAL_HOME": home}, check=True)
    finally:
        hub.stop()


def _use(server):
    server.http.headers.update(bearer(KEY))
    short = {"max_output_tokens": 4, "temperature": 0}
    first = server.post("/v1/responses", input=_INPUT, metadata={"topic": "names"}, **short)
    second = server.post("/v1/responses", input="Again?", previous_response_id=first["id"], **short)
    paths = [
        f"/v1/responses/{response['id']}{tail}"
        for response in (first, second)
        for tail in ("", "/input_items")
    ]
    follow_up = {"input": "Sure?", "previous_response_id": second["id"], "store": False, **short}

    prompt = list(range(40, 72))
    server.post("/completion", prompt=prompt, n_predict=0, id_slot=3)
    saved = server.post("/slots/3?action=save", filename="document")
    completion = {"prompt": [*prompt, 72], "max_tokens": 1, "temperature": 0, "logprobs": 0}
    return {
        "responses": {path: server.http.get(path).raise_for_status().json() for path in paths},
        "follow_up": {"request": follow_up, "reply": server.post("/v1/responses", **follow_up)},
        "llama-cpp-python": version("llama-cpp-python"),
        "saved": saved,
        "completion": {
            "request": completion,
            "reply": server.post("/v1/completions", **completion),
        },
    }


def make(checkout, sample):
    with tempfile.TemporaryDirectory() as scratch:
        home = Path(scratch) / "home"
        env = {"PYTHONPATH": str(checkout.absolute() / "server"), "CORRAL_HOME": str(home)}
        _pull(Path(scratch), env)
        set_model_times(home)
        with serve(SOURCE, *ARGUMENTS, env=env) as server:
            answers = _use(server)
        disposable = shutil.ignore_patterns("automatic", "*lock", "*-shm")
        shutil.copytree(home, sample / "home", ignore=disposable)
    (sample / "answers.json").write_text(json.dumps(answers, indent=1) + "\n")


if __name__ == "__main__":
    make(*map(Path, sys.argv[1:]))
