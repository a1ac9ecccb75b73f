"""Importing Whisper. llama.cpp does not run it, so its tensors keep transformers' names."""

import json
from pathlib import Path

import msgspec

from corral.errors import ModelError
from corral.modelinfo.whisper import ARCHITECTURE, CONFIG_KEY, SOUND_POSITIONS, WhisperConfig
from corral.store import weight_types
from corral.store.importer.checkpoint import Checkpoint, Json
from corral.store.importer.output import start_gguf, write_gguf
from corral.store.importer.tensors import Tensor, Weights, read_tensors

_ATTENTION = ("q_proj", "k_proj", "v_proj", "out_proj")


def convert_whisper(checkpoint: Checkpoint, tag: str | None, path: Path) -> Path:
    weight_type = (tag or weight_types.GENERATOR_DEFAULT).upper()
    if weight_type not in weight_types.WRITTEN_DIRECTLY:
        known = ", ".join(weight_types.WRITTEN_DIRECTLY)
        raise ModelError(f"Whisper cannot be imported as '{tag}'. Choose one of: {known}.")
    config = _config(checkpoint)
    writer = start_gguf("model", ARCHITECTURE, checkpoint.name)
    writer.add_string(CONFIG_KEY, msgspec.json.encode(config).decode())
    # Without its added tokens, the tokenizer cannot make a control token of a client's prompt.
    plain: Json = checkpoint.read("tokenizer.json", Json) | {
        "added_tokens": [],
        "post_processor": None,
    }
    writer.add_string("tokenizer.huggingface.json", json.dumps(plain))
    tensors = _tensors(Weights(read_tensors(checkpoint), "model."), config)
    write_gguf(path, writer, tensors, weight_type, f"Importing {checkpoint.name} as {weight_type}")
    return path


def _config(checkpoint: Checkpoint) -> WhisperConfig:
    checkpoint.require_class("ForConditionalGeneration")
    checkpoint.require(
        activation_function=("gelu",),
        scale_embedding=(False,),
        tie_word_embeddings=(True,),
        max_source_positions=(SOUND_POSITIONS,),
        quantization_config=({},),
        auto_map=({},),
    )
    files = (checkpoint.config, checkpoint.read_optional("generation_config.json"))
    stated = {name: value for file in files for name, value in file.items() if value is not None}
    try:
        return msgspec.convert(stated, WhisperConfig)
    except msgspec.ValidationError as error:
        raise ModelError(
            f"config.json and generation_config.json do not describe Whisper: {error}. An older "
            "fine-tune needs the generation_config.json of the model that it was made from."
        ) from error


def _tensors(weights: Weights, config: WhisperConfig) -> dict[str, Tensor]:
    modules = ["encoder.conv1", "encoder.conv2", "decoder.embed_tokens"]
    for half, layers, attentions in (
        ("encoder", config.encoder_layers, ["self_attn"]),
        ("decoder", config.decoder_layers, ["self_attn", "encoder_attn"]),
    ):
        parts = [f"{attention}.{part}" for attention in attentions for part in _ATTENTION]
        parts += [f"{each}_layer_norm" for each in (*attentions, "final")] + ["fc1", "fc2"]
        modules += [f"{half}.layers.{layer}.{part}" for layer in range(layers) for part in parts]
        modules.append(f"{half}.layer_norm")
    tensors = weights.modules({module: module for module in modules})
    for half in ("encoder", "decoder"):  # Tables with this name are never quantized.
        tensors[f"position_embd.{half}"] = weights[f"{half}.embed_positions.weight"]
    return tensors
