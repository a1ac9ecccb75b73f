"""Loading a model file as what it turns out to be: a generator, an embedder or a reranker."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import msgspec

from corral.engine.encoder import Encoder, Segments
from corral.engine.generator import Generator
from corral.errors import ModelError
from corral.llama.context import POOLING_TYPES, DecoderContext, EncoderContext, PoolingName
from corral.llama.model import Model
from corral.llama.tensors import TensorFile
from corral.protocol import Ability, Facts, Load, Sampling
from corral.worker import host, sizing
from corral.worker.encoding import ServedEncoder
from corral.worker.generation import ServedGenerator
from corral.worker.grammars import Grammars
from corral.worker.served import Served
from corral.worker.tokenizer import Tokenizer

_PROMPT_TOKENS_PER_STEP = 512
_INPUTS_PER_PACK = 64
_MOST_LANES = 4
_LONGEST_ENCODER_INPUT = 8192
"""Unless `ctx_size` says more: an input takes one pass, whose memory grows as its square."""

_SAMPLING_KEYS = {
    "temp": "temperature",
    "penalty_last_n": "repeat_last_n",
    "penalty_repeat": "repeat_penalty",
    "sequence": "samplers",
}
"""The `general.sampling` keys whose names differ from the setting's."""


def load(spec: Load) -> Served:
    loader = _Loader(spec)
    pooling = loader.pooling()
    return loader.encoder(pooling) if pooling else loader.generator()


class _Loader:
    def __init__(self, spec: Load) -> None:
        self.spec = spec
        self.model = Model(Path(spec.path))
        self.threads = spec.n_threads or host.core_count()
        self.template = spec.chat_template or self.model.metadata("tokenizer.chat_template")
        self.tokenizer = Tokenizer(self.model, self.template)
        # llama.cpp spreads a model over the discrete GPUs or, with none, over the integrated ones.
        devices = host.devices()
        self.devices = next(
            found
            for kind in ("gpu", "igpu", "cpu")
            if (found := [device for device in devices if device.kind == kind])
        )
        self.on_cpu = self.devices[0].kind == "cpu"
        self.turn: AbstractContextManager[object] = nullcontext()
        if self.on_cpu and spec.turns_folder:
            self.turn = host.Turn(Path(spec.turns_folder))

    def pooling(self) -> PoolingName | None:
        """How an encoder's tokens become one vector. None for a generator."""
        model = self.model
        if not model.autoregressive:
            tensors = TensorFile(model.path)
            if "cls.weight" in tensors or "cls.output.weight" in tensors:
                return "rank"
        stated = model.metadata(f"{model.architecture}.pooling_type")
        names = {str(number): name for name, number in POOLING_TYPES.items()}
        pooling = self.spec.pooling_type or names.get(stated or "")
        if not pooling and not model.autoregressive:
            raise ModelError(
                f"This {model.architecture} model does not generate text token by token, and its "
                "file names no pooling. If it is an embedding model, set its pooling_type."
            )
        return pooling

    def generator(self) -> ServedGenerator:
        model = self.model
        with self.turn:
            costs = sizing.measure_costs(model, self.threads)
        free = sum(device.free_memory for device in self.devices)
        if self.on_cpu:  # The weights are mapped from their file, so they count as free.
            free = max(free - model.size, 0)
        policy = sizing.CPU if self.on_cpu else sizing.GPU
        sizes = sizing.choose_sizes(self.spec, model.trained_ctx_size, costs, policy, free)
        context = DecoderContext(
            model,
            cells=sizes.kv_size,
            slots=sizes.slots,
            batch_size=_PROMPT_TOKENS_PER_STEP + sizes.parallel,
            threads=self.threads,
        )
        abilities: list[Ability] = ["chat", "complete"] if self.template else ["complete"]
        if None not in (model.vocab.fim_prefix, model.vocab.fim_suffix, model.vocab.fim_middle):
            abilities.append("infill")
        facts = self._facts(abilities, sizes.ctx_size, sizes.kv_size, sizes.parallel)
        engine = Generator(context, sizes.parallel, self.threads, self.turn)
        return ServedGenerator(facts, self.tokenizer, engine, Grammars(self.tokenizer))

    def encoder(self, pooling: PoolingName) -> ServedEncoder:
        segments = self._reranker_segments() if pooling == "rank" else None
        size = min(self.spec.ctx_size or _LONGEST_ENCODER_INPUT, self.model.trained_ctx_size)
        # A generator's architecture brings a KV memory, too costly to have once for each lane.
        several = self.on_cpu and not self.model.autoregressive
        lanes = [
            EncoderContext(self.model, pooling, size=size, slots=_INPUTS_PER_PACK, threads=1)
            for _ in range(min(self.threads, _MOST_LANES) if several else 1)
        ]
        facts = self._facts(["rerank" if pooling == "rank" else "embed"], size, 0, _INPUTS_PER_PACK)
        return ServedEncoder(
            facts, self.tokenizer, Encoder(lanes, self.threads, segments, self.turn)
        )

    def _reranker_segments(self) -> Segments | None:
        """Refuses a reranker whose scores would not be the original model's."""
        model = self.model
        if model.autoregressive:
            raise ModelError(
                "Rerankers built on a generator are not supported, only cross-encoders."
            )
        if model.label_count != 1:
            raise ModelError(f"This classifier has {model.label_count} labels; a reranker has one.")
        tensors = TensorFile(model.path)
        if model.architecture == "bert" and "cls.weight" not in tensors:
            raise ModelError(
                "This file lost the reranker's pooler when it was converted, so its scores would "
                "be wrong. Serve the original safetensors repository or folder instead, which "
                "corral imports whole: corral serve cross-encoder/ms-marco-MiniLM-L6-v2, say."
            )
        if not model.vocab.word_pieces or "token_types.weight" not in tensors:
            return None
        segments = tensors.table("token_types.weight", model.dimensions)
        if len(segments) < 2:
            return None
        return Segments(tensors.table("token_embd.weight", model.dimensions), segments)

    def _facts(self, abilities: list[Ability], ctx_size: int, kv_size: int, parallel: int) -> Facts:
        model, tokenizer = self.model, self.tokenizer
        return Facts(
            abilities=abilities,
            architecture=model.architecture,
            weight_type=model.weight_type,
            parameters=model.parameters,
            size=model.size,
            devices=[device.name for device in self.devices],
            trained_ctx_size=model.trained_ctx_size,
            ctx_size=ctx_size,
            kv_size=kv_size,
            parallel=parallel,
            dimensions=model.dimensions,
            chat_template=self.template,
            bos_token=tokenizer.text_of(model.vocab.bos),
            eos_token=tokenizer.text_of(model.vocab.eos),
            markers=tokenizer.markers,
            sampling=self._sampling_defaults(),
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
