"""Asking llama.cpp what a plan would take, by loading a model without allocating anything."""

from collections import defaultdict
from dataclasses import replace
from functools import cache, lru_cache
from pathlib import Path
from typing import Literal

import msgspec

from corral.backends.llama.buffers import Buffers, ProjectorNeeds
from corral.backends.llama.context import Context
from corral.backends.llama.devices import HOST
from corral.backends.llama.model import Model
from corral.backends.llama.options import ContextOptions
from corral.backends.llama.projector import measure_projector
from corral.errors import ModelError
from corral.modelinfo.draft_heads import has_usable_mtp_head
from corral.modelinfo.footprint import PROCESS_BYTES
from corral.modelinfo.header import read_header
from corral.modelinfo.kinds import kind_of
from corral.modelinfo.model_file import ModelFile
from corral.protocol import Load
from corral.worker.load.fit import Demand
from corral.worker.load.optional_drafter import blaming_the_drafter
from corral.worker.load.plan import Placement, Plan, Usage
from corral.worker.load.sizing import Shape, Sizing, drafter_shape

_LOGIT_BYTES = 4


def placed(spec: Load, placement: Placement) -> Load:
    """`spec`, with the settings that put a model's tensors where `placement` has them."""
    return msgspec.structs.replace(
        spec, n_cpu_moe=placement.host_experts, tensor_split=list(placement.split)
    )


def of_draft_model(spec: Load, placement: Placement) -> Load:
    """`spec` for a draft model, which goes whole on the main GPU and takes no overrides."""
    split = [float(gpu == placement.main_gpu) for gpu in placement.gpus]
    plain = {"n_cpu_moe": 0, "override_tensor": {}, "override_kv": {}, "split_mode": "layer"}
    return msgspec.structs.replace(spec, tensor_split=split, **plain)


class DryRun:
    """The oracle for a model's file, with its projector, its drafter and its adapters."""

    def __init__(self, file: ModelFile) -> None:
        self._file, self._spec = file, file.spec
        self._trained = file.stretched(file.header.number("context_length"))
        self._model = lru_cache(maxsize=4)(self._load)
        self._projector = cache(self._measure_projector)
        self._draft_model = cache(self._load_drafter)
        self._adapter_bytes = sum(read_header(Path(path)).size for path in file.spec.adapters)

    def demand(self) -> Demand:
        file, spec = self._file, self._spec
        model = self._model(Placement(), False)
        generates = kind_of(file).ability == "complete"
        # With M-RoPE a picture's cells share a position, so a window of positions has no set size.
        is_regular = model.positions_are_linear or not spec.projector
        return Demand(
            layers=file.layers,
            longest=Sizing(file, model).longest_context,
            trained=self._trained,
            generates=generates,
            has_experts=any(layer.experts for layer in file.footprint.layers),
            has_window=bool(
                generates and is_regular and model.window and Context(model).has_window_cache
            ),
            drafter=self._drafter() if generates else None,
            wants_undo=model.recurrent and spec.speculative is not False,
        )

    def whole_picture_tokens(self, placement: Placement) -> int:
        return self._projector(placement.main_gpu).whole_picture_tokens

    def __call__(self, plan: Plan) -> Usage:
        # The RPC back end asks its server only once what attention needs for a batch of some shape,
        # though that can grow with the cells. So it must be asked about the most cells first.
        if self._spec.rpc and plan.kv_size < self._trained:
            self._usage(replace(plan, kv_size=self._trained))
        return self._usage(plan)

    def _usage(self, plan: Plan) -> Usage:
        placement, has_head = plan.placement, plan.drafts and not self._spec.draft_path
        model = self._model(placement, has_head)
        sizing = Sizing(self._file, model, self.whole_picture_tokens(placement))
        options = ContextOptions.of(self._spec, None, bidirectional=not model.autoregressive)
        shapes = sizing.contexts(plan, options)
        projector = self._projector(placement.main_gpu).buffers
        parts = [
            {HOST: Buffers(compute=PROCESS_BYTES)},
            _measure(model, shapes + [drafter_shape("head", shapes[0])] * has_head),
            {name: Buffers(compute=size) for name, size in projector.items()},
            _divided(Buffers(compute=self._adapter_bytes), placement),
        ]
        if plan.drafts and not has_head:
            with blaming_the_drafter(self._spec):
                parts.append(self._measure_drafter(placement, model, shapes[0]))
        usage = defaultdict[str, Buffers](Buffers)
        for name, buffers in (item for part in parts for item in part.items()):
            for device, share in _on_devices(name, buffers, placement).items():
                usage[device] = usage[device].plus(share)
        return dict(usage)

    def _drafter(self) -> Literal["optional", "required"] | None:
        spec = self._spec
        if spec.draft_path:
            return "optional" if spec.draft_is_optional else "required"
        if spec.speculative is False or not has_usable_mtp_head(self._file.header):
            return None
        return "required" if spec.speculative else "optional"

    def _load(self, placement: Placement, mtp_head: bool) -> Model:
        spec, where = placed(self._spec, placement), (placement.gpus, placement.gpu_layers)
        return Model(spec, *where, header=self._file.header, mtp_head=mtp_head, dry_run=True)

    def _measure_projector(self, gpu: str | None) -> ProjectorNeeds:
        return measure_projector(self._spec, gpu) if self._spec.projector else ProjectorNeeds({}, 0)

    def _load_drafter(self, placement: Placement) -> Model:
        spec = msgspec.structs.replace(self._spec, path=self._spec.draft_path)
        spec, where = of_draft_model(spec, placement), (placement.gpus, -1 if placement.gpus else 0)
        is_head = self._file.drafter_kind != "model"
        model = Model(spec, *where, header=self._file.drafter, mtp_head=is_head, dry_run=True)
        if not is_head and (model.recurrent or not model.autoregressive):
            raise ModelError(f"model_draft must be an attention model, not a {model.architecture}.")
        return model

    def _measure_drafter(self, placement: Placement, served: Model, shape: Shape) -> Usage:
        kind = self._file.drafter_kind
        if kind == "assistant" and self._spec.split_mode == "tensor" and len(placement.gpus) > 1:
            raise ModelError("This draft head cannot read a KV cache that split_mode divides.")
        model = self._draft_model(Placement(placement.gpus, main_gpu=placement.main_gpu))
        beside = Context(served, shape.options, **shape.sizes) if kind == "assistant" else None
        return _measure(model, [drafter_shape(kind, shape)], beside)


def _measure(model: Model, shapes: list[Shape], beside: Context | None = None) -> Usage:
    """The buffers of a model and of these contexts together."""
    usage = defaultdict[str, Buffers](Buffers)
    for shape in shapes:
        context = Context(model, shape.options, beside=beside, **shape.sizes)
        for name, buffers in context.buffers().items():
            usage[name] = usage[name].plus(buffers)._replace(weights=buffers.weights)
        # llama.cpp's figures leave out the buffer that logits are copied to.
        rows = shape.batch_size if shape.options.embeddings else shape.slots
        has_logits = shape.options.mtp_head or model.autoregressive
        logits = _LOGIT_BYTES * rows * model.vocab_size * has_logits
        usage[HOST] = usage[HOST].plus(Buffers(compute=logits))
    return usage


def _on_devices(name: str, buffers: Buffers, placement: Placement) -> Usage:
    """Where the buffers really are that llama.cpp has on the device `name`."""
    if name.startswith("Meta"):  # With split_mode "tensor", this stands for all the GPUs.
        return _divided(buffers, placement)
    return {name if name in placement.gpus else HOST: buffers}  # BLAS uses the host's memory.


def _divided(buffers: Buffers, placement: Placement) -> Usage:
    """`buffers`, divided among the GPUs as the layers are."""
    whole = sum(placement.split)
    return {
        gpu: Buffers(*(int(size * share / whole) for size in buffers))
        for gpu, share in zip(placement.gpus, placement.split, strict=True)
    } or {HOST: buffers}
