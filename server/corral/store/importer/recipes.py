"""The architectures that can be imported."""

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
        raise Unsupported(f"the architecture '{model_type}' (only {', '.join(RECIPES)})")
    recipe = RECIPES[model_type]
    checkpoint.require(quantization_config=({},))
    if not recipe.follows_custom_code:
        # auto_map brings the repository's own code, which may compute anything.
        checkpoint.require(auto_map=({},))
    if recipe is Qwen3 and is_qwen3_reranker(checkpoint):
        return Qwen3Reranker(checkpoint)
    return recipe(checkpoint)
