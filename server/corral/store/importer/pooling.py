"""How sentence-transformers prompts a model, and turns its token vectors into one."""

import msgspec
from gguf import GGUFWriter, PoolingType

from corral.errors import ModelError
from corral.modelinfo.model_file import PROMPTS_KEY
from corral.protocol.embedding_prompts import EmbeddingPrompts
from corral.store.importer.checkpoint import Checkpoint, Json, Unsupported

_CONFIG = "config_sentence_transformers.json"
_KNOWN_MODULES = ("Transformer", "Pooling", "Normalize")
_MODES = {"mean": PoolingType.MEAN, "cls": PoolingType.CLS, "lasttoken": PoolingType.LAST}
_MODE_FLAG = "pooling_mode_"
_FLAGGED_MODES = {"mean_tokens": "mean", "cls_token": "cls"}


class _Module(msgspec.Struct):
    type: str
    path: str


class _Config(msgspec.Struct):
    prompts: dict[str, str | None] | None = None
    default_prompt_name: str | None = None


def write_pooling(writer: GGUFWriter, checkpoint: Checkpoint, pooling: PoolingType) -> None:
    """An embedder's prompts are written even if it has none, so that its file says so."""
    writer.add_pooling_type(pooling)
    if pooling != PoolingType.RANK:
        writer.add_string(PROMPTS_KEY, msgspec.json.encode(_read_prompts(checkpoint)).decode())


def read_pooling(checkpoint: Checkpoint) -> PoolingType | None:
    """The pooling that modules.json names, if any."""
    if "modules.json" not in checkpoint.files.names:
        return None

    pooling = None
    for module in checkpoint.read("modules.json", list[_Module]):
        package, kind = module.type.partition(".")[0], module.type.rpartition(".")[2]
        # Normalize needs nothing here: each request says how its vectors are normalised.
        if package != "sentence_transformers" or kind not in _KNOWN_MODULES:
            raise Unsupported(f"a model with the module {module.type}")
        if kind == "Pooling":
            config = checkpoint.read(f"{module.path}/config.json", Json)
            pooling = _parse_pooling(config, checkpoint)
    return pooling


def _parse_pooling(config: Json, checkpoint: Checkpoint) -> PoolingType:
    flags = [
        key.removeprefix(_MODE_FLAG) for key in config if key.startswith(_MODE_FLAG) and config[key]
    ]
    modes = config.get("pooling_mode") or [_FLAGGED_MODES.get(flag, flag) for flag in flags]
    mode = modes if isinstance(modes, str) else "+".join(modes) or "mean"
    if mode not in _MODES:
        raise Unsupported(f"a model with {mode} pooling")
    # llama.cpp pools over all of an input's tokens. The last one is never part of the prompt.
    leaves_prompt_out = mode != "lasttoken" and not config.get("include_prompt", True)
    if leaves_prompt_out and any(_read_prompts(checkpoint).prompts.values()):
        raise Unsupported(f"a model with prompts, {mode} pooling and include_prompt = false")
    return _MODES[mode]


def has_default_prompt(checkpoint: Checkpoint) -> bool:
    return bool(_read_prompts(checkpoint).text(None))


def _read_prompts(checkpoint: Checkpoint) -> EmbeddingPrompts:
    # sentence-transformers reads this file only for a model that lists its modules.
    if not {"modules.json", _CONFIG} <= checkpoint.files.names:
        return EmbeddingPrompts()
    config = checkpoint.read(_CONFIG, _Config)
    prompts = {name: text or "" for name, text in (config.prompts or {}).items()}
    if (default := config.default_prompt_name) and default not in prompts:
        raise ModelError(f"{_CONFIG} has no prompt for its default_prompt_name, {default!r}.")
    return EmbeddingPrompts(prompts, default)
