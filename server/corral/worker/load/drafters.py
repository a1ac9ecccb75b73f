"""Choosing and loading the model that drafts for a generator, if it has one."""

from typing import Any

from msgspec.structs import replace

from corral.backends.llama.context import DecoderContext
from corral.backends.llama.model import Model
from corral.engine.drafts.draft_model import SLOTS, WINDOW, DraftModel
from corral.errors import ModelError
from corral.worker.load.loaded import LoadedModel

_UNDO_STEPS = 3
"""A recurrent model keeps a whole state for each drafted token, in every slot."""
_MOST_PADDING = 128
_COMPARED_TOKENS = 2000


def load_drafter(loaded: LoadedModel) -> DraftModel | None:
    """It comes before the KV memory is sized, since it takes memory and makes slots larger."""
    spec, model = loaded.spec, loaded.model
    if not (spec.draft_path or model.has_head):
        return None
    sizes: dict[str, Any] = {"cells": SLOTS * WINDOW, "slots": SLOTS, "threads": loaded.threads}
    sizes |= {"batch_size": SLOTS * WINDOW // 2, "n_ubatch": WINDOW // 2}
    if model.recurrent:
        loaded.parameters["n_rs_seq"] = _UNDO_STEPS
    if spec.draft_path:
        context = DecoderContext(_small_model(loaded, spec.draft_path), **sizes)
        return DraftModel(context, model.vocab.size, loaded.turn, reads_states=False)
    context = DecoderContext.of_head(model, **sizes)
    return DraftModel(
        context, model.vocab.size, loaded.turn, reads_states=True, before_call=loaded.layouts.fit
    )


def _small_model(loaded: LoadedModel, path: str) -> Model:
    gpus = loaded.placement.gpu_names
    small = Model(replace(loaded.spec, path=path), gpus, gpu_layers=-1 if gpus else 0)
    if small.recurrent or not small.autoregressive:
        raise ModelError(f"model_draft must be an attention model, not a {small.architecture}.")
    ours, theirs = loaded.model.vocab, small.vocab
    common = min(ours.size, theirs.size)
    compared = range(0, common, common // _COMPARED_TOKENS + 1)
    same = all(ours.piece(t) == theirs.piece(t) for t in compared if t not in ours.control)
    if not same or max(ours.size, theirs.size) - common > _MOST_PADDING:
        raise ModelError("model_draft has another vocabulary. Use a model of the same family.")
    return small
