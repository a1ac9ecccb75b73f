"""Choosing what runs an encoder's packs: llama.cpp's contexts, or OpenVINO where that is faster."""

from corral.backends.llama.context import EncoderContext, PoolingName
from corral.backends.llama.layouts import cpu_has
from corral.engine.encode.encoder import PACK_TOKENS, Lane
from corral.worker.load.loaded import LoadedModel

_LONGEST_BERT = 512
"""Longer ones stay with llama.cpp, whose attention needs no room for all pairs of tokens."""
_LAYER_MODULES = (
    "attn_q attn_k attn_v attn_output attn_output_norm ffn_up ffn_down layer_output_norm"
)


def make_lanes(
    loaded: LoadedModel, pooling: PoolingName, batch_sizes: list[int], *, size: int, slots: int
) -> list[Lane]:
    """A lane for each batch size. The first one takes inputs of up to `size` tokens."""
    if size <= _LONGEST_BERT and _suits_openvino(loaded, pooling):
        from corral.engine.encode.bert import Bert, BertLane

        bert = Bert(loaded.model, loaded.header.metadata, pooling, len(batch_sizes), loaded.threads)
        return [BertLane(bert, batch_size, slots) for batch_size in batch_sizes]

    model, options, threads = loaded.model, loaded.options, loaded.threads
    loaded.add_layout(lambda probing: EncoderContext(model, pooling, probing).encode([[0]]))
    loaded.layouts.fit(PACK_TOKENS)
    contexts = [
        EncoderContext(
            model, pooling, options, cells=cells, slots=slots, batch_size=batch, threads=threads
        )
        for cells, batch in zip([size, *batch_sizes[1:]], batch_sizes, strict=True)
    ]
    loaded.pin(contexts[0])
    return list(contexts)


def _suits_openvino(loaded: LoadedModel, pooling: PoolingName) -> bool:
    """For plain BERT, unless the operator has asked for full precision or for little memory."""
    spec, model, header = loaded.spec, loaded.model, loaded.header
    if model.architecture != "bert" or header.weight_type == "F32" or not cpu_has("AVX512_BF16"):
        return False
    layers = range(header.number("block_count"))
    modules = [f"blk.{layer}.{name}" for layer in layers for name in _LAYER_MODULES.split()]
    modules += ["token_embd_norm", *(("cls", "cls.output") if pooling == "rank" else ())]
    expected = {f"{module}.{part}" for module in modules for part in ("weight", "bias")}
    expected |= {"token_embd.weight", "position_embd.weight", "token_types.weight"}
    fits = 2 * model.parameters <= loaded.spare_memory
    return header.tensors.keys() == expected and fits and not spec.cpu_strict
