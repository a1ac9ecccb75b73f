"""Serving a model that speaks: a Piper voice, or a GGUF file with a vocoder."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from corral.backends.llama.audio import AudioGenerator
from corral.backends.llama.context import DecoderContext
from corral.backends.llama.projector import Projector
from corral.errors import InvalidRequest, ModelError
from corral.protocol import Accepted, Facts, Job, Load, Sampling, Speak
from corral.text.markers import Markers
from corral.worker import host
from corral.worker.load.loaded import LoadedModel, thread_count
from corral.worker.load.sizing import ContextSizes
from corral.worker.prepare.tokenizer import Tokenizer
from corral.worker.served import Prepared

try:
    from corral.backends.piper.voice import PiperVoice
    from corral.engine.speech.backbone import BackboneVoice
    from corral.engine.speech.speaker import Reading, Speaker
    from corral.engine.speech.voice import Voice
except ModuleNotFoundError as error:
    raise ModelError(
        f"Speech needs corral's `speech` extra, and {error.name} is missing. Install it with "
        "`scripts/setup --extra speech`, or `pip install '.[speech]'` in corral's folder."
    ) from error

_LISTENERS = 16
"""How many take turns at a voice before admission makes any wait."""
_CTX_SIZE = 2048
"""Room for one piece of text and its frames."""
_BATCH_SIZE = 512
_REPEAT_PENALTY = 1.05
"""Unless the file has its own. Without one, a model may say its sentence again."""


@dataclass
class ServedSpeaker:
    facts: Facts
    engine: Speaker

    @property
    def tokenizer(self) -> Tokenizer:
        raise InvalidRequest("A model that speaks has no tokens to show.", param="model")

    def prepare(self, job: Job) -> Prepared:
        assert isinstance(job, Speak)
        return Accepted(job.id, len(job.text)), partial(self.engine.add, Reading(job))


def serve_piper(spec: Load) -> ServedSpeaker:
    if spec.adapters or spec.projector or spec.n_gpu_layers:
        raise ModelError("A Piper voice runs on the CPU, and takes no adapter or projector.")
    path = Path(spec.path)
    voice = PiperVoice(path, thread_count(spec))
    facts = Facts(
        abilities=["speak"],
        architecture="piper",
        weight_type="ONNX",
        parameters=0,
        size=path.stat().st_size,
        devices=["CPU"],
        gpu_layers=0,
        rewinds=True,
        recurrent=False,
        trained_ctx_size=0,
        ctx_size=0,
        kv_size=0,
        parallel=_LISTENERS,
        dimensions=0,
        chat_template=None,
        bos_token="",
        eos_token="",
        markers={},
        sampling=Sampling(),
    )
    return _served(facts, voice, host.cpu_lock(spec))


def serve_backbone(loaded: LoadedModel) -> ServedSpeaker:
    spec, model = loaded.spec, loaded.model
    if spec.adapters:
        raise ModelError("Adapters go with models that generate text, and this one speaks.")
    if model.metadata("tokenizer.chat_template.tts"):
        raise ModelError(
            "This speech model prepares its text with a `tts` template, which corral does not run."
        )
    vocoder = Projector(model, spec, loaded.threads, on_gpu=bool(loaded.placement.gpus))
    size = spec.ctx_size or min(_CTX_SIZE, model.trained_ctx_size)
    shape = {"cells": size, "slots": 1, "batch_size": min(size, _BATCH_SIZE)}
    context = DecoderContext(
        model, threads=loaded.threads, embeddings=True, **shape, **loaded.parameters
    )
    loaded.pin(context)
    generator = AudioGenerator(context, vocoder)
    facts = loaded.facts(["speak"], ContextSizes(size, 0, _LISTENERS, 1, 0))
    if not model.metadata("general.sampling.penalty_repeat"):
        facts.sampling = replace(facts.sampling, repeat_penalty=_REPEAT_PENALTY)
    voice = BackboneVoice(generator, model.vocab, Markers(facts.markers), size)
    return _served(facts, voice, loaded.turn)


def _served(facts: Facts, voice: Voice, turn: AbstractContextManager[object]) -> ServedSpeaker:
    facts.voices = list(voice.names) or ["default"]
    engine = Speaker(voice, turn)
    engine.rehearse(facts.sampling)
    return ServedSpeaker(facts, engine)
