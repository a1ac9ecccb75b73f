"""A PEFT LoRA adapter to a standard GGUF adapter for one base model."""

import json
import math
import re
from pathlib import Path
from typing import Annotated

import msgspec
from gguf import Keys

from corral.errors import ModelError
from corral.modelinfo.header import Header, read_header
from corral.store.files import Files
from corral.store.importer.checkpoint import Checkpoint, Json
from corral.store.importer.decoders import LAYER_MODULES, interleave_halves
from corral.store.importer.output import start_gguf, write_gguf
from corral.store.importer.tensors import Tensor, Weights, read_safetensors

_CONFIG = "adapter_config.json"
_WEIGHTS = "adapter_model.safetensors"
_INTERLEAVED = ("llama", "smollm3")
_ARCHITECTURES = (*_INTERLEAVED, "qwen2", "qwen3")
_EMBEDDING = "token_embd.weight"
_OUTER_MODULES = {"embed_tokens": _EMBEDDING, "lm_head": "output.weight"}

_TENSOR = re.compile(
    r"(?P<module>.+)\.(?:lora_(?:embedding_)?[AB]|(?P<frozen>base_layer))(?:\.weight)?"
)
_MODULE = re.compile(r"(?:model\.)?(?:text_model\.)?(?:layers\.(?P<layer>\d+)\.)?(?P<name>.+)")

# With any of these, an adapter is more than a low-rank term added to the base's weights.
_MUST_BE_UNSET = (
    *("use_dora", "modules_to_save", "lora_bias", "trainable_token_indices", "target_parameters"),
    *("layer_replication", "alora_invocation_tokens", "use_qalora", "use_bdlora", "arrow_config"),
)
# Other initialisations, such as PiSSA, subtract the adapter's starting value from the base.
_INITS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")


class _Config(msgspec.Struct):
    lora_alpha: Annotated[float, msgspec.Meta(gt=0)] = 8
    alpha_pattern: dict[str, float] | None = None
    use_rslora: bool = False

    def correction(self, module: str, rank: int) -> float:
        """The factor from llama.cpp's one scale, `lora_alpha / rank`, to PEFT's for a module."""
        patterns = (self.alpha_pattern or {}).items()
        matches = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", module))
        ratio = next(matches, self.lora_alpha) / self.lora_alpha
        return ratio * math.sqrt(rank) if self.use_rslora else ratio


def convert_adapter(files: Files, name: str, base: Path, scratch: Path) -> Path:
    """Write the adapter for the GGUF `base` in `scratch`, and return its path."""
    checkpoint, header = Checkpoint(files, name), read_header(base)
    _check_settings(checkpoint.read(_CONFIG, Json))
    config = checkpoint.read(_CONFIG, _Config)
    if (architecture := header.architecture) not in _ARCHITECTURES:
        raise ModelError(
            f"Cannot import an adapter for the architecture '{architecture}' (only "
            f"{', '.join(_ARCHITECTURES)}). llama.cpp's convert_lora_to_gguf.py makes a GGUF of it."
        )

    writer = start_gguf("adapter", architecture, name)
    writer.add_string(Keys.Adapter.TYPE, "lora")
    writer.add_float32(Keys.Adapter.LORA_ALPHA, config.lora_alpha)

    stored = read_safetensors(checkpoint.path(_WEIGHTS))
    stored = {key.removeprefix("base_model.model."): tensor for key, tensor in stored.items()}
    weights = Weights(stored, prefix="")
    tensors: dict[str, Tensor] = {}
    for module in _adapted_modules(stored):
        tensors |= _factors(module, weights, config, header)
    path = scratch / "converted.gguf"
    write_gguf(path, writer, tensors, "F32", f"Importing {name}")
    return path


def _check_settings(settings: Json) -> None:
    allowed = {
        "peft_type": ("LORA",),
        "bias": ("none",),
        "init_lora_weights": _INITS_THAT_KEEP_THE_BASE,
    }
    for key, value in settings.items():
        if value and (key in _MUST_BE_UNSET or (key in allowed and value not in allowed[key])):
            raise _not_plain_lora(f"whose {_CONFIG} has {key} = {json.dumps(value)}")


def _adapted_modules(stored: dict[str, Tensor]) -> list[str]:
    modules = set()
    for name in stored:
        if not (match := _TENSOR.fullmatch(name)):
            raise _not_plain_lora(f"with the tensor {name}")
        # PEFT also saves the base's weights of an adapted embedding or output layer.
        if not match["frozen"]:
            modules.add(match["module"])
    if not modules:
        raise ModelError(f"{_WEIGHTS} holds no LoRA weights.")
    return sorted(modules)


def _factors(module: str, weights: Weights, config: _Config, base: Header) -> dict[str, Tensor]:
    target = _target(module, base)
    if target == _EMBEDDING:
        a, b = weights[f"{module}.lora_embedding_A"], weights[f"{module}.lora_embedding_B"]
        a = Tensor.of(a.values().T)  # llama.cpp looks up its rows by token, as in the base's table.
        shape, rank = (a.shape[0], b.shape[0]), a.shape[1]
    else:
        a, b = weights[f"{module}.lora_A.weight"], weights[f"{module}.lora_B.weight"]
        shape, rank = (b.shape[0], a.shape[1]), a.shape[0]
    if shape != base.shapes[target]:
        raise _another_base(f"its {module} is {shape}, and this one's is {base.shapes[target]}")

    if base.architecture in _INTERLEAVED and module.endswith(("q_proj", "k_proj")):
        b = interleave_halves(b, _head_size(base))
    b = Tensor.of(b.values() * config.correction(module, rank))
    return {f"{target}.lora_a": a, f"{target}.lora_b": b}


def _target(module: str, base: Header) -> str:
    """The name of the base's tensor that a module adapts."""
    match = _MODULE.fullmatch(module)
    assert match
    layer, name = match["layer"], match["name"]
    if name not in (LAYER_MODULES if layer else _OUTER_MODULES):
        raise _not_plain_lora(f"of the module {module}")
    # llama.cpp finds an adapter's weights by tensor name, and a tied pair has one name for both.
    if not layer and "output.weight" not in base.shapes:
        raise _not_plain_lora(f"of {module} for a model whose embeddings are tied")

    target = f"blk.{layer}.{LAYER_MODULES[name]}.weight" if layer else _OUTER_MODULES[name]
    if target not in base.shapes:
        raise _another_base(f"this one has no {module}")
    return target


def _head_size(base: Header) -> int:
    heads = base.own("attention.head_count")
    assert isinstance(heads, int)
    return base.shapes["blk.0.attn_q.weight"][0] // heads


def _not_plain_lora(what: str) -> ModelError:
    return ModelError(
        f"Cannot import an adapter {what}. Merge it into its base with PEFT's merge_and_unload, "
        "and serve the result."
    )


def _another_base(difference: str) -> ModelError:
    return ModelError(f"The adapter was trained on another model: {difference}.")
