"""Tiny GGUF files of real architectures, with seeded random weights."""

import gguf
import numpy as np

from corral.backends.llama.model import Model
from corral.protocol import Load

WIDTH, HEADS, HIDDEN, LAYERS, WINDOW = 64, 2, 96, 6, 16
TEMPLATE = (
    "{% for m in messages %}<|turn|>{{ m.role }} {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant<think>{% endif %}"
)

_SQUARE, _NORM, _HEAD_NORM = (WIDTH, WIDTH), (WIDTH,), (WIDTH // HEADS,)
_ATTENTION = dict.fromkeys(["attn_q", "attn_k", "attn_v", "attn_output"], _SQUARE)
_HEAD_NORMS = {"attn_q_norm": _HEAD_NORM, "attn_k_norm": _HEAD_NORM}
_FEED_FORWARD = {"ffn_up": (HIDDEN, WIDTH), "ffn_down": (WIDTH, HIDDEN)}
_DECODER = {"attn_norm": _NORM, "ffn_norm": _NORM, "ffn_gate": (HIDDEN, WIDTH)} | _FEED_FORWARD


def _layers(shapes, layers=None):
    layers = range(LAYERS) if layers is None else layers
    return {f"blk.{n}.{name}.weight": shape for n in layers for name, shape in shapes.items()}


def _llama(writer):
    return {"output_norm.weight": _NORM} | _layers(_DECODER | _ATTENTION)


def _gemma3(writer):
    """Sliding-window attention."""
    writer.add_sliding_window(WINDOW)
    after = {"post_attention_norm": _NORM, "post_ffw_norm": _NORM}
    return _llama(writer) | _layers(_HEAD_NORMS | after)


def _gemma4(writer):
    """Every other layer has a window, and the last two read the KV cells of the two before."""
    head = WIDTH // HEADS
    writer.add_sliding_window_pattern([True, False] * (LAYERS // 2))
    writer.add_shared_kv_layers(2)
    writer.add_embedding_length_per_layer_input(0)
    for key in ("key_length", "value_length", "key_length_swa", "value_length_swa"):
        writer.add_uint32(f"{writer.arch}.attention.{key}", head)
    writer.add_tensor("rope_freqs.weight", np.ones(head // 2, np.float32))
    for n in range(LAYERS):
        writer.add_tensor(f"blk.{n}.layer_output_scale.weight", np.ones(1, np.float32))
    return _gemma3(writer)


def _gemma4_assistant(writer):
    """Gemma 4's draft head has a width of its own, and neither keys nor values."""
    width, tokens = 2 * WIDTH, writer.kv_data[0]["tokenizer.ggml.tokens"].value
    _gemma4(writer)
    writer.add_embedding_length(width)
    writer.add_embedding_length_out(WIDTH)
    writer.add_nextn_predict_layers(LAYERS)
    norms = ["attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm"]
    layer = dict.fromkeys(norms, (width,)) | {
        "attn_q": (WIDTH, width),
        "attn_q_norm": _HEAD_NORM,
        "attn_output": (width, WIDTH),
        "ffn_gate": (HIDDEN, width),
        "ffn_up": (HIDDEN, width),
        "ffn_down": (width, HIDDEN),
    }
    return _layers(layer) | {
        "token_embd.weight": (len(tokens), width),
        "output_norm.weight": (width,),
        "nextn.pre_projection.weight": (width, 2 * WIDTH),
        "nextn.post_projection.weight": (WIDTH, width),
    }


def _lfm2(writer):
    """Hybrid: recurrent convolutions, with attention in every other layer."""
    writer.add_shortconv_l_cache(3)
    writer.add_head_count_kv([0, HEADS] * (LAYERS // 2))
    convolution = {
        "shortconv.conv": (WIDTH, 3),
        "shortconv.in_proj": (3 * WIDTH, WIDTH),
        "shortconv.out_proj": _SQUARE,
    }
    return (
        {"token_embd_norm.weight": _NORM}
        | _layers(_DECODER | convolution, range(0, LAYERS, 2))
        | _layers(_DECODER | _ATTENTION | _HEAD_NORMS, range(1, LAYERS, 2))
    )


def _mamba(writer):
    """Recurrent throughout."""
    inner, state, rank = 2 * WIDTH, 16, 4
    writer.add_ssm_conv_kernel(4)
    writer.add_ssm_inner_size(inner)
    writer.add_ssm_state_size(state)
    writer.add_ssm_time_step_rank(rank)
    weights = {
        "attn_norm": _NORM,
        "ssm_in": (2 * inner, WIDTH),
        "ssm_conv1d": (inner, 4),
        "ssm_x": (rank + 2 * state, inner),
        "ssm_dt": (inner, rank),
        "ssm_out": (WIDTH, inner),
    }
    others = {"ssm_conv1d.bias": (inner,), "ssm_dt.bias": (inner,), "ssm_d": (inner,)}
    for n in range(LAYERS):
        writer.add_tensor(f"blk.{n}.ssm_a", np.full((inner, state), -0.1, np.float32))
    unweighted = {f"blk.{n}.{name}": others[name] for n in range(LAYERS) for name in others}
    return {"output_norm.weight": _NORM} | _layers(weights) | unweighted


def _qwen35(writer):
    """Hybrid: gated delta nets, with attention in every third layer and M-RoPE positions."""
    state, heads = 16, 2
    inner = state * heads
    writer.add_rope_dimension_sections([6, 5, 5, 0])
    writer.add_ssm_conv_kernel(4)
    writer.add_ssm_inner_size(inner)
    writer.add_ssm_state_size(state)
    writer.add_ssm_time_step_rank(heads)
    writer.add_ssm_group_count(heads)
    writer.add_full_attention_interval(3)
    delta = {
        "attn_qkv": (3 * inner, WIDTH),
        "attn_gate": (inner, WIDTH),
        "ssm_conv1d": (3 * inner, 4),
        "ssm_beta": (heads, WIDTH),
        "ssm_alpha": (heads, WIDTH),
        "ssm_norm": (state,),
        "ssm_out": (WIDTH, inner),
    }
    recurrent = [n for n in range(LAYERS) if n % 3 < 2]
    for n in recurrent:
        writer.add_tensor(f"blk.{n}.ssm_a", np.full(heads, -0.1, np.float32))
    shared = {k.replace("ffn_norm", "post_attention_norm"): shape for k, shape in _DECODER.items()}
    gated = _ATTENTION | _HEAD_NORMS | {"attn_q": (2 * WIDTH, WIDTH)}
    return (
        {"output_norm.weight": _NORM}
        | _layers(shared)
        | _layers(delta, recurrent)
        | {f"blk.{n}.ssm_dt.bias": (heads,) for n in recurrent}
        | _layers(gated, range(2, LAYERS, 3))
    )


def _qwen35_with_head(writer):
    """An MTP head is one more layer, which reads a token beside the state before it."""
    writer.add_block_count(LAYERS + 1)
    writer.add_nextn_predict_layers(1)
    shapes = _qwen35(writer)
    last = {
        n.removeprefix(f"blk.{LAYERS - 1}."): s
        for n, s in shapes.items()
        if f"blk.{LAYERS - 1}." in n
    }
    own = {"nextn.eh_proj": (WIDTH, 2 * WIDTH), "nextn.enorm": _NORM, "nextn.hnorm": _NORM}
    return shapes | {f"blk.{LAYERS}.{n}": s for n, s in last.items()} | _layers(own, [LAYERS])


def _qwen35_head_alone(writer):
    """What llama.cpp's converter writes to an `mtp-` file."""
    shapes = _qwen35_with_head(writer)
    writer.tensors[0].clear()
    return {name: shapes[name] for name in shapes if name.startswith(("output", f"blk.{LAYERS}."))}


def _qwen3moe(writer):
    """A mixture of experts."""
    experts = 4
    writer.add_expert_count(experts)
    writer.add_expert_used_count(experts)  # A near tie in the router would be no mere rounding.
    writer.add_expert_feed_forward_length(HIDDEN)
    mixture = {
        "ffn_gate_inp": (experts, WIDTH),
        "ffn_gate_exps": (experts, HIDDEN, WIDTH),
        "ffn_up_exps": (experts, HIDDEN, WIDTH),
        "ffn_down_exps": (experts, WIDTH, HIDDEN),
    }
    norms = {"attn_norm": _NORM, "ffn_norm": _NORM}
    return {"output_norm.weight": _NORM} | _layers(norms | _ATTENTION | _HEAD_NORMS | mixture)


def _bert(writer):
    """A cross-encoder as llama.cpp's converter leaves it: a classifier, and no pooler."""
    writer.add_causal_attention(False)
    writer.add_layer_norm_eps(1e-12)
    writer.add_token_type_count(2)
    norms = _layers({"attn_output_norm": _NORM, "layer_output_norm": _NORM})
    norms["token_embd_norm.weight"] = _NORM
    biases = {name.replace("weight", "bias"): _NORM for name in norms}
    ends = {"position_embd.weight": (1024, WIDTH), "cls.output.weight": (1, WIDTH)}
    return _layers(_ATTENTION | _FEED_FORWARD) | norms | biases | ends


_ARCHITECTURES = {
    "llama": _llama,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gemma4-assistant": _gemma4_assistant,
    "lfm2": _lfm2,
    "mamba": _mamba,
    "qwen35": _qwen35,
    "qwen35-mtp": _qwen35_with_head,
    "mtp-qwen35": _qwen35_head_alone,
    "qwen3moe": _qwen3moe,
    "bert": _bert,
}


def add_vocabulary(writer, size, markers, text_markers=()):
    """SentencePiece, with control tokens, added markers, bytes and single characters."""
    kind = gguf.TokenType
    tokens = {"<unk>": kind.UNKNOWN, "<think>": kind.USER_DEFINED, "<b>": kind.USER_DEFINED}
    tokens |= dict.fromkeys(["<s>", "</s>", "<|turn|>"], kind.CONTROL)
    tokens |= {f"<0x{byte:02X}>": kind.BYTE for byte in range(256)}
    tokens |= dict.fromkeys(["▁", *map(chr, range(33, 127))], kind.NORMAL)
    tokens |= {f"▁w{n}": kind.NORMAL for n in range(size - len(tokens))}
    tokens |= {marker: kind.CONTROL for marker in markers if marker not in tokens}
    tokens |= dict.fromkeys(text_markers, kind.USER_DEFINED)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(list(tokens))
    writer.add_token_types(list(tokens.values()))
    writer.add_bos_token_id(list(tokens).index("<s>"))
    writer.add_eos_token_id(list(tokens).index("</s>"))
    return list(tokens)


def write_model(
    folder,
    architecture,
    vocab_size=400,
    extend=lambda writer: None,
    markers=(),
    text_markers=(),
    template=TEMPLATE,
    edit=lambda tensors: None,
):
    """`extend` adds metadata, and `edit` changes the dictionary of weights."""
    path = folder / f"{architecture}.gguf"
    writer = gguf.GGUFWriter(path, architecture.removeprefix("mtp-").removesuffix("-mtp"))
    writer.add_context_length(1024)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(HIDDEN)
    writer.add_block_count(LAYERS)
    writer.add_head_count(HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_chat_template(template)
    vocab_size = len(add_vocabulary(writer, vocab_size, markers, text_markers))
    extend(writer)
    shapes = {"token_embd.weight": (vocab_size, WIDTH)} | _ARCHITECTURES[architecture](writer)
    generator = np.random.default_rng(0)
    tensors = {
        name: generator.normal(name.endswith("norm.weight"), shape[-1] ** -0.5, shape)
        for name, shape in shapes.items()
    }
    edit(tensors)
    for name, values in tensors.items():
        writer.add_tensor(name, values.astype(np.float32))
    return finish(writer, path)


def write_adapter(folder, name, seed):
    """A LoRA adapter for the "llama" model."""
    path, generator = folder / f"{name}.gguf", np.random.default_rng(seed)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", 4)
    for tensor in _layers({"attn_v": None}):
        for half, shape in (("a", (4, WIDTH)), ("b", (WIDTH, 4))):
            writer.add_tensor(f"{tensor}.lora_{half}", generator.normal(0, 0.2, shape).astype("f4"))
    return finish(writer, path)


def finish(writer, path):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def load_tiny(folder, architecture, **options):
    return Model(Load(str(write_model(folder, architecture, **options))))
