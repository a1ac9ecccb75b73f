"""Tiny projectors of real kinds for the tiny models, and media to show them."""

import base64
import io
import wave

import gguf
import numpy as np
from PIL import Image

from tests.tiny_models import WIDTH, write_model

_INNER, _PATCH, _SIDE, _MELS, _RATE = 32, 4, 48, 80, 16_000
_SQUARE, _ROW = (_INNER, _INNER), (_INNER,)
_PATCHES = (_INNER, 3, _PATCH, _PATCH)


def _with_biases(shapes):
    weights = {f"{name}.weight": shape for name, shape in shapes.items()}
    return weights | {f"{name}.bias": shape[:1] for name, shape in shapes.items()}


def _encoder(writer, sense, attention):
    """One transformer layer, for `sense` "vision" or "audio"."""
    writer.add_bool(f"clip.has_{sense}_encoder", True)
    sizes = {"embedding_length": _INNER, "feed_forward_length": _INNER, "projection_dim": WIDTH}
    for key, size in (sizes | {"block_count": 1, "attention.head_count": 2}).items():
        writer.add_uint32(f"clip.{sense}.{key}", size)
    writer.add_float32(f"clip.{sense}.attention.layer_norm_epsilon", 1e-6)
    layer = dict.fromkeys(["attn_out", "ffn_up", "ffn_down"], _SQUARE) | {"ln1": _ROW, "ln2": _ROW}
    named = {f"{sense[0]}.blk.0.{name}": shape for name, shape in (layer | attention).items()}
    return _with_biases(named | {f"{sense[0]}.post_ln": _ROW})


_APART = dict.fromkeys(["attn_q", "attn_k", "attn_v"], _SQUARE)


def _vision(writer, attention=_APART):
    writer.add_vision_image_size(_SIDE)
    writer.add_vision_patch_size(_PATCH)
    writer.add_vision_image_mean([0.5] * 3)
    writer.add_vision_image_std([0.5] * 3)
    writer.add_vision_use_gelu(True)
    places = {"v.position_embd.weight": ((_SIDE // _PATCH) ** 2, _INNER)}
    return _encoder(writer, "vision", attention) | _with_biases({"v.patch_embd": _PATCHES}) | places


def _idefics3(writer):
    """Up to four tiles and an overview, with text between them."""
    writer.add_vision_projector_scale_factor(4)
    writer.add_vision_preproc_image_size(2 * _SIDE)
    return _vision(writer) | {"mm.model.fc.weight": (WIDTH, 16 * _INNER)}


def _gemma3(writer):
    """A picture's cells all see each other, and are more than the model's window."""
    writer.add_vision_projector_scale_factor(2)
    ends = {"mm.input_projection.weight": (_INNER, WIDTH), "mm.soft_emb_norm.weight": _ROW}
    return _vision(writer) | ends


def _qwen3vl(writer):
    """M-RoPE: a picture keeps its shape, and takes fewer positions than cells."""
    writer.add_vision_max_pixels(64 * (2 * _PATCH) ** 2)
    merger = _with_biases({"mm.0": (_INNER, 4 * _INNER), "mm.2": (WIDTH, _INNER)})
    second_frame = {"v.patch_embd.weight.1": _PATCHES}
    return _vision(writer, {"attn_qkv": (3 * _INNER, _INNER)}) | merger | second_frame


def _voxtral(writer):
    """Whisper's encoder, which reads 30 seconds at a time."""
    stack = 30
    writer.add_audio_num_mel_bins(_MELS)
    writer.add_audio_stack_factor(stack)
    shapes = _encoder(writer, "audio", _APART)
    del shapes["a.blk.0.attn_k.bias"]
    return shapes | {
        "a.conv1d.1.weight": (_INNER, _MELS, 3),
        "a.conv1d.1.bias": (_INNER, 1),
        "a.conv1d.2.weight": (_INNER, _INNER, 3),
        "a.conv1d.2.bias": (_INNER, 1),
        "a.position_embd.weight": (1500, _INNER),
        "mm.a.mlp.1.weight": (_INNER, stack * _INNER),
        "mm.a.mlp.2.weight": (WIDTH, _INNER),
    }


_TILE_MARKERS = ["\n\n", "<fake_token_around_image>", "<global-img>"]
_TILE_MARKERS += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
_KINDS = {
    "idefics3": (_idefics3, "llama", _TILE_MARKERS),
    "gemma3": (_gemma3, "gemma3", ["<start_of_image>", "<end_of_image>"]),
    "qwen3vl_merger": (_qwen3vl, "qwen35", ["<|vision_start|>", "<|vision_end|>"]),
    "voxtral": (_voxtral, "llama", ["[BEGIN_AUDIO]"]),
}


def write_projector(folder, kind):
    path = folder / f"mmproj-{kind}.gguf"
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_clip_projector_type(kind)
    generator = np.random.default_rng(0)
    for name, shape in _KINDS[kind][0](writer).items():
        is_norm = len(shape) == 1 and name.endswith("weight")
        spread = 0.1 if name.endswith("bias") or is_norm else np.prod(shape[1:]) ** -0.5
        kept_as = np.float16 if len(shape) == 3 else np.float32
        writer.add_tensor(name, generator.normal(is_norm, spread, shape).astype(kept_as))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_pair(folder, kind):
    """A new folder with a projector and a model that it fits, which is served as one source."""
    _, architecture, markers = _KINDS[kind]
    folder = folder / kind
    folder.mkdir()
    write_model(folder, architecture, markers=markers)
    write_projector(folder, kind)
    return folder


def file_of(picture, kind="PNG", **options):
    file = io.BytesIO()
    picture.save(file, kind, **options)
    return file.getvalue()


def noise(seed, size=(64, 48)):
    """A PNG file."""
    pixels = np.random.default_rng(seed).integers(0, 256, (3, 4, 3), np.uint8)
    return file_of(Image.fromarray(pixels).resize(size))


def tone(hertz, samples=_RATE, rate=_RATE):
    """A WAV file."""
    file = io.BytesIO()
    with wave.open(file, "wb") as sound:
        sound.setparams((1, 2, rate, 0, "NONE", ""))
        sound.writeframes(
            (9000 * np.sin(np.arange(samples) * 2 * np.pi * hertz / _RATE)).astype("<i2").tobytes()
        )
    return file.getvalue()


def encoded(data):
    return base64.b64encode(data).decode()


def data_url(data):
    return f"data:image/png;base64,{encoded(data)}"
