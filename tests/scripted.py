"""A model that says whatever it is given to say, through the real grammar, sampler and parser.

It is a GPT-2 whose token embeddings and layers are zero, so its output depends on the position
alone, and each position's embedding selects one token. A reply is played by a prompt that ends
where that reply begins. Its second choice is always to stop.
"""

import json
import re
from contextlib import contextmanager

import gguf
import numpy as np

from tests.support import serve_config
from tests.tiny_models import add_vocabulary, finish

WIDTH = 128
FIRST_REPLY = 2048
"""The position of the first reply, and so the most tokens that a prompt may have."""


def write_scripted(path, template, replies, markers=(), text_markers=()):
    """`replies` maps the length of a prompt, in tokens, to the text that follows it."""
    writer = gguf.GGUFWriter(path, "gpt2")
    tokens = add_vocabulary(writer, 0, markers, text_markers)
    spelt = {at: _tokenize(reply, tokens) for at, reply in replies.items()}
    context = max(at + len(reply) for at, reply in spelt.items()) + 256
    writer.add_context_length(context)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_block_count(1)
    writer.add_head_count(2)
    writer.add_layer_norm_eps(1e-5)
    writer.add_chat_template(template)

    codes = np.random.default_rng(0).choice([-1.0, 1.0], (len(tokens), WIDTH))
    chosen = np.full(context, stop := tokens.index("</s>"))
    for at, reply in spelt.items():
        chosen[at - 1 : at - 1 + len(reply)] = reply
    tensors = {
        "token_embd.weight": np.zeros_like(codes),
        "position_embd.weight": codes[chosen] + 0.6 * codes[stop],
        "output.weight": codes,
    }
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        tensors |= {f"{name}.weight": np.ones(WIDTH), f"{name}.bias": np.zeros(WIDTH)}
    for name, rows in {"attn_qkv": 3, "attn_output": 1, "ffn_up": 1, "ffn_down": 1}.items():
        tensors[f"blk.0.{name}.weight"] = np.zeros((rows * WIDTH, WIDTH))
        tensors[f"blk.0.{name}.bias"] = np.zeros(rows * WIDTH)
    for name, values in tensors.items():
        writer.add_tensor(name, values.astype(np.float32))
    return finish(writer, path)


def _tokenize(text, tokens):
    ids = {token: at for at, token in enumerate(tokens)}
    markers = sorted((t for t in tokens if len(t) > 1 and "0x" not in t), key=len, reverse=True)
    spelt = []
    for piece in re.findall("|".join([*map(re.escape, markers), "."]), text, re.DOTALL):
        whole = ids.get(piece.replace(" ", "▁"))
        spelt += [ids[f"<0x{byte:02X}>"] for byte in piece.encode()] if whole is None else [whole]
    return spelt


class Stage:
    """A server of scripted models, each of which knows several replies."""

    def __init__(self, server, positions):
        self.server = server
        self._positions = positions

    def cue(self, model, reply, **chat):
        """The user's words with which a chat that has these other fields gets the reply."""
        messages = [{"role": "user", "content": "x"}]
        length = len(
            self.server.post("/tokenize", model=model, messages=messages, **chat)["tokens"]
        )
        return "x" * (1 + self._positions[model][reply] - length)

    def body(self, model, reply, **chat):
        """A request for chat completions that gets the reply."""
        messages = [{"role": "user", "content": self.cue(model, reply, **chat)}]
        return {"model": model, "messages": messages, "temperature": 0, **chat}


@contextmanager
def serve_scripted(folder, models):
    """`models` maps a name to `write_scripted`'s arguments, with a list for `replies`."""
    lines, positions = [], {}
    for name, model in models.items():
        positions[name], at = {}, FIRST_REPLY
        for reply in model["replies"]:
            positions[name][reply] = at
            at += len(reply.encode()) + 8
        replies = {at: reply for reply, at in positions[name].items()}
        path = write_scripted(folder / f"{name}.gguf", **model | {"replies": replies})
        lines += [f"[models.{name}]", f"source = {json.dumps(str(path))}", "n_threads = 1"]
    with serve_config(folder, "\n".join(lines)) as server:
        yield Stage(server, positions)
