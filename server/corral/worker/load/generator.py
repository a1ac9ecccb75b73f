"""Serving a loaded model as a generator."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from corral.backends.llama.adapters import AdapterSwitch
from corral.backends.llama.context import DecoderContext
from corral.backends.llama.options import ContextOptions
from corral.backends.llama.projector import Projector
from corral.backends.llama.tensors import TensorFile
from corral.engine.cache.disk import DiskStateStore
from corral.engine.cache.prefix_cache import PrefixCache
from corral.engine.cache.state_store import RamStateStore
from corral.engine.cache.tiers import Tiers
from corral.engine.drafts import costs as draft_costs
from corral.engine.generate.generator import Generator
from corral.engine.generate.runner import Runner
from corral.engine.generate.shapes import PrefillBudget
from corral.errors import ModelError
from corral.protocol import Facts, Load
from corral.system import free_memory
from corral.worker.load.decisions import read_deciding
from corral.worker.load.drafters import load_drafter
from corral.worker.load.fingerprint import origin_of
from corral.worker.load.loaded import LoadedModel
from corral.worker.load.sizing import ContextSizes
from corral.worker.prepare.generation import ServedGenerator
from corral.worker.prepare.grammars import Grammars
from corral.worker.prepare.media import MediaReader
from corral.worker.prepare.prompts import PromptReader

_PREFILL_TOKENS_PER_STEP = 512
_WHOLE_PICTURE_TOKENS = 1280
"""The batch size of a model that must read a picture in one call."""
_RECURRENT_DRAFT_TOKENS = 3
"""A recurrent model keeps a whole state for each drafted token, in every slot."""
_MOST_RAM_STORE_BYTES = 4 * 2**30


def serve(loaded: LoadedModel) -> ServedGenerator:
    spec, model, threads, options = loaded.spec, loaded.model, loaded.threads, loaded.options
    if not model.autoregressive:
        raise loaded.no_pooling()
    # All else that takes memory comes first, since the KV memory is sized by what is left.
    projector = _projector(loaded, Path(spec.projector)) if spec.projector else None
    drafter = load_drafter(loaded)
    if drafter and model.recurrent:
        options = replace(options, undo_limit=_RECURRENT_DRAFT_TOKENS)
    sizes = loaded.sizes(spec, options)

    context = _context(loaded, options, sizes, projector)
    if loaded.kernels:
        with loaded.lock:
            context.warm_up()
    if drafter and drafter.reads_states:
        context.keep_states()
    if drafter and spec.draft_path and context.undo_limit == 0:
        raise ModelError(f"A {model.architecture} cannot take a draft back. Remove model_draft.")
    budget, adapters = PrefillBudget(_prefill_tokens(loaded)), AdapterSwitch(context, spec.adapters)
    runner = Runner(
        context, budget, adapters, projector, drafter, loaded.lock, loaded.free_cores.threads
    )
    # Where attention reads every cell, idle sequences slow each step and are better kept in RAM.
    crowded = model.attends and not context.skips_idle_cells
    ram, disk = _ram_store(spec, sizes, crowded), _disk_store(spec)
    tiers = Tiers(PrefixCache(context), ram, disk, crowded=crowded)
    media = MediaReader(projector, context.batch_size) if projector else None
    facts = _facts(loaded, sizes, context)
    return ServedGenerator(
        facts,
        loaded.tokenizer,
        Generator(runner, tiers, loaded.lock.is_shared, sizes.parallel, threads),
        PromptReader(loaded.tokenizer, facts, media),
        Grammars(loaded.tokenizer),
        has_adapters=bool(spec.adapters),
    )


def _projector(loaded: LoadedModel, path: Path) -> Projector:
    kernels, on_gpu = loaded.kernels, bool(loaded.placement.gpus)
    load = partial(Projector, loaded.model, loaded.spec, loaded.threads, on_gpu=on_gpu, pauses=True)
    if on_gpu or not kernels:
        return load()
    # mtmd reads its weights into memory, where the kernels' copy would be a second one.
    release = partial(kernels.release_originals, TensorFile(path))
    return load(hook=kernels.hook(loaded.threads, for_projector=True), after_encoding=release)


def _prefill_tokens(loaded: LoadedModel) -> int:
    tokens = loaded.spec.n_batch or _PREFILL_TOKENS_PER_STEP
    # With a sliding window, a call must be a single pass, so `n_ubatch` limits the whole call.
    # In planning a call's later passes, llama.cpp frees window cells that its first one needs.
    return min(tokens, loaded.spec.n_ubatch or tokens) if loaded.model.window else tokens


def _context(
    loaded: LoadedModel, options: ContextOptions, sizes: ContextSizes, projector: Projector | None
) -> DecoderContext:
    batch_size = _prefill_tokens(loaded) + max(sizes.parallel, draft_costs.MOST_TOKENS)
    if projector and projector.sees_whole:
        batch_size = max(batch_size, _WHOLE_PICTURE_TOKENS)
    elif loaded.spec.n_ubatch and not loaded.model.window:
        options = replace(options, n_ubatch=max(loaded.spec.n_ubatch, sizes.slots))
    return loaded.decoder(options, cells=sizes.kv_size, slots=sizes.slots, batch_size=batch_size)


def _facts(loaded: LoadedModel, sizes: ContextSizes, context: DecoderContext) -> Facts:
    vocab = loaded.model.vocab
    infills = None not in (vocab.fim_prefix, vocab.fim_suffix, vocab.fim_middle)
    facts = loaded.facts(sizes.ctx_size, sizes.parallel)
    facts.abilities = loaded.file.generator_abilities(infills)
    facts.kv_size, facts.rewinds = sizes.kv_size, context.rewinds
    # With M-RoPE a picture's cells share one position, and so attention cannot put them in order.
    repeats_positions = loaded.spec.projector and not loaded.model.positions_are_linear
    facts.batch_invariant = context.is_batch_invariant and not repeats_positions
    if "decide" in facts.abilities:
        facts.deciding = read_deciding(loaded.header, loaded.tokenizer)
    return facts


def _ram_store(spec: Load, sizes: ContextSizes, crowded: bool) -> RamStateStore | None:
    size = spec.cache_ram
    if size is None:
        wanted = sizes.kv_bytes if crowded else sizes.kv_bytes // 3
        size = min(wanted, free_memory() // 8, _MOST_RAM_STORE_BYTES)
    return RamStateStore(size) if size else None


def _disk_store(spec: Load) -> DiskStateStore | None:
    if not spec.cache_disk:
        return None
    try:
        return DiskStateStore(Path(spec.state_folder), spec.cache_disk, origin_of(spec))
    except OSError as error:
        raise ModelError(f"cache_disk cannot use {error.filename}: {error.strerror}.") from error
