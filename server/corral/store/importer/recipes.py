"""The architectures that can be imported."""

from importlib.resources import files

from corral.errors import ModelError
from corral.store.importer.checkpoint import Checkpoint, Unsupported
from corral.store.importer.decoders import Llama, Mistral, Qwen2, Qwen3, SmolLM3
from corral.store.importer.encoders import Bert, XlmRoberta
from corral.store.importer.nomic import NomicBert
from corral.store.importer.recipe import Recipe
from corral.store.importer.rerankers import Qwen3Reranker, is_qwen3_reranker
from corral.store.importer.vision import Idefics3

RECIPES: dict[str, type[Recipe]] = {
    "llama": Llama,
    "mistral": Mistral,
    "smollm3": SmolLM3,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "idefics3": Idefics3,
    "smolvlm": Idefics3,
    "bert": Bert,
    "xlm-roberta": XlmRoberta,
    "nomic_bert": NomicBert,
}
"""The recipes, by the `model_type` of config.json."""


def recipe_for(checkpoint: Checkpoint) -> Recipe:
    model_type = checkpoint.config.get("model_type")
    if model_type not in RECIPES:
        if not _may_be_convertible(checkpoint):
            raise ModelError(
                f"llama.cpp does not have the architecture '{model_type}' "
                f"({checkpoint.model_class}), so corral cannot run this model in any format."
            )
        raise Unsupported(f"the architecture '{model_type}' (only {', '.join(RECIPES)})")
    recipe = RECIPES[model_type]
    checkpoint.require(quantization_config=({},))
    if not recipe.follows_custom_code:
        # auto_map brings the repository's own code, which may compute anything.
        checkpoint.require(auto_map=({},))
    if recipe is Qwen3 and is_qwen3_reranker(checkpoint):
        return Qwen3Reranker(checkpoint)
    return recipe(checkpoint)


def _may_be_convertible(checkpoint: Checkpoint) -> bool:
    """Whether llama.cpp's converter takes the model's class, or config.json names none.

    `convertible.txt` has the keys of `TEXT_MODEL_MAP` in the pinned llama.cpp's `conversion`.
    """
    configs = (checkpoint.config, checkpoint.section("text_config").config)
    classes = {str(name) for config in configs for name in config.get("architectures") or ()}
    known = (files(__package__) / "convertible.txt").read_text().split()
    return not classes or not classes.isdisjoint(known)
