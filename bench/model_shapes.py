"""GGUF files with the shapes and types of real models in Q4_K_M, and holes for their weights."""

import math

import gguf
import numpy as np

F32, F16, Q4, Q6 = (gguf.GGMLQuantizationType[name] for name in ("F32", "F16", "Q4_K", "Q6_K"))
_HEAD = 128


def _write(path, architecture, metadata, tensors):
    writer, size = gguf.GGUFWriter(path, architecture), 0
    for key, value in metadata.items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else None
        writer.add_key_value(key, value, kind or gguf.GGUFValueType.get_type(value))
    for name, (kind, *shape) in tensors.items():
        block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        stored = math.prod(shape) // block * block_bytes
        writer.add_tensor_info(name, shape, np.dtype(np.float32), stored, kind)
        size += stored + -stored % writer.data_alignment
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with path.open("ab") as file:
        file.truncate(file.tell() + writer.data_alignment + size)
    return path


def _decoder(path, architecture, sizes, own, norms=(), *, tied=False):
    """`own` is the architecture's further metadata, and `norms` its further norms in a layer."""
    layers, width, hidden, heads, kv_heads, vocabulary, context = sizes
    experts = [own["expert_count"]] if "expert_count" in own else []
    tensors = {
        "token_embd.weight": (Q6 if tied else Q4, vocabulary, width),
        "output_norm.weight": (F32, width),
    } | ({} if tied else {"output.weight": (Q6, vocabulary, width)})
    for layer in range(layers):
        # Q4_K_M gives more bits to the first and last eighths of the layers, and every third one.
        is_outer = not layers // 8 <= layer < 7 * layers // 8
        finer = Q6 if is_outer or (layer - layers // 8) % 3 == 2 else Q4
        suffix = "_exps" * len(experts)
        shapes = {
            "attn_q": (Q4, heads * _HEAD, width),
            "attn_k": (Q4, kv_heads * _HEAD, width),
            "attn_v": (finer, kv_heads * _HEAD, width),
            "attn_output": (Q4, width, heads * _HEAD),
            f"ffn_gate{suffix}": (Q4, *experts, hidden, width),
            f"ffn_up{suffix}": (Q4, *experts, hidden, width),
            f"ffn_down{suffix}": (finer, *experts, width, hidden),
        }
        shapes |= dict.fromkeys(["attn_norm", "ffn_norm", *norms], (F32, width))
        shapes |= dict.fromkeys(["attn_q_norm", "attn_k_norm"], (F32, _HEAD))
        shapes |= {"ffn_gate_inp": (F32, *experts, width)} if experts else {}
        tensors |= {f"blk.{layer}.{name}.weight": shape for name, shape in shapes.items()}
    own |= {
        "block_count": layers,
        "embedding_length": width,
        "feed_forward_length": hidden,
        "context_length": context,
        "vocab_size": vocabulary,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": _HEAD,
        "attention.value_length": _HEAD,
        "attention.layer_norm_rms_epsilon": 1e-6,
    }
    metadata = {f"{architecture}.{key}": value for key, value in own.items()}
    return _write(path, architecture, metadata | {"tokenizer.ggml.model": "none"}, tensors)


def qwen3_8b(folder):
    return _decoder(folder / "8b.gguf", "qwen3", (36, 4096, 12288, 32, 8, 151936, 40960), {})


def qwen3_30b_a3b(folder):
    own = {"expert_count": 128, "expert_used_count": 8, "expert_feed_forward_length": 768}
    return _decoder(folder / "a3b.gguf", "qwen3moe", (48, 2048, 768, 32, 4, 151936, 40960), own)


def gemma3_27b(folder):
    sizes, own = (62, 5376, 21504, 32, 16, 262208, 131072), {"attention.sliding_window": 1024}
    norms = "post_attention_norm", "post_ffw_norm"
    return _decoder(folder / "27b.gguf", "gemma3", sizes, own, norms, tied=True)


def gemma3_projector(folder):
    layers, width, hidden, side, patch, text_width = 27, 1152, 4304, 896, 14, 5376
    weights = {"v.patch_embd": (F32, width, 3, patch, patch), "v.post_ln": (F32, width)}
    for layer in range(layers):
        shapes = dict.fromkeys(["attn_q", "attn_k", "attn_v", "attn_out"], (F16, width, width))
        shapes |= {"ffn_up": (F16, hidden, width), "ffn_down": (F16, width, hidden)}
        shapes |= dict.fromkeys(["ln1", "ln2"], (F32, width))
        weights |= {f"v.blk.{layer}.{name}": shape for name, shape in shapes.items()}
    tensors = {f"{name}.weight": shape for name, shape in weights.items()}
    tensors |= {f"{name}.bias": (F32, shape[1]) for name, shape in weights.items()}
    tensors |= {
        "v.position_embd.weight": (F32, (side // patch) ** 2, width),
        "mm.input_projection.weight": (F16, width, text_width),
        "mm.soft_emb_norm.weight": (F32, width),
    }
    own = {
        "block_count": layers,
        "embedding_length": width,
        "feed_forward_length": hidden,
        "image_size": side,
        "patch_size": patch,
        "projection_dim": text_width,
        "attention.head_count": 16,
        "attention.layer_norm_epsilon": 1e-6,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    }
    flags = {
        "clip.projector_type": "gemma3",
        "clip.has_vision_encoder": True,
        "clip.use_gelu": True,
    }
    metadata = {f"clip.vision.{key}": value for key, value in own.items()}
    return _write(folder / "mmproj.gguf", "clip", flags | metadata, tensors)
