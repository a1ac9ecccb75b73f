"""Serving a loaded model as an embedder or a reranker."""

from functools import partial

from msgspec.structs import replace

from corral.backends.llama.context import EncoderContext
from corral.backends.llama.tensors import TensorFile
from corral.engine.encode.encoder import Encoder, Segments
from corral.errors import ModelError
from corral.worker.load.loaded import LoadedModel
from corral.worker.prepare.encoding import ServedEncoder
from corral.worker.prepare.pairs import CrossEncoderPairs, Pairs, TemplatePairs

_TOKENS_PER_PASS = 512
_INPUTS_PER_PACK = 64
_MOST_LANES = 4
_LONGEST_SINGLE_PASS = 8192
"""The default `ctx_size` of a bidirectional model, whose memory grows as an input's square."""
_LONGEST_BESIDE_OTHERS = 1024
"""A longer input runs alone, so that only one lane ever holds the buffers for it."""


def serve(loaded: LoadedModel) -> ServedEncoder:
    spec, model = loaded.spec, loaded.model
    if not (pooling := loaded.file.pooling):
        raise loaded.no_pooling()
    if spec.adapters:
        raise ModelError("Adapters go with models that generate, and this one encodes.")
    pairs = _pairs(loaded) if pooling == "rank" else None
    slots = 1 if model.recurrent and model.autoregressive else _INPUTS_PER_PACK
    if model.autoregressive:  # It has a KV memory, and so can take an input in several passes.
        size = loaded.sizes(replace(spec, kv_size=None, parallel=1), loaded.options).ctx_size
        batch_sizes = [min(size, _TOKENS_PER_PASS)]
    else:
        size = min(spec.ctx_size or _LONGEST_SINGLE_PASS, model.trained_ctx_size)
        several = not (loaded.placement.gpus or spec.cpu_strict)
        more_lanes = min(loaded.threads, _MOST_LANES) - 1 if several else 0
        batch_sizes = [size] + [min(size, _LONGEST_BESIDE_OTHERS)] * more_lanes
    make_lane = partial(
        EncoderContext, model, pooling, loaded.options, slots=slots, threads=loaded.threads
    )
    lanes = [make_lane(cells=size, batch_size=batch_sizes[0])]
    lanes += [make_lane(cells=tokens, batch_size=tokens) for tokens in batch_sizes[1:]]
    loaded.pin(lanes[0])
    if loaded.kernels:
        with loaded.lock:
            lanes[0].encode([[0]])  # The kernels pack each weight when they first meet it.
    segments = _segments(loaded) if pairs else None
    engine = Encoder(lanes, loaded.free_cores.threads, segments, loaded.lock)
    return ServedEncoder(loaded.facts(size, slots), loaded.tokenizer, engine, pairs)


def _pairs(loaded: LoadedModel) -> Pairs:
    """Refuses a reranker whose scores would not be the original model's."""
    model = loaded.model
    if model.autoregressive:
        template = loaded.header.chat_template("rerank") or ""
        has_places = 0 <= template.find("{query}") < template.find("{document}")
        if model.label_count != 2 or not has_places:
            raise ModelError("This reranker lacks its `rerank` template or its yes and no outputs.")
        return TemplatePairs(loaded.tokenizer, template)
    if model.label_count != 1:
        raise ModelError(f"This classifier has {model.label_count} labels; a reranker has one.")
    if model.architecture == "bert" and "cls.weight" not in loaded.header.tensors:
        raise ModelError(
            "This file lost the reranker's pooler when it was converted, so its scores would "
            "be wrong. Serve the original safetensors repository or folder instead, which "
            "corral imports whole: corral serve cross-encoder/ms-marco-MiniLM-L6-v2, say."
        )
    return CrossEncoderPairs(loaded.tokenizer)


def _segments(loaded: LoadedModel) -> Segments | None:
    model = loaded.model
    if not model.vocab.word_pieces or "token_types.weight" not in loaded.header.tensors:
        return None
    tensors = TensorFile(model.path)
    segments = tensors.table("token_types.weight", model.dimensions)
    if len(segments) < 2:
        return None
    return Segments(tensors.table("token_embd.weight", model.dimensions), segments)
