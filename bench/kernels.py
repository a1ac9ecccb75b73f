"""Time single calls into a model, and measure their error, with corral's kernels and llama.cpp's.

python -m bench.kernels calls FILE     milliseconds for a call, by its tokens
python -m bench.kernels experts        the same for a generated mixture of experts
python -m bench.kernels error FILE     the KL divergence of each weight type
"""

import argparse
import tempfile
import time
from pathlib import Path

import gguf
import numpy as np

from bench.texts import Texts
from corral.backends.kernels.weight_types import WEIGHT_TYPES
from corral.backends.llama.ggml import type_number
from corral.backends.llama.graph import stored_as
from corral.backends.llama.tensors import Table
from corral.config.settings import load_settings
from corral.modelinfo.model_file import ModelFile
from corral.protocol import Load
from corral.worker.load.loaded import LoadedModel

_CALL_TOKENS = (1, 2, 4, 8, 16, 32, 64, 256)
_EARLIER_TOKENS, _SCORED_TOKENS = 64, 512
_ROUNDS = 5


def load(path, **settings):
    folder = str(load_settings([], {}, None).home / "kernels")
    loaded = LoadedModel(ModelFile(Load(str(path), kernel_folder=folder, **settings)), id)
    return loaded.decoder(loaded.options, cells=1024, slots=1, batch_size=_SCORED_TOKENS)


def _time_call(context, tokens):
    context.truncate(0, _EARLIER_TOKENS)
    started = time.perf_counter()
    context.decode([(0, tokens, _EARLIER_TOKENS, 1)])
    return time.perf_counter() - started


def time_calls(path):
    contexts = {"llama.cpp": load(path, cpu_kernels=False), "corral": load(path)}
    random, timings = np.random.default_rng(0), {name: {} for name in contexts}
    for context in contexts.values():
        context.decode([(0, range(_EARLIER_TOKENS), 0, 1)])
    for size in _CALL_TOKENS * _ROUNDS:
        # The first call of a size builds its graph. The second has other tokens, and experts.
        both = random.integers(context.model.vocab.size, size=(2, size))
        for name, context in contexts.items():
            seconds = [_time_call(context, tokens) for tokens in both]
            timings[name].setdefault(size, []).append(seconds[1])
    print("| Tokens |", " | ".join(map(str, _CALL_TOKENS)), "|")
    for name, sizes in timings.items():
        print(f"| {name} |", " | ".join(f"{1e3 * np.median(s):.1f}" for s in sizes.values()), "|")


def write(path, architecture, metadata, tensors):
    """`tensors` maps each name to a weight type and the rows of bytes in that type."""
    writer = gguf.GGUFWriter(path, architecture)
    metadata(writer)
    for name, (kind, rows) in tensors.items():
        writer.add_tensor(name, rows, raw_dtype=gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_experts(path, kind, layers=4):
    """A few layers in the shape of Qwen3-30B-A3B, with random weights and a small vocabulary."""
    width, hidden, experts, head, vocabulary = 2048, 768, 128, 128, 4096
    random = np.random.default_rng(0)

    def matrix(*shape, kind=kind):
        # Quantising is slow, so the rows are drawn from a few.
        few = stored_as(kind, random.normal(0, shape[-1] ** -0.5, (256, shape[-1])).astype("f4"))
        return kind, few[random.integers(256, size=shape[:-1])]

    def norm(size):
        return "F32", np.ones(size, np.float32)

    def metadata(writer):
        sizes = {"context_length": 4096, "embedding_length": width, "block_count": layers}
        sizes |= {"feed_forward_length": hidden, "expert_feed_forward_length": hidden}
        sizes |= {"expert_count": experts, "expert_used_count": 8, "vocab_size": vocabulary}
        heads = {"head_count": 32, "head_count_kv": 4, "key_length": head, "value_length": head}
        for key, size in (sizes | {f"attention.{key}": heads[key] for key in heads}).items():
            writer.add_uint32(f"qwen3moe.{key}", size)
        writer.add_layer_norm_rms_eps(1e-6)
        writer.add_tokenizer_model("llama")
        bytes_first = [f"<0x{byte:02X}>" for byte in range(256)]
        writer.add_token_list(bytes_first + [f"w{n}" for n in range(vocabulary - 256)])

    embeddings = stored_as(kind, random.standard_normal((vocabulary, width), np.float32))
    tensors = {"token_embd.weight": (kind, embeddings), "output_norm.weight": norm(width)}
    for layer in range(layers):
        own = {"attn_norm": norm(width), "ffn_norm": norm(width)}
        own |= {"attn_q_norm": norm(head), "attn_k_norm": norm(head)}
        own |= {"attn_q": matrix(32 * head, width), "attn_output": matrix(width, 32 * head)}
        own |= {"attn_k": matrix(4 * head, width), "attn_v": matrix(4 * head, width)}
        own["ffn_gate_inp"] = "F32", random.normal(0, 0.02, (experts, width)).astype("f4")
        own |= {f"ffn_{part}_exps": matrix(experts, hidden, width) for part in ("gate", "up")}
        own["ffn_down_exps"] = matrix(experts, width, hidden)
        tensors |= {f"blk.{layer}.{name}.weight": own[name] for name in own}
    return write(path, "qwen3moe", metadata, tensors)


def write_as(path, source, kind, *, dequantised):
    """`source` with each matrix in `kind`, if its rows fit that, or those values in float32."""
    reader, tensors = gguf.GGUFReader(source), {}
    for tensor in reader.tensors:
        values = gguf.dequantize(tensor.data, tensor.tensor_type).astype(np.float32)
        width = values.shape[-1]
        tensors[tensor.name] = "F32", values
        if values.ndim > 1 and not width % getattr(WEIGHT_TYPES[kind], "block_weights", 1):
            stored = stored_as(kind, values)
            exact = Table(stored, type_number(kind), width).rows(np.arange(len(values)))
            tensors[tensor.name] = ("F32", exact) if dequantised else (kind, stored)

    def metadata(writer):
        for key, field in reader.fields.items():
            if not key.startswith(("GGUF.", "general.architecture")):
                writer.add_key_value(key, field.contents(), field.types[0], field.types[-1])

    return write(path, reader.fields["general.architecture"].contents(), metadata, tensors)


def measure_error(source, folder):
    def log_probabilities(path, **settings):
        context = load(path, **settings)
        text = Texts("kernels", held_out=True).passage(_SCORED_TOKENS, _SCORED_TOKENS)
        tokens = context.model.vocab.tokenize(text, add_special=True, parse_special=False)
        tokens = tokens[:_SCORED_TOKENS]
        logits = context.decode([(0, tokens, 0, len(tokens))]).astype(float)
        return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)

    print("| Type | llama.cpp | corral |")
    for kind in WEIGHT_TYPES:
        exact = write_as(folder / "exact.gguf", source, kind, dequantised=True)
        expected = log_probabilities(
            exact, cpu_kernels=False, cache_type_k="f32", cache_type_v="f32"
        )
        small = write_as(folder / "small.gguf", source, kind, dequantised=False)
        found = (log_probabilities(small, cpu_kernels=ours) for ours in (False, True))
        divergences = ((np.exp(expected) * (expected - each)).sum(axis=1).mean() for each in found)
        print(f"| {kind} |", " | ".join(f"{each:.2g}" for each in divergences), "|", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("what", choices=["calls", "experts", "error"])
    parser.add_argument("file", type=Path, nargs="?")
    parser.add_argument("--type", default="Q4_K", choices=WEIGHT_TYPES, help="of the experts")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.what == "error":
            measure_error(arguments.file, Path(scratch))
        else:
            time_calls(arguments.file or write_experts(Path(scratch, "moe.gguf"), arguments.type))
