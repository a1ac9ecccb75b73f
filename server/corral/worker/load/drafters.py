"""Choosing and loading the model that drafts for a generator, if it has one."""

from functools import partial
from pathlib import Path

from msgspec.structs import replace

from corral.backends.llama.context import DecoderContext
from corral.backends.llama.model import Model
from corral.engine.drafts.draft_model import DraftModel
from corral.errors import ModelError
from corral.modelinfo.drafters import MOST_PADDING
from corral.modelinfo.header import read_header
from corral.worker.load.loaded import LoadedModel
from corral.worker.load.sizing import drafter_shape

_COMPARED_TOKENS = 2000


def load_drafter(loaded: LoadedModel) -> DraftModel | None:
    path, model = loaded.spec.draft_path, loaded.model
    if not (path or model.has_mtp_head):
        return None
    new_hook = partial(loaded.kernels.hook, rounds=bool(path)) if loaded.kernels else None
    shape = drafter_shape(mtp_head=not path, new_hook=new_hook)
    drafting = _small_model(loaded, path) if path else model
    context = DecoderContext(drafting, shape.options, threads=loaded.threads, **shape.sizes)
    if path:
        with loaded.lock:
            context.warm_up()
        return DraftModel(context, model.vocab.size, loaded.lock, reads_states=False)
    context.keep_states()  # An MTP head predicts from a token and the hidden state before it.
    return DraftModel(context, model.vocab.size, loaded.lock, reads_states=True)


def _small_model(loaded: LoadedModel, path: str) -> Model:
    gpus = loaded.placement.gpus
    header = read_header(Path(path))
    spec = loaded.loading_of(replace(loaded.spec, path=path), header)
    small = Model(spec, gpus, gpu_layers=-1 if gpus else 0, header=header)
    if small.recurrent or not small.autoregressive:
        raise ModelError(f"model_draft must be an attention model, not a {small.architecture}.")
    ours, theirs = loaded.model.vocab, small.vocab
    common = min(ours.size, theirs.size)
    compared = range(0, common, common // _COMPARED_TOKENS + 1)
    same = all(ours.piece(t) == theirs.piece(t) for t in compared if t not in ours.control)
    if not same or max(ours.size, theirs.size) - common > MOST_PADDING:
        raise ModelError("model_draft has another vocabulary. Use a model of the same family.")
    return small
