"""Serving a model file as what it turns out to be: a generator, an embedder or a reranker."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from corral.backends.llama.adapters import AdapterSwitch
from corral.backends.llama.context import PROBE, DecoderContext, PoolingName
from corral.backends.llama.devices import list_devices
from corral.backends.llama.model import Model
from corral.backends.llama.projector import Projector
from corral.engine.cache.disk import DiskStateStore
from corral.engine.cache.prefix_cache import PrefixCache
from corral.engine.cache.state_store import RamStateStore
from corral.engine.cache.tiers import Tiers
from corral.engine.drafts import costs as speculation
from corral.engine.generate.generator import Generator
from corral.engine.generate.runner import Runner
from corral.engine.generate.shapes import PromptBudget
from corral.errors import ModelError
from corral.modelinfo.abilities import generator_abilities, is_piper, only_speaks, pooling_of
from corral.protocol import Ability, Load
from corral.system import confine_to, free_memory
from corral.worker import host
from corral.worker.load.drafters import load_drafter
from corral.worker.load.encoder import serve_encoder
from corral.worker.load.fingerprint import origin_of
from corral.worker.load.loaded import LoadedModel
from corral.worker.load.sizing import ContextSizes
from corral.worker.prepare.generation import ServedGenerator
from corral.worker.prepare.grammars import Grammars
from corral.worker.prepare.media import MediaReader
from corral.worker.prepare.prompts import PromptReader
from corral.worker.served import Served

_PROMPT_TOKENS_PER_STEP = 512
_WHOLE_PICTURE_TOKENS = 1280
"""The batch size of a model that must read a picture in one call."""
_MOST_PARKED_BYTES = 4 * 2**30


def load(spec: Load, progress: Callable[[float], None]) -> Served:
    if spec.cpu_mask:
        confine_to(spec.cpu_mask)
    if is_piper(Path(spec.path)):
        from corral.worker.load.speech import serve_piper  # It needs the speech extra.

        return serve_piper(spec)
    with _turn_at_gpus(spec):
        loaded = LoadedModel(spec, progress)
        if only_speaks(loaded.projector_header, loaded.template):
            from corral.worker.load.speech import serve_backbone

            return serve_backbone(loaded)
        if not (pooling := _pooling(loaded)):
            return _generator(loaded)
        if spec.adapters:
            raise ModelError("Adapters go with models that generate, and this one encodes.")
        return serve_encoder(loaded, pooling)


def _turn_at_gpus(spec: Load) -> AbstractContextManager[None]:
    """Models that loaded at once would each plan to fill the same free memory."""
    if spec.turns_folder and any(device.kind != "cpu" for device in list_devices()):
        return host.ComputeLock(Path(spec.turns_folder, "gpus"))
    return nullcontext()


def _pooling(loaded: LoadedModel) -> PoolingName | None:
    model = loaded.model
    pooling = pooling_of(loaded.header, loaded.spec.pooling_type)
    if not pooling and not model.autoregressive:
        raise ModelError(
            f"This {model.architecture} model does not generate text token by token, and its "
            "file names no pooling. If it is an embedding model, set its pooling_type."
        )
    return pooling


def _generator(loaded: LoadedModel) -> ServedGenerator:
    spec, model, threads = loaded.spec, loaded.model, loaded.threads
    on_gpu = bool(loaded.placement.gpus)
    projector = (
        Projector(model, spec, threads, on_gpu=on_gpu, pauses=True) if spec.projector else None
    )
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
        Generator(
            runner, cache, tiers, loaded.turn.is_shared, parallel=sizes.parallel, threads=threads
        ),
        PromptReader(loaded.tokenizer, sizes.ctx_size, context.rewinds, media),
        Grammars(loaded.tokenizer),
        tiers.disk,
        has_adapters=bool(spec.adapters),
    )


def _decode_a_token(model: Model, **parameters: Any) -> None:
    DecoderContext(model, **PROBE, **parameters).decode([(0, [0], 0, 1)])


def _generator_abilities(loaded: LoadedModel) -> list[Ability]:
    vocab, senses = loaded.model.vocab, loaded.projector_header
    infills = None not in (vocab.fim_prefix, vocab.fim_suffix, vocab.fim_middle)
    return generator_abilities(loaded.header, senses, loaded.template, infills=infills)


def _host_shelf(spec: Load, sizes: ContextSizes, crowded: bool) -> RamStateStore | None:
    size = spec.cache_ram
    if size is None:
        wanted = sizes.kv_bytes if crowded else sizes.kv_bytes // 3
        size = min(wanted, free_memory() // 8, _MOST_PARKED_BYTES)
    return RamStateStore(size) if size else None


def _disk_shelf(spec: Load) -> DiskStateStore | None:
    if not spec.cache_disk:
        return None
    try:
        return DiskStateStore(Path(spec.state_folder), spec.cache_disk, origin_of(spec))
    except OSError as error:
        raise ModelError(f"cache_disk cannot use {error.filename}: {error.strerror}.") from error
