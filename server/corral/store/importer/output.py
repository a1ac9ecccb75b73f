"""Writes the GGUF file, tensor by tensor."""

import math
from pathlib import Path

import numpy as np
from gguf import (
    GGML_QUANT_SIZES,
    GGML_QUANT_VERSION,
    GGMLQuantizationType,
    GGUFWriter,
    LlamaFileType,
    quant_shape_to_byte_shape,
    quantize,
)

from corral.store.importer.tensors import Tensor
from corral.store.progress import progress

# llama.cpp needs these tables and kernels in F32. A reranker's head is small, and makes the score.
_ALWAYS_F32 = ("position_embd.", "token_types.", "v.position_embd.", "v.patch_embd.", "cls.")


def start_gguf(kind: str, architecture: str, name: str) -> GGUFWriter:
    writer = GGUFWriter(None, architecture)
    writer.add_type(kind)
    writer.add_name(name)
    return writer


def write_gguf(
    path: Path, writer: GGUFWriter, tensors: dict[str, Tensor], weight_type: str, title: str
) -> None:
    """Writes the metadata that `writer` has gathered, then the tensors."""
    types = {name: _stored_type(name, tensor, weight_type) for name, tensor in tensors.items()}
    sizes = {}
    for name, tensor in tensors.items():
        sizes[name] = math.prod(quant_shape_to_byte_shape(tensor.shape, types[name]))
        writer.add_tensor_info(name, tensor.shape, np.dtype(np.float32), sizes[name], types[name])
    writer.add_file_type(
        LlamaFileType["ALL_F32" if weight_type == "F32" else f"MOSTLY_{weight_type}"]
    )
    writer.add_quantization_version(GGML_QUANT_VERSION)
    try:
        writer.write_header_to_file(path)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()

    # The writer is bypassed, as it wants each tensor whole and loses the reason for a failed write.
    with path.open("ab") as file, progress(title, sum(sizes.values())) as advance:
        writer.write_padding(file, file.tell())
        for name, tensor in tensors.items():
            for block in tensor.blocks():
                advance(file.write(quantize(block, types[name]).tobytes()))
            writer.write_padding(file, sizes[name])


def _stored_type(name: str, tensor: Tensor, weight_type: str) -> GGMLQuantizationType:
    if len(tensor.shape) == 1 or name.startswith(_ALWAYS_F32):
        return GGMLQuantizationType.F32
    wanted = GGMLQuantizationType[weight_type]
    values_per_block, _ = GGML_QUANT_SIZES[wanted]
    return wanted if tensor.shape[-1] % values_per_block == 0 else GGMLQuantizationType.F16
