"""Serving a model that speaks: a Piper voice, or a GGUF file with a vocoder."""

from msgspec.structs import asdict, replace

from corral.backends.llama.audio import AudioGenerator
from corral.backends.llama.projector import Projector
from corral.errors import ModelError
from corral.modelinfo.model_file import ModelFile
from corral.modelinfo.summary import summarize
from corral.protocol import Facts
from corral.text.markers import Markers
from corral.worker.compute_lock import ComputeLock, cpu_lock
from corral.worker.load.extra import speech_extra
from corral.worker.load.loaded import LoadedModel
from corral.worker.load.sizing import thread_count

with speech_extra():
    from corral.backends.piper.voice import PiperVoice
    from corral.engine.speech.backbone import BackboneVoice
    from corral.engine.speech.speaker import Speaker
    from corral.engine.speech.voice import Voice
    from corral.worker.prepare.speech import ServedSpeaker

_LISTENERS = 16
"""How many requests a voice speaks for at once. Any more wait to be admitted."""
_REPEAT_PENALTY = 1.05
"""The default where a file states none. Without a penalty, a model may say its sentence again."""


def serve_piper(file: ModelFile) -> ServedSpeaker:
    spec = file.spec
    if spec.adapters or spec.projector or spec.n_gpu_layers:
        raise ModelError("A Piper voice runs on the CPU, and takes no adapter or projector.")
    voice = PiperVoice(file.path, thread_count(spec))
    facts = Facts(**asdict(summarize(file)), devices=["CPU"], parallel=_LISTENERS)
    return _served(facts, voice, cpu_lock(spec))


def serve_backbone(loaded: LoadedModel) -> ServedSpeaker:
    spec, model = loaded.spec, loaded.model
    if spec.adapters:
        raise ModelError("Adapters go with models that generate text, and this one speaks.")
    if loaded.header.chat_template("tts"):
        raise ModelError(
            "This speech model prepares its text with a `tts` template, which corral does not run."
        )
    vocoder = Projector(model, spec, loaded.threads, gpu=loaded.placement.main_gpu)
    (shape,) = loaded.shapes
    context = loaded.decoder(shape.options, **shape.sizes)
    generator = AudioGenerator(context, vocoder)
    facts = loaded.facts(_LISTENERS)
    if "general.sampling.penalty_repeat" not in loaded.header.metadata:
        facts.sampling = replace(facts.sampling, repeat_penalty=_REPEAT_PENALTY)
    voice = BackboneVoice(generator, model.vocab, Markers(facts.markers), shape.cells)
    return _served(facts, voice, loaded.lock)


def _served(facts: Facts, voice: Voice, lock: ComputeLock) -> ServedSpeaker:
    facts.voices = list(voice.names) or ["default"]
    engine = Speaker(voice, lock)
    engine.rehearse(facts.sampling)
    return ServedSpeaker(facts, engine)
