"""A model whose weights are on their devices, and what it takes to make contexts for it."""

import math
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import msgspec

from corral.backends.llama.context import DecoderContext, EncoderContext
from corral.backends.llama.devices import list_devices
from corral.backends.llama.heads import has_usable_head
from corral.backends.llama.layouts import Layouts
from corral.backends.llama.model import Model
from corral.backends.llama.options import context_parameters
from corral.backends.llama.threads import pin_threads
from corral.errors import ModelError
from corral.modelinfo import footprint
from corral.modelinfo.header import Header, read_header
from corral.protocol import Ability, Facts, Load, Sampling
from corral.protocol.decisions import Deciding
from corral.system import allowed_cores, core_count
from corral.worker import host
from corral.worker.load import sizing
from corral.worker.load.decisions import deciding, refuse_special_head
from corral.worker.load.placement import place
from corral.worker.prepare.tokenizer import Tokenizer

_SPARE_SHARE = 0.2
_SAMPLING_KEYS = {
    "temp": "temperature",
    "penalty_last_n": "repeat_last_n",
    "penalty_repeat": "repeat_penalty",
    "sequence": "samplers",
}
"""The `general.sampling` keys whose names differ from the setting's."""


def thread_count(spec: Load) -> int:
    return spec.n_threads or len(spec.cpu_mask) or core_count()


class LoadedModel:
    def __init__(self, spec: Load, progress: Callable[[float], None]) -> None:
        self.spec = spec
        self.header = read_header(Path(spec.path))
        refuse_special_head(self.header)
        estimate = footprint.estimate(self.header, spec.cache_type_k, spec.cache_type_v)
        self.placement = placement = place(spec, list_devices(), estimate)
        wants_head = spec.speculative is not False and not spec.draft_path
        head, gpus = wants_head and has_usable_head(self.header), placement.gpu_names
        self.model = Model(spec, gpus, placement.gpu_layers, head=head, progress=progress)
        self.layouts = Layouts(self.model)
        self.threads = thread_count(spec)
        self.template = spec.chat_template or self.model.metadata("tokenizer.chat_template")
        self.decision_template = self.model.metadata("tokenizer.chat_template.systemone")
        self.tokenizer = Tokenizer(self.model, self.template or self.decision_template)
        self.parameters: dict[str, Any] = context_parameters(spec) | self.model.attention
        self.turn = host.cpu_lock(spec) if placement.uses_host else host.ComputeLock(None)

    @cached_property
    def projector_header(self) -> Header | None:
        return read_header(Path(self.spec.projector)) if self.spec.projector else None

    def pin(self, context: DecoderContext | EncoderContext) -> None:
        if self.spec.cpu_strict:
            pin_threads(context.handle, self.spec.cpu_mask or allowed_cores(), self.threads)

    def add_layout(self, probe: Callable[..., object]) -> None:
        """`probe` makes a context with the parameters that it is given, and one call."""
        if self.spare_memory > 0:
            with self.turn:
                self.layouts.add(partial(probe, **self.parameters), self.threads, self.spare_memory)

    @property
    def spare_memory(self) -> float:
        """The bytes that may go to a second copy of the weights."""
        if self.spec.batch_weights is False or self.placement.gpus:
            return 0
        spare = self.placement.host.free_memory - self.placement.host_weights
        return math.inf if self.spec.batch_weights else spare * _SPARE_SHARE

    def sizes(self, spec: Load) -> sizing.ContextSizes:
        """For a model with a KV memory."""
        model, placement = self.model, self.placement
        with self.turn:
            costs = sizing.measure_costs(model, self.threads, self.parameters)
        now = {device.name: device.free_memory for device in list_devices()}
        # Weights that are mapped from their file still count as free, and copied ones no longer.
        before = placement.host.free_memory - placement.host_weights - self.layouts.size
        on_host = max(min(before, now[placement.host.name]), 0)
        on_gpus = sum(now[name] for name in placement.gpu_names)
        shares = ((on_host, 1 - placement.gpu_share), (on_gpus, placement.gpu_share))
        free = int(min(room / share for room, share in shares if share))
        policy = sizing.GPU if placement.gpu_share == 1 else sizing.CPU
        stretched = int(model.trained_ctx_size / min(spec.rope_freq_scale or 1, 1))
        return sizing.choose_sizes(spec, stretched, costs, policy, free)

    def facts(
        self, abilities: list[Ability], sizes: sizing.ContextSizes, rewinds: bool = True
    ) -> Facts:
        model, tokenizer = self.model, self.tokenizer
        return Facts(
            abilities=abilities,
            architecture=model.architecture,
            weight_type=self.header.weight_type,
            parameters=model.parameters,
            size=model.size,
            devices=self.placement.device_names,
            gpu_layers=self.placement.gpu_layers,
            rewinds=rewinds,
            recurrent=model.recurrent,
            trained_ctx_size=model.trained_ctx_size,
            ctx_size=sizes.ctx_size,
            kv_size=sizes.kv_size,
            parallel=sizes.parallel,
            dimensions=model.dimensions,
            chat_template=self.template,
            bos_token=tokenizer.text_of(model.vocab.bos),
            eos_token=tokenizer.text_of(model.vocab.eos),
            markers=tokenizer.markers,
            sampling=self._sampling_defaults(),
            deciding=deciding(self.header, tokenizer) if "decide" in abilities else Deciding(),
        )

    def _sampling_defaults(self) -> Sampling:
        stated: dict[str, object] = {}
        for key in (*Sampling.__struct_fields__, *_SAMPLING_KEYS):
            if value := self.model.metadata(f"general.sampling.{key}"):
                stated[_SAMPLING_KEYS.get(key, key)] = (
                    value.split(";") if key == "sequence" else value
                )
        try:
            return msgspec.convert(stated, Sampling, strict=False)
        except msgspec.ValidationError as error:
            raise ModelError(f"The file's sampling defaults are not valid: {error}") from error
