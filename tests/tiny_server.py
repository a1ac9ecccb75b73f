"""A server of tiny models, one of each kind."""

import json

import gguf
import numpy as np

from tests.support import serve_config
from tests.tiny_models import TEMPLATE, WIDTH, write_model

ENDLESS = {"prompt": "a", "max_tokens": -1, "ignore_eos": True, "ctx_shift": True}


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


def serve_tiny(folder, *arguments, models=("chat",), top="", **settings):
    """`top` is server settings in TOML. `models` may map each name to a chat template."""
    lines = [top]
    for name in models:
        architecture, extend = _KINDS.get(name, _KINDS["chat"])
        template = models[name] if isinstance(models, dict) else None
        (folder / name).mkdir()
        path = write_model(
            folder / name, architecture, extend=extend, template=template or TEMPLATE
        )
        table = {"source": str(path), "n_threads": 1, **settings}
        lines += [f"[models.{name}]", *(f"{key} = {json.dumps(table[key])}" for key in table)]
    return serve_config(folder, "\n".join(lines), *arguments)


def bearer(key):
    return {"authorization": f"Bearer {key}"}
