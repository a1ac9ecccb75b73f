"""A GGUF model whose weights are on their devices, and what all loaders do with one."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from corral.backends.llama.context import Context, DecoderContext
from corral.backends.llama.devices import HOST
from corral.backends.llama.model import Model
from corral.backends.llama.options import ContextOptions
from corral.backends.llama.threads import pin_threads
from corral.errors import ModelError
from corral.modelinfo.header import Header
from corral.modelinfo.model_file import ModelFile
from corral.modelinfo.summary import summarize
from corral.protocol import Facts, Kernels, Load, Memory, Sampling
from corral.system import allowed_cores
from corral.worker.compute_lock import ComputeLock, cpu_lock
from corral.worker.free_cores import FreeCores
from corral.worker.load.dry_run import of_draft_model, placed
from corral.worker.load.planner import Planned, Planner
from corral.worker.load.sizing import Sizing, thread_count
from corral.worker.prepare.tokenizer import Tokenizer

if TYPE_CHECKING:
    from corral.backends.kernels.cpu_kernels import CpuKernels

_READING_SHARE = 0.5
"""Reading the weights counts as this share of a load's progress, and packing as the rest."""
_SAMPLING_KEYS = {
    "temp": "temperature",
    "penalty_last_n": "repeat_last_n",
    "penalty_repeat": "repeat_penalty",
    "sequence": "samplers",
}
"""The `general.sampling` keys whose names differ from the setting's."""


class LoadedModel:
    def __init__(
        self, file: ModelFile, progress: Callable[[float], None], planned: Planned | None = None
    ) -> None:
        self.file = file
        self.header = header = file.header
        self.planned = planned = planned or Planner(file).choose()
        self.plan = plan = planned.plan
        self.placement = placement = plan.placement
        self.spec = spec = file.spec if plan.drafts else replace(file.spec, draft_path=None)
        self.threads = thread_count(spec)
        is_partial = placement.gpu_layers < file.layers or placement.host_experts
        self.uses_host = bool(is_partial or HOST in spec.override_tensor.values())
        self.lock = cpu_lock(spec) if self.uses_host else ComputeLock(None)
        self.free_cores = FreeCores(self.threads, self.lock)
        reading = _READING_SHARE if self.uses_host else 1.0
        self.kernels = self._choose_kernels(lambda share: progress(reading + share * (1 - reading)))
        self.model = Model(
            self.loading_of(spec, header),
            placement.gpus,
            placement.gpu_layers,
            header=header,
            mtp_head=plan.drafts and not spec.draft_path,
            progress=lambda share: progress(share * reading),
        )
        self.sizing = Sizing(file, self.model, planned.whole_picture_tokens)
        new_hook = self.kernels.hook if self.kernels else None
        self.options = ContextOptions.of(
            spec, new_hook, bidirectional=not self.model.autoregressive
        )
        self.shapes = self.sizing.contexts(plan, self.options)
        template = file.chat_template or header.chat_template("systemone")
        self.tokenizer = Tokenizer(self.model, template)

    def _choose_kernels(self, progress: Callable[[float], None]) -> "CpuKernels | None":
        # LLVM takes memory that a model on a GPU has no use for, and has no build for Intel Macs.
        if not (self.spec.cpu_kernels and self.uses_host and find_spec("llvmlite")):
            return None
        from corral.worker.load.kernels import choose_kernels

        return choose_kernels(self.spec, self.planned, self.threads, progress)

    def loading_of(self, spec: Load, header: Header) -> Load:
        """`spec`, placed, with the weights left in the mapped file to be paged or packed from it.

        Any `header` but the model's own is its draft model's.
        """
        spec = (placed if header is self.header else of_draft_model)(spec, self.placement)
        if self.planned.is_paged:
            return replace(spec, no_extra_bufts=True)
        if not (self.kernels and self.kernels.packer):
            return spec
        types = (tensor.ggml_type for tensor in header.stored.values() if len(tensor.shape) > 1)
        with self.lock:
            replaces = self.kernels.replaces_repacking(types)
        use_mmap = spec.use_mmap if self.placement.gpus else True
        return replace(spec, no_extra_bufts=replaces, use_mmap=use_mmap)

    def decoder(self, options: ContextOptions, **sizes: int) -> DecoderContext:
        context = DecoderContext(self.model, options, threads=self.threads, **sizes)
        self.pin(context)
        return context

    def pin(self, context: Context) -> None:
        if self.spec.cpu_strict:
            pin_threads(context.handle, self.spec.cpu_mask or allowed_cores(), self.threads)

    def facts(self, parallel: int) -> Facts:
        model, tokenizer = self.model, self.tokenizer
        facts = Facts(
            **msgspec.structs.asdict(summarize(self.file)),
            devices=[*self.placement.gpus, *[HOST] * self.uses_host],
            gpu_layers=self.placement.gpu_layers,
            host_experts=self.placement.host_experts,
            memory=self._memory(),
            ctx_size=self.plan.ctx_size,
            parallel=parallel,
            bos_token=tokenizer.text_of(model.vocab.bos),
            eos_token=tokenizer.text_of(model.vocab.eos),
            markers=tokenizer.markers,
            sampling=_sampling_defaults(self.header),
        )
        # Only llama.cpp knows the sizes of uncommon types, and each architecture's output width.
        facts.size, facts.dimensions = model.size, model.dimensions
        facts.trained_ctx_size = model.trained_ctx_size
        if self.kernels and (names := self.kernels.in_use):
            facts.kernels = Kernels(self.kernels.code.isa.name, names)
        return facts

    def _memory(self) -> Memory:
        planned, spec = self.planned, self.spec
        taken = planned.rooms.taken(planned.usage)
        igpu = sum(taken[gpu] for gpu in planned.rooms.gpus if planned.rooms[gpu].is_unified)
        copied = self.kernels.copied_size if self.kernels else 0
        # Whoever sets use_mmap means the weights to be paged, so no memory is held for them.
        is_paged = planned.is_paged or (spec.use_mmap and not spec.use_mlock)
        released = self.kernels.released_size if self.kernels else 0
        paged = max(planned.host_weights - released, 0) if is_paged else 0
        gpus = sum(taken[gpu] for gpu in planned.rooms.gpus) - igpu
        return Memory(host=taken[HOST] + copied - paged, igpu=igpu, gpus=gpus)


def _sampling_defaults(header: Header) -> Sampling:
    stated = {}
    for key in (*Sampling.__struct_fields__, *_SAMPLING_KEYS):
        value = header.metadata.get(f"general.sampling.{key}")
        if isinstance(value, float):
            value = round(value, 6)  # A float32 of 0.6 would be shown as 0.6000000238418579.
        if isinstance(value, str | int | float) and value != "":
            name = _SAMPLING_KEYS.get(key, key)
            stated[name] = str(value).split(";") if key == "sequence" else str(value)
    try:
        return msgspec.convert(stated, Sampling, strict=False)
    except msgspec.ValidationError as error:
        raise ModelError(f"The file's sampling defaults are not valid: {error}") from error
