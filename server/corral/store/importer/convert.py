"""One import, from start to finish."""

from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

from gguf import GGUFWriter

from corral.errors import ModelError
from corral.store import weight_types
from corral.store.files import Files
from corral.store.importer.checkpoint import Checkpoint
from corral.store.importer.generation import write_chat_templates, write_sampling_defaults
from corral.store.importer.output import start_gguf, write_gguf
from corral.store.importer.pooling import write_pooling
from corral.store.importer.recipe import Projector, Recipe
from corral.store.importer.recipes import recipe_for
from corral.store.importer.special_tokens import write_special_tokens
from corral.store.importer.tensors import Tensor, Weights, read_tensors
from corral.store.importer.tokenizer import read_tokenizer
from corral.store.importer.vocabulary import write_vocabulary
from corral.store.importer.whisper import convert_whisper
from corral.store.progress import progress

_SECONDS_BETWEEN_UPDATES = 0.1


def convert(files: Files, name: str, tag: str | None, scratch: Path) -> tuple[Path, Path | None]:
    """Write the model and any projector in `scratch`. Refusals precede the weights' download."""
    checkpoint = Checkpoint(files, name)
    path = scratch / "converted.gguf"
    if checkpoint.config.get("model_type") == "whisper":
        return convert_whisper(checkpoint, tag, path), None
    recipe = recipe_for(checkpoint)
    default = weight_types.ENCODER_DEFAULT if recipe.pooling else weight_types.GENERATOR_DEFAULT
    weight_type = weight_types.parse_weight_type(tag or default)
    writer = _describe(checkpoint, recipe)

    stored = read_tensors(checkpoint)
    tensors = recipe.tensors(Weights(stored, recipe.prefix))
    if (rows := tensors["token_embd.weight"].shape[0]) != recipe.vocab_size:
        raise ModelError(
            f"The weights embed {rows} tokens but config.json's vocab_size is {recipe.vocab_size}."
        )
    if weight_type in weight_types.WRITTEN_DIRECTLY:
        write_gguf(path, writer, tensors, weight_type, f"Importing {name} as {weight_type}")
    else:
        write_gguf(path, writer, tensors, _lossless_type(tensors), f"Importing {name}")
        path = _quantize(path, weight_type, f"Quantizing {name} to {weight_type}")

    if recipe.projector is None:
        return path, None
    projector = scratch / "projector.gguf"
    _write_projector(projector, recipe.projector, Weights(stored, recipe.projector.prefix), name)
    return path, projector


def _write_projector(path: Path, projector: Projector, weights: Weights, name: str) -> None:
    writer = start_gguf("mmproj", projector.architecture, name)
    projector.describe(writer)
    tensors = projector.tensors(weights)
    write_gguf(path, writer, tensors, weight_types.PROJECTOR, f"Importing the projector of {name}")


def _describe(checkpoint: Checkpoint, recipe: Recipe) -> GGUFWriter:
    writer = start_gguf("model", recipe.architecture, checkpoint.name)
    recipe.describe(writer)

    tokenizer = read_tokenizer(checkpoint, recipe.tokenizer_class, recipe.vocab_size)
    write_vocabulary(writer, tokenizer.spec, recipe.vocab_size)
    write_special_tokens(writer, tokenizer, checkpoint)
    if recipe.pooling is None:
        write_chat_templates(writer, checkpoint, tokenizer.settings)
        write_sampling_defaults(writer, checkpoint)
    else:
        write_pooling(writer, checkpoint, recipe.pooling)
    return writer


def _lossless_type(tensors: dict[str, Tensor]) -> str:
    stored = {tensor.dtype for tensor in tensors.values() if len(tensor.shape) > 1}
    return stored.pop() if stored in ({"F16"}, {"BF16"}) else "F32"


def _quantize(source: Path, weight_type: str, title: str) -> Path:
    # The import is here because only these weight types need llama.cpp loaded.
    from corral.backends.llama.quantize import quantize

    target = source.with_name("quantized.gguf")
    target.touch()
    # It runs on a thread, because a signal is not handled until the main thread is back in Python.
    executor = ThreadPoolExecutor(1)
    job = executor.submit(quantize, source, target, weight_type)
    executor.shutdown(wait=False)
    with progress(title, None) as advance:
        reported = 0
        while wait([job], _SECONDS_BETWEEN_UPDATES).not_done:
            written = target.stat().st_size
            advance(written - reported)
            reported = written
    job.result()
    return target
