"""Serving a loaded model as an embedder or a reranker."""

from corral.backends.llama.context import EncoderContext
from corral.backends.llama.tensors import TensorFile
from corral.engine.encode.encoder import PACK_TOKENS, Encoder, Segments
from corral.errors import ModelError
from corral.worker.load.loaded import LoadedModel
from corral.worker.load.sizing import GPU_PACK_TOKENS
from corral.worker.prepare.encoding import ServedEncoder
from corral.worker.prepare.pairs import CrossEncoderPairs, Pairs, TemplatePairs


def serve(loaded: LoadedModel) -> ServedEncoder:
    spec, model = loaded.spec, loaded.model
    pooling = loaded.file.pooling
    assert pooling
    if spec.adapters:
        raise ModelError("Adapters go with models that generate, and this one encodes.")
    pairs = _pairs(loaded) if pooling == "rank" else None
    lanes = [
        EncoderContext(model, pooling, shape.options, threads=loaded.threads, **shape.sizes)
        for shape in loaded.shapes
    ]
    loaded.pin(lanes[0])
    if loaded.kernels:
        with loaded.lock:
            lanes[0].encode([[0]])  # The kernels pack each weight when they first meet it.
    segments = _segments(loaded) if pairs else None
    pack_tokens = PACK_TOKENS if loaded.uses_host else GPU_PACK_TOKENS
    engine = Encoder(lanes, loaded.free_cores.threads, segments, loaded.lock, pack_tokens)
    return ServedEncoder(loaded.facts(lanes[0].slots), loaded.tokenizer, engine, pairs)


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
