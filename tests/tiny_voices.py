"""Tiny models that speak. Most hum, at a pitch and for a time that a test can predict."""

import json
import string

import gguf
import numpy as np
import onnx
import onnx.parser

from tests.tiny_models import WIDTH, finish, write_model

RATE, SAMPLES_PER_ID = 16_000, 80
PITCHES = {"low": 200, "high": 400}
VOCODER_PITCH = 1000
PRESETS = ["ada", "ben"]

_WIDE = 32
_ROW, _SQUARE = (_WIDE,), (_WIDE, _WIDE)

_NETWORK = f"""
<ir_version: 8, opset_import: ["": 17]>
hum (int64[1, n] input, int64[1] input_lengths, float[3] scales, int64[1] sid)
    => (float[m] output)
<float zero = {{0}}, float one = {{1}}, float half = {{0.5}}, float each = {{{SAMPLES_PER_ID}}},
 float turn = {{{2 * np.pi * PITCHES["low"] / RATE}}}>
{{
    ids = Cast<to = 1>(input_lengths)
    speaker = Cast<to = 1>(sid)
    lengths = Mul(ids, each)
    length = Squeeze(lengths)
    times = Range(zero, length, one)
    harmonic = Add(speaker, one)
    step = Mul(harmonic, turn)
    angles = Mul(times, step)
    wave = Sin(angles)
    output = Mul(wave, half)
}}
"""


def write_piper(folder, name="hum", **more):
    """Two speakers who read letters, and so need no espeak-ng."""
    path = folder / f"{name}.onnx"
    onnx.save(onnx.parser.parse_model(_NETWORK), path)
    config = {
        "audio": {"sample_rate": RATE},
        "phoneme_type": "text",
        "phoneme_id_map": {c: [n] for n, c in enumerate("_^$ " + string.ascii_lowercase)},
        "speaker_id_map": {speaker: n for n, speaker in enumerate(PITCHES)},
    }
    path.with_suffix(".onnx.json").write_text(json.dumps(config | more))
    return path


def write_soprano(folder, extend=lambda writer: None):
    """A model that chooses a token for each frame, and has one voice."""
    bins = 1025
    shapes = {
        "input": (_WIDE, WIDTH),
        "up.blk.0.dwconv": (_WIDE, 1, 3),
        "output": (2 * bins, _WIDE),
        **dict.fromkeys(["norm", "up.blk.0.norm", "output_norm"], _ROW),
        **dict.fromkeys(["up.blk.0.pw1", "up.blk.0.pw2"], _SQUARE),
    }
    tensors = _layers("a.gen.wav", shapes) | {"a.gen.wav.up.blk.0.gamma": np.ones(_WIDE, "f4")}
    # The output is log magnitudes and then phases, at 32 kHz. One frequency stands out.
    spectrum = tensors["a.gen.wav.output.bias"]
    spectrum[:bins] = -10
    spectrum[VOCODER_PITCH * 2048 // 32_000] = 4
    return _write_pair(folder, "soprano", tensors, ["[TEXT]", "[START]", "[STOP]"], extend)


def write_pocket(folder):
    """A model whose frames are drawn from its hidden state, and which has preset voices."""
    parts = ["input_proj", "final.proj", "blk.0.up", "blk.0.down"]
    parts += [f"time.{n}.{name}" for n in range(2) for name in ("up", "down")]
    flow = dict.fromkeys(parts, _SQUARE) | {
        "cond_embd": (_WIDE, WIDTH),
        "blk.0.norm": _ROW,
        "blk.0.ada": (3 * _WIDE, _WIDE),
        "final.ada": (2 * _WIDE, _WIDE),
    }
    seanet = {"conv_in": (_WIDE, _WIDE, 3), "conv_out": (1, _WIDE, 3)}
    for n, stride in enumerate((6, 5, 4)):
        kernels = {"scale_conv": 2 * stride, "res_conv1": 3, "res_conv2": 1}
        seanet |= {f"blk.{n}.{name}": (_WIDE, _WIDE, size) for name, size in kernels.items()}
    block = dict.fromkeys(["attn_q", "attn_k", "attn_v", "attn_out", "ffn_up", "ffn_down"], _SQUARE)
    block |= dict.fromkeys(["ln1", "ln2", "ls1", "ls2"], _ROW)
    ends = {"out_eos": (1, WIDTH), "input_linear": (WIDTH, _WIDE)}
    ends |= {"wav.quant_out": _SQUARE, "wav.upsample": (_WIDE, 1, 32)}
    tensors = _layers("a.gen.flow", flow) | _layers("a.gen.wav.seanet", seanet)
    tensors |= _layers("a.gen.wav.tfm.blk.0", block) | _layers("a.gen", ends)
    sizes = {"emb_mean": _WIDE, "emb_std": _WIDE}
    for n in range(2):
        sizes |= {f"flow.time.{n}.freqs": _WIDE // 2, f"flow.time.{n}.norm": _WIDE}
    tensors |= {f"a.gen.{name}": np.ones(size, "f4") for name, size in sizes.items()}
    rows = np.random.default_rng(1).normal(0, 1, (len(PRESETS), 8, WIDTH)).astype("f4")
    tensors |= {f"voice.{name}": each for name, each in zip(PRESETS, rows, strict=True)}
    return _write_pair(folder, "pockettts_gen", tensors, ["<|audio_bos|>"])


def _layers(prefix, shapes):
    generator, tensors = np.random.default_rng(0), {}
    for name, shape in shapes.items():
        kind = "f2" if len(shape) == 3 else "f4"  # ggml convolves in half precision.
        spread = np.prod(shape[1:]) ** -0.5
        tensors[f"{prefix}.{name}.weight"] = generator.normal(0, spread, shape).astype(kind)
        tensors[f"{prefix}.{name}.bias"] = np.zeros(shape[0], "f4")
    return tensors


def _write_pair(folder, kind, tensors, markers, extend=lambda writer: None):
    """A folder with a language model and its vocoder."""
    folder.mkdir()
    write_model(folder, "llama", markers=markers, template="", extend=extend)
    writer = gguf.GGUFWriter(path := folder / "mmproj.gguf", "clip")
    writer.add_bool("clip.has_gen_audio_encoder", True)
    writer.add_string("clip.gen.audio.projector_type", kind)
    sizes = {"projection_dim": WIDTH, "embedding_length": _WIDE, "feed_forward_length": _WIDE}
    for key, size in (sizes | {"block_count": 1, "attention.head_count": 1}).items():
        writer.add_uint32(f"clip.gen.audio.{key}", size)
    writer.add_float32("clip.gen.audio.attention.layer_norm_epsilon", 1e-6)
    for name, tensor in tensors.items():
        writer.add_tensor(name, tensor)
    finish(writer, path)
    return folder


def pitch(samples, rate=24_000):
    return np.abs(np.fft.rfft(samples)).argmax() * rate / len(samples)
