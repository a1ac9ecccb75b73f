"""A GGUF model whose weights are on their devices, and what all loaders do with one."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from corral.backends.llama.context import Context, DecoderContext
from corral.backends.llama.devices import list_devices
from corral.backends.llama.model import Model
from corral.backends.llama.options import ContextOptions
from corral.backends.llama.threads import pin_threads
from corral.errors import ModelError
from corral.modelinfo.header import Header
from corral.modelinfo.model_file import ModelFile
from corral.modelinfo.summary import summarize
from corral.protocol import Facts, Kernels, Load, Sampling
from corral.system import allowed_cores
from corral.worker.compute_lock import ComputeLock, cpu_lock
from corral.worker.free_cores import FreeCores
from corral.worker.load import sizing
from corral.worker.load.decisions import refuse_special_head
from corral.worker.load.placement import place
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
    def __init__(self, file: ModelFile, progress: Callable[[float], None]) -> None:
        self.file = file
        self.spec = spec = file.spec
        self.header = header = file.header
        refuse_special_head(header)
        self.placement = placement = place(spec, list_devices(), file.footprint)
        self.threads = sizing.thread_count(spec)
        self.lock = cpu_lock(spec) if placement.uses_host else ComputeLock(None)
        self.free_cores = FreeCores(self.threads, self.lock)
        reading = _READING_SHARE if placement.uses_host else 1.0
        self.kernels = self._choose_kernels(lambda share: progress(reading + share * (1 - reading)))
        head = spec.speculative is not False and not spec.draft_path and file.has_usable_mtp_head()
        self._loading = self.loading_of(spec, header)
        self.model = Model(
            self._loading,
            placement.gpu_names,
            placement.gpu_layers,
            header=header,
            mtp_head=head,
            progress=lambda share: progress(share * reading),
        )
        new_hook = self.kernels.hook if self.kernels else None
        self.options = ContextOptions.of(
            spec, new_hook, bidirectional=not self.model.autoregressive
        )
        template = file.chat_template or header.chat_template("systemone")
        self.tokenizer = Tokenizer(self.model, template)

    def _choose_kernels(self, progress: Callable[[float], None]) -> "CpuKernels | None":
        # LLVM takes memory that a model on a GPU has no use for, and has no build for Intel Macs.
        if not (self.spec.cpu_kernels and self.placement.uses_host and find_spec("llvmlite")):
            return None
        from corral.worker.load.kernels import choose_kernels

        return choose_kernels(self.spec, self.placement, self.threads, progress)

    def loading_of(self, spec: Load, header: Header) -> Load:
        """`spec`, with the weights left in the mapped file to be paged or packed from there."""
        if self.placement.is_paged:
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

    def sizes(self, spec: Load, options: ContextOptions) -> sizing.ContextSizes:
        """Choose the sizes of a KV memory from the memory that is free now."""
        with self.lock:
            costs = DecoderContext(self.model, options, threads=self.threads).measure_costs()
        copied = self.kernels.copied_size if self.kernels else 0
        free = self.placement.state_room(list_devices(), copied)
        policy = sizing.GPU if self.placement.gpu_share == 1 else sizing.CPU
        stretched = int(self.model.trained_ctx_size / min(spec.rope_freq_scale or 1, 1))
        return sizing.choose_sizes(spec, stretched, costs, policy, free)

    def facts(self, ctx_size: int, parallel: int) -> Facts:
        model, tokenizer = self.model, self.tokenizer
        facts = Facts(
            **msgspec.structs.asdict(summarize(self.file)),
            devices=self.placement.device_names,
            gpu_layers=self.placement.gpu_layers,
            ctx_size=ctx_size,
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
        # Whoever sets use_mmap means the weights to be paged, so no memory is held for them.
        if not (self.spec.use_mmap or self._loading.use_mmap is False or self.placement.gpus):
            released = self.kernels.released_size if self.kernels else 0
            facts.mapped_size = max(model.size - released, 0)
        return facts

    def no_pooling(self) -> ModelError:
        return ModelError(
            f"This {self.model.architecture} model does not generate text token by token, and its "
            "file names no pooling. If it is an embedding model, set its pooling_type."
        )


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
