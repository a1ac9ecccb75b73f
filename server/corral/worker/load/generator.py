"""Serving a loaded model as a generator."""

from functools import partial
from pathlib import Path

from msgspec.structs import replace

from corral.backends.llama.adapters import AdapterSwitch
from corral.backends.llama.context import DecoderContext, skips_idle_cells
from corral.backends.llama.projector import Projector
from corral.backends.llama.tensors import TensorFile
from corral.engine.cache.disk import DiskStateStore
from corral.engine.cache.prefix_cache import PrefixCache
from corral.engine.cache.state_store import RamStateStore
from corral.engine.cache.tiers import Tiers
from corral.engine.generate.generator import Generator
from corral.engine.generate.runner import Runner
from corral.engine.generate.shapes import PrefillBudget
from corral.errors import ModelError
from corral.protocol import Facts, Load
from corral.worker.load.decisions import read_deciding
from corral.worker.load.drafters import load_drafter
from corral.worker.load.fingerprint import origin_of
from corral.worker.load.loaded import LoadedModel
from corral.worker.load.optional_drafter import blaming_the_drafter
from corral.worker.prepare.generation import ServedGenerator
from corral.worker.prepare.grammars import Grammars
from corral.worker.prepare.media import MediaReader
from corral.worker.prepare.prompts import PromptReader

_MOST_RAM_STORE_BYTES = 4 * 2**30


def serve(loaded: LoadedModel) -> ServedGenerator:
    spec, model, threads, plan = loaded.spec, loaded.model, loaded.threads, loaded.plan
    projector = _projector(loaded, Path(spec.projector)) if spec.projector else None
    (shape,) = loaded.shapes
    # Where attention reads every cell, idle sequences slow each step and are better kept in RAM.
    crowded = model.attends and not skips_idle_cells(model, shape.options)
    context = loaded.decoder(shape.options, **shape.sizes)
    with loaded.lock:
        context.warm_up()
    with blaming_the_drafter(spec):
        drafter = load_drafter(loaded, context) if plan.drafts else None
    budget = PrefillBudget(loaded.sizing.prefill_tokens(plan))
    adapters = AdapterSwitch(context, spec.adapters)
    runner = Runner(
        context, budget, adapters, projector, drafter, loaded.lock, loaded.free_cores.threads
    )
    ram_size = _ram_store_size(loaded, crowded)
    ram, disk = RamStateStore(ram_size) if ram_size else None, _disk_store(spec)
    tiers = Tiers(PrefixCache(context), ram, disk, crowded=crowded)
    media = MediaReader(projector, context.batch_size) if projector else None
    facts = _facts(loaded, context)
    facts.memory = replace(facts.memory, state_store=ram_size)
    return ServedGenerator(
        facts,
        loaded.tokenizer,
        Generator(runner, tiers, loaded.lock.is_shared, plan.parallel, threads),
        PromptReader(loaded.tokenizer, facts, media),
        Grammars(loaded.tokenizer),
        has_adapters=bool(spec.adapters),
    )


def _projector(loaded: LoadedModel, path: Path) -> Projector:
    kernels, gpu = loaded.kernels, loaded.placement.main_gpu
    load = partial(Projector, loaded.model, loaded.spec, loaded.threads, gpu=gpu, pauses=True)
    if gpu or not kernels:
        return load()
    # mtmd reads its weights into memory, where the kernels' copy would be a second one.
    release = partial(kernels.release_originals, TensorFile(path))
    return load(hook=kernels.hook(loaded.threads, for_projector=True), after_encoding=release)


def _facts(loaded: LoadedModel, context: DecoderContext) -> Facts:
    vocab = loaded.model.vocab
    infills = None not in (vocab.fim_prefix, vocab.fim_suffix, vocab.fim_middle)
    facts = loaded.facts(loaded.plan.parallel)
    facts.abilities = loaded.file.generator_abilities(infills)
    facts.kv_size, facts.rewinds = context.cells, context.rewinds
    # With M-RoPE a picture's cells share one position, and so attention cannot put them in order.
    repeats_positions = loaded.spec.projector and not loaded.model.positions_are_linear
    facts.batch_invariant = context.is_batch_invariant and not repeats_positions
    if "decide" in facts.abilities:
        facts.deciding = read_deciding(loaded.header, loaded.tokenizer)
    return facts


def _ram_store_size(loaded: LoadedModel, crowded: bool) -> int:
    if loaded.spec.cache_ram is not None:
        return loaded.spec.cache_ram
    state = sum(buffers.state for buffers in loaded.planned.usage.values())
    # A small window memory has few slots, so its checkpoints too must mostly wait in RAM.
    wanted = state if crowded or not loaded.plan.swa_full else state // 3
    return min(wanted, max(loaded.planned.host_room, 0) // 8, _MOST_RAM_STORE_BYTES)


def _disk_store(spec: Load) -> DiskStateStore | None:
    if not spec.cache_disk:
        return None
    try:
        return DiskStateStore(Path(spec.state_folder), spec.cache_disk, origin_of(spec))
    except OSError as error:
        raise ModelError(f"cache_disk cannot use {error.filename}: {error.strerror}.") from error
