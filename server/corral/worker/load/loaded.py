"""A GGUF model whose weights are on their devices, and what all loaders do with one."""

import math
from collections.abc import Callable
from dataclasses import replace

import msgspec

from corral.backends.llama.context import Context, DecoderContext
from corral.backends.llama.devices import list_devices
from corral.backends.llama.layouts import Layouts
from corral.backends.llama.model import Model
from corral.backends.llama.options import ContextOptions
from corral.backends.llama.threads import pin_threads
from corral.errors import ModelError
from corral.modelinfo.header import Header
from corral.modelinfo.model_file import ModelFile
from corral.modelinfo.summary import summarize
from corral.protocol import Facts, Load, Sampling
from corral.system import allowed_cores
from corral.worker.compute_lock import ComputeLock, cpu_lock
from corral.worker.load import sizing
from corral.worker.load.decisions import refuse_special_head
from corral.worker.load.placement import place
from corral.worker.prepare.tokenizer import Tokenizer

_SPARE_SHARE = 0.2
"""The share of the host's free memory that a second copy of the weights may take by default."""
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
        gpus, layers = placement.gpu_names, placement.gpu_layers
        head = spec.speculative is not False and not spec.draft_path and file.has_usable_mtp_head()
        self.model = Model(spec, gpus, layers, header=header, mtp_head=head, progress=progress)
        self.options = ContextOptions.of(spec, bidirectional=not self.model.autoregressive)
        self.layouts = Layouts(self.model)
        self.threads = sizing.thread_count(spec)
        template = file.chat_template or header.chat_template("systemone")
        self.tokenizer = Tokenizer(self.model, template)
        self.lock = cpu_lock(spec) if placement.uses_host else ComputeLock(None)

    def decoder(self, options: ContextOptions, **sizes: int) -> DecoderContext:
        context = DecoderContext(self.model, options, threads=self.threads, **sizes)
        self.pin(context)
        return context

    def pin(self, context: Context) -> None:
        if self.spec.cpu_strict:
            pin_threads(context.handle, self.spec.cpu_mask or allowed_cores(), self.threads)

    def add_layout(self, probe: Callable[[ContextOptions], object]) -> None:
        """`probe` makes a context with the options that it is given, and one call."""

        def watched_probe(cb_eval: object) -> None:
            probe(replace(self.options, cb_eval=cb_eval))

        if self.spare_memory > 0:
            with self.lock:
                self.layouts.add(watched_probe, self.threads, self.spare_memory)

    @property
    def spare_memory(self) -> float:
        """The bytes that may go to a second copy of the weights."""
        if self.spec.batch_weights is False or self.placement.gpus:
            return 0
        return math.inf if self.spec.batch_weights else self.placement.host_room * _SPARE_SHARE

    def sizes(self, spec: Load, options: ContextOptions) -> sizing.ContextSizes:
        """Choose the sizes of a KV memory from the memory that is free now."""
        with self.lock:
            costs = DecoderContext(self.model, options, threads=self.threads).measure_costs()
        free = self.placement.state_room(list_devices(), self.layouts.size)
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
