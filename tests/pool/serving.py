"""Servers of several tiny models."""

import os
from contextlib import contextmanager
from pathlib import Path

from tests.support import serve
from tests.tiny_models import write_model

ENDLESS = {"prompt": "a", "max_tokens": -1, "ignore_eos": True, "ctx_shift": True}
LAZY = "load_on_startup = false"


@contextmanager
def serve_tiny(folder, top="", *, env=None, **tables):
    """Each keyword is a model, with the lines of its table. `top` has the server's."""
    write_model(folder, "llama")
    own = 'source = "llama.gguf"\nn_threads = 1'
    text = top + "".join(f"\n[models.{name}]\n{own}\n{more}" for name, more in tables.items())
    (folder / "corral.toml").write_text(text)
    path = filter(None, [str(Path(__file__).with_name("site")), os.environ.get("PYTHONPATH")])
    variables = {
        "CORRAL_HOME": str(folder / "home"),
        "PYTHONPATH": os.pathsep.join(path),
        "TEST_FAULTS": str(folder),
    }
    with serve("--config", folder / "corral.toml", env=variables | (env or {})) as server:
        yield server


def ask(server, model, **more):
    return server.post("/v1/completions", model=model, prompt="a", max_tokens=2, **more)


def cards(server):
    return {card["id"]: card for card in server.http.get("/models").json()["data"]}


def loaded(server):
    return {name for name, card in cards(server).items() if card["status"]["value"] == "loaded"}


def states(server, model):
    return sorted(request["state"] for request in server.slots(model)["requests"])


@contextmanager
def streaming(server, model, path="/v1/completions", body=ENDLESS):
    """The rest of the lines of an endless reply that has begun."""
    with server.http.stream("POST", path, json=body | {"model": model, "stream": True}) as response:
        assert response.status_code == 200, response.read()
        lines = filter(None, response.iter_lines())
        next(lines)
        yield lines
