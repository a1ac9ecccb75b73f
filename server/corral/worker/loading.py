"""Serving a model file as what it turns out to be: a generator, an embedder or a reranker."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from corral.abilities import generator_abilities, is_piper, only_speaks, pooling_of
from corral.engine import speculation
from corral.engine.cache import PrefixCache
from corral.engine.disk import DiskShelf
from corral.engine.encoder import Encoder, Segments
from corral.engine.generator import Generator
from corral.engine.runner import Runner
from corral.engine.shapes import PromptBudget
from corral.engine.shelf import HostShelf
from corral.engine.tiers import Tiers
from corral.errors import ModelError
from corral.llama.adapters import AdapterSwitch
from corral.llama.context import PROBE, DecoderContext, PoolingName
from corral.llama.model import Model
from corral.llama.projector import Projector
from corral.llama.tensors import TensorFile
from corral.machine import free_memory
from corral.protocol import Ability, Load
from corral.worker import host
from corral.worker.drafters import load_drafter
from corral.worker.encoding import ServedEncoder
from corral.worker.fingerprint import fingerprint
from corral.worker.generation import ServedGenerator
from corral.worker.grammars import Grammars
from corral.worker.lanes import make_lanes
from corral.worker.loaded import Loaded
from corral.worker.media import MediaReader
from corral.worker.pairs import CrossEncoderPairs, TemplatePairs
from corral.worker.prompts import PromptReader
from corral.worker.served import Served
from corral.worker.sizing import Sizes

_PROMPT_TOKENS_PER_STEP = 512
_WHOLE_PICTURE_TOKENS = 1280
"""The batch size of a model that must read a picture in one call."""
_INPUTS_PER_PACK = 64
_MOST_LANES = 4
_LONGEST_SINGLE_PASS = 8192
"""Unless `ctx_size` says more: a bidirectional model's memory grows as an input's square."""
_MOST_PARKED_BYTES = 4 * 2**30


def load(spec: Load, progress: Callable[[float], None]) -> Served:
    if is_piper(Path(spec.path)):
        from corral.worker.speaking import serve_piper  # It needs the speech extra.

        return serve_piper(spec)
    with _turn_at_gpus(spec):
        loaded = Loaded(spec, progress)
        if only_speaks(loaded.projector_header, loaded.template):
            from corral.worker.speaking import serve_backbone

            return serve_backbone(loaded)
        if not (pooling := _pooling(loaded)):
            return _generator(loaded)
        if spec.adapters:
            raise ModelError("Adapters go with models that generate, and this one encodes.")
        return _encoder(loaded, pooling)


def _turn_at_gpus(spec: Load) -> AbstractContextManager[None]:
    """Models that loaded at once would each plan to fill the same free memory."""
    if spec.turns_folder and any(device.kind != "cpu" for device in host.devices()):
        return host.Turn(Path(spec.turns_folder, "gpus"))
    return nullcontext()


def _pooling(loaded: Loaded) -> PoolingName | None:
    model = loaded.model
    pooling = pooling_of(loaded.header, loaded.spec.pooling_type)
    if not pooling and not model.autoregressive:
        raise ModelError(
            f"This {model.architecture} model does not generate text token by token, and its "
            "file names no pooling. If it is an embedding model, set its pooling_type."
        )
    return pooling


def _generator(loaded: Loaded) -> ServedGenerator:
    spec, model, threads = loaded.spec, loaded.model, loaded.threads
    on_gpu = bool(loaded.placement.gpus)
    projector = Projector(model, spec, threads, on_gpu=on_gpu) if spec.projector else None
    drafter = load_drafter(loaded)
    loaded.add_layout(partial(_decode_a_token, model))
    sizes = loaded.sizes(spec)
    prompt_tokens = spec.n_batch or _PROMPT_TOKENS_PER_STEP
    if spec.n_ubatch and model.window:
        # In planning a call's later passes, llama.cpp frees window cells that its first one needs.
        prompt_tokens = min(prompt_tokens, spec.n_ubatch)
    batch_size = max(prompt_tokens + sizes.parallel, speculation.MOST_TOKENS)
    if projector and projector.sees_whole:
        batch_size = max(batch_size, _WHOLE_PICTURE_TOKENS)
    elif spec.n_ubatch and not model.window:
        loaded.parameters["n_ubatch"] = max(spec.n_ubatch, sizes.slots)
    context = DecoderContext(
        model,
        cells=sizes.kv_size,
        slots=sizes.slots,
        batch_size=batch_size,
        threads=threads,
        **loaded.parameters,
    )
    loaded.pin(context)
    if drafter and drafter.reads_states:
        context.keep_states()
    if drafter and spec.draft_path and context.undo_limit == 0:
        raise ModelError(f"A {model.architecture} cannot take a draft back. Remove model_draft.")
    adapters = AdapterSwitch(context, spec.adapters)
    runner = Runner(
        context,
        PromptBudget(prompt_tokens),
        adapters,
        loaded.layouts,
        projector,
        drafter,
        loaded.turn,
    )
    cache = PrefixCache(context)
    crowded = model.attends and not context.skips_idle_cells
    tiers = Tiers(cache, _host_shelf(spec, sizes, crowded), _disk_shelf(spec), crowded=crowded)
    media = MediaReader(projector, context.batch_size) if projector else None
    return ServedGenerator(
        loaded.facts(_generator_abilities(loaded), sizes, context.rewinds),
        loaded.tokenizer,
        Generator(runner, cache, tiers, parallel=sizes.parallel, threads=threads),
        PromptReader(loaded.tokenizer, sizes.ctx_size, context.rewinds, media),
        Grammars(loaded.tokenizer),
    )


def _decode_a_token(model: Model, **parameters: Any) -> None:
    DecoderContext(model, **PROBE, **parameters).decode([(0, [0], 0, 1)])


def _generator_abilities(loaded: Loaded) -> list[Ability]:
    vocab, senses = loaded.model.vocab, loaded.projector_header
    infills = None not in (vocab.fim_prefix, vocab.fim_suffix, vocab.fim_middle)
    return generator_abilities(loaded.header, senses, loaded.template, infills=infills)


def _host_shelf(spec: Load, sizes: Sizes, crowded: bool) -> HostShelf | None:
    size = spec.cache_ram
    if size is None:
        wanted = sizes.kv_bytes if crowded else sizes.kv_bytes // 3
        size = min(wanted, free_memory() // 8, _MOST_PARKED_BYTES)
    return HostShelf(size) if size else None


def _disk_shelf(spec: Load) -> DiskShelf | None:
    if not spec.cache_disk:
        return None
    try:
        return DiskShelf(Path(spec.state_folder), spec.cache_disk, fingerprint(spec))
    except OSError as error:
        raise ModelError(f"cache_disk cannot use {error.filename}: {error.strerror}.") from error


def _encoder(loaded: Loaded, pooling: PoolingName) -> ServedEncoder:
    spec, model = loaded.spec, loaded.model
    pairs = _pairs(loaded) if pooling == "rank" else None
    if model.autoregressive:  # It has a KV memory, and so can take an input in several passes.
        size = loaded.sizes(replace(spec, kv_size=None, parallel=1)).ctx_size
        batch_size, slots, lanes = min(size, _PROMPT_TOKENS_PER_STEP), _INPUTS_PER_PACK, 1
        if model.recurrent:
            slots = 1
    else:
        size = batch_size = min(spec.ctx_size or _LONGEST_SINGLE_PASS, model.trained_ctx_size)
        several = not (loaded.placement.gpus or spec.cpu_strict)
        slots, lanes = _INPUTS_PER_PACK, min(loaded.threads, _MOST_LANES) if several else 1
    contexts = make_lanes(loaded, pooling, lanes, size=size, batch_size=batch_size, slots=slots)
    facts = loaded.facts(["rerank" if pairs else "embed"], Sizes(size, 0, slots, slots, 0))
    engine = Encoder(contexts, loaded.threads, _segments(loaded) if pairs else None, loaded.turn)
    return ServedEncoder(facts, loaded.tokenizer, engine, pairs)


def _pairs(loaded: Loaded) -> CrossEncoderPairs | TemplatePairs:
    """Refuses a reranker whose scores would not be the original model's."""
    model = loaded.model
    if model.autoregressive:
        template = model.metadata("tokenizer.chat_template.rerank") or ""
        if model.label_count != 2 or not 0 <= template.find("{query}") < template.find(
            "{document}"
        ):
            raise ModelError("This reranker lacks its `rerank` template or its yes and no outputs.")
        return TemplatePairs(loaded.tokenizer, template)
    if model.label_count != 1:
        raise ModelError(f"This classifier has {model.label_count} labels; a reranker has one.")
    if model.architecture == "bert" and "cls.weight" not in loaded.header.tensors:
        raise ModelError(
            "This file lost the reranker's pooler when it was converted, so its scores would "
            "be wrong. Serve the original safetensors repository or folder instead, which "
            "corral imports whole: corral serve cross-encoder/ms-marco-MiniLM-L6-v2, say."
        )
    return CrossEncoderPairs(loaded.tokenizer)


def _segments(loaded: Loaded) -> Segments | None:
    model = loaded.model
    if not model.vocab.word_pieces or "token_types.weight" not in loaded.header.tensors:
        return None
    tensors = TensorFile(model.path)
    segments = tensors.table("token_types.weight", model.dimensions)
    if len(segments) < 2:
        return None
    return Segments(tensors.table("token_embd.weight", model.dimensions), segments)
