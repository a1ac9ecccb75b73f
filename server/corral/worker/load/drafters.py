"""Loading the model or the head that drafts for a generator."""

from functools import partial

from msgspec.structs import replace

from corral.backends.llama.context import DecoderContext
from corral.backends.llama.model import Model
from corral.engine.drafts.assistant import Assistant, Drafter
from corral.engine.drafts.draft_model import DraftModel
from corral.errors import ModelError
from corral.modelinfo.drafters import MOST_PADDING
from corral.worker.load.loaded import LoadedModel
from corral.worker.load.sizing import drafter_shape

_COMPARED_TOKENS = 2000


def load_drafter(loaded: LoadedModel, served: DecoderContext) -> Drafter:
    path, kind, model = loaded.spec.draft_path, loaded.file.drafter_kind, loaded.model
    if path and served.undo_limit == 0:
        raise ModelError(f"A {model.architecture} cannot take a draft back. Remove model_draft.")
    new_hook = partial(loaded.kernels.hook, rounds=bool(path)) if loaded.kernels else None
    shape = drafter_shape(kind, loaded.shapes[0], new_hook)
    drafting = _load_file(loaded, path) if path else model
    context = DecoderContext(
        drafting, shape.options, beside=served, threads=loaded.threads, **shape.sizes
    )
    if is_head := kind != "model":  # A head predicts from a token and the hidden state before it.
        context.keep_states()
        # Gemma 4 skips its last layers for the tokens of a prompt, unless their states are wanted.
        served.keep_states(only_of_outputs=kind == "assistant")
    with loaded.lock:
        context.warm_up()
    vocab_size = min(model.vocab.size, drafting.vocab.size)
    if kind == "assistant":
        return Assistant(context, vocab_size, loaded.lock)
    return DraftModel(context, vocab_size, loaded.lock, reads_states=is_head)


def _load_file(loaded: LoadedModel, path: str) -> Model:
    gpus, header = loaded.placement.gpus, loaded.file.drafter
    spec = loaded.loading_of(replace(loaded.spec, path=path), header)
    is_head = loaded.file.drafter_kind != "model"
    drafting = Model(spec, gpus, gpu_layers=-1 if gpus else 0, header=header, mtp_head=is_head)
    ours, theirs = loaded.model.vocab, drafting.vocab
    common = min(ours.size, theirs.size)
    compared = range(0, common, common // _COMPARED_TOKENS + 1)
    same = all(ours.piece(t) == theirs.piece(t) for t in compared if t not in ours.control)
    if not same or max(ours.size, theirs.size) - common > MOST_PADDING:
        raise ModelError("The draft model has another vocabulary. Use one of the same family.")
    return drafting
