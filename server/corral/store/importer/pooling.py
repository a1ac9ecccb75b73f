"""How sentence-transformers turns a model's token vectors into one."""

import msgspec
from gguf import PoolingType

from corral.store.importer.checkpoint import Checkpoint, Json, Unsupported

_MODES = {"mean": PoolingType.MEAN, "cls": PoolingType.CLS, "lasttoken": PoolingType.LAST}
_MODE_FLAG = "pooling_mode_"
_FLAGGED_MODES = {"mean_tokens": "mean", "cls_token": "cls"}


class _Module(msgspec.Struct):
    type: str
    path: str


def read_pooling(checkpoint: Checkpoint) -> PoolingType | None:
    """The pooling that modules.json names, if any."""
    if "modules.json" not in checkpoint.files.names:
        return None
    _refuse_default_prompt(checkpoint)

    pooling = None
    for module in checkpoint.read("modules.json", list[_Module]):
        package, kind = module.type.partition(".")[0], module.type.rpartition(".")[2]
        # Normalize needs nothing here: each request says how its vectors are normalised.
        if package != "sentence_transformers" or kind not in (
            "Transformer",
            "Pooling",
            "Normalize",
        ):
            raise Unsupported(f"a model with the module {module.type}")
        if kind == "Pooling":
            pooling = _parse_pooling(checkpoint.read(f"{module.path}/config.json", Json))
    return pooling


def _parse_pooling(config: Json) -> PoolingType:
    if not config.get("include_prompt", True):
        raise Unsupported("a model whose pooling has include_prompt = false")

    flags = [
        key.removeprefix(_MODE_FLAG) for key in config if key.startswith(_MODE_FLAG) and config[key]
    ]
    modes = config.get("pooling_mode") or [_FLAGGED_MODES.get(flag, flag) for flag in flags]
    mode = modes if isinstance(modes, str) else "+".join(modes) or "mean"
    if mode not in _MODES:
        raise Unsupported(f"a model with {mode} pooling")
    return _MODES[mode]


def _refuse_default_prompt(checkpoint: Checkpoint) -> None:
    config = checkpoint.read_optional("config_sentence_transformers.json")
    if (config.get("prompts") or {}).get(config.get("default_prompt_name")):
        raise Unsupported("a model whose default_prompt_name puts a prompt before every input")
