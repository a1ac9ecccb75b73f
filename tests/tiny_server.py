"""A server of tiny models, and the usual things to ask of one."""

import json
import os
from contextlib import contextmanager
from pathlib import Path

import gguf
import numpy as np

from tests.support import serve_config
from tests.tiny_models import TEMPLATE, WIDTH, write_model

ENDLESS = {"prompt": "a", "max_tokens": -1, "ignore_eos": True, "ctx_shift": True}
LAZY = {"load_on_startup": False}


def _pooled(writer):
    writer.add_pooling_type(gguf.PoolingType.LAST)


def _ranking(writer):
    writer.add_pooling_type(gguf.PoolingType.RANK)
    writer.add_sep_token_id(4)
    writer.add_tensor("cls.weight", np.eye(WIDTH, dtype=np.float32))


_KINDS = {
    "chat": ("llama", lambda _: None),
    "embed": ("llama", _pooled),
    "rerank": ("bert", _ranking),
}


def serve_tiny(folder, *arguments, models=("chat",), top="", env=None, **settings):
    """`top` is server settings in TOML, and `settings` are every model's.

    `models` may map each name to settings of its own, where `template` goes into its file.
    """
    lines = [top]
    for name in models:
        table = {"n_threads": 1, **settings, **(models[name] if isinstance(models, dict) else {})}
        architecture, extend = _KINDS.get(name, _KINDS["chat"])
        template = table.pop("template", TEMPLATE)
        (folder / name).mkdir()
        path = write_model(folder / name, architecture, extend=extend, template=template)
        table["source"] = str(path)
        lines += [f"[models.{name}]", *(f"{key} = {json.dumps(table[key])}" for key in table)]
    return serve_config(folder, "\n".join(lines), *arguments, env=env)


def with_faults(folder):
    """The environment in which a server's processes obey `pool/site/sitecustomize.py`."""
    path = [str(Path(__file__).parent / "pool" / "site"), os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(filter(None, path)), "TEST_FAULTS": str(folder)}


def bearer(key):
    return {"authorization": f"Bearer {key}"}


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
