"""The architectures that can be imported."""

from corral.store.importer.checkpoint import Checkpoint, Unsupported
from corral.store.importer.decoders import Llama, Mistral, Qwen2, Qwen3
from corral.store.importer.encoders import Bert, XlmRoberta
from corral.store.importer.recipe import Recipe

_BY_MODEL_TYPE: dict[str, type[Recipe]] = {
    "llama": Llama,
    "mistral": Mistral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "bert": Bert,
    "xlm-roberta": XlmRoberta,
}


def recipe_for(checkpoint: Checkpoint) -> Recipe:
    model_type = checkpoint.config.get("model_type")
    if model_type not in _BY_MODEL_TYPE:
        raise Unsupported(f"the architecture '{model_type}' (only {', '.join(_BY_MODEL_TYPE)})")
    # auto_map brings the repository's own code, which may compute anything.
    checkpoint.require(quantization_config=({},), auto_map=({},))
    return _BY_MODEL_TYPE[model_type](checkpoint)
