"""Serving Whisper."""

from msgspec.structs import asdict
from tokenizers import Tokenizer

from corral.errors import ModelError
from corral.modelinfo.model_file import ModelFile
from corral.modelinfo.summary import summarize
from corral.modelinfo.whisper import read_config
from corral.protocol import Facts, Memory
from corral.system import trim_heap
from corral.worker.compute_lock import cpu_lock
from corral.worker.load.extra import speech_extra
from corral.worker.load.sizing import thread_count

with speech_extra():
    from corral.backends.whisper.network import Network
    from corral.engine.transcribe.spectrogram import Spectrogram
    from corral.engine.transcribe.transcriber import Transcriber
    from corral.engine.transcribe.vocabulary import Vocabulary
    from corral.worker.prepare.transcription import ServedTranscriber


def serve(file: ModelFile) -> ServedTranscriber:
    spec, config = file.spec, read_config(file.header)
    if spec.adapters or spec.projector or spec.draft_path or spec.n_gpu_layers:
        raise ModelError("Whisper runs on the CPU, and takes no adapter, projector or draft model.")
    slots, summary = config.slots(spec.parallel), summarize(file)
    network = Network(file.header, config, slots, thread_count(spec))
    vocabulary = Vocabulary(config, Tokenizer.from_str(file.header.read_tokenizer() or ""))
    trim_heap()  # Building the graphs leaves much freed memory behind.
    facts = Facts(
        **asdict(summary),
        devices=["CPU"],
        parallel=slots,
        memory=Memory(host=summary.least_memory),
        ctx_size=config.max_target_positions,
        languages=config.languages,
    )
    engine = Transcriber(network, Spectrogram(config.num_mel_bins), cpu_lock(spec))
    return ServedTranscriber(facts, engine, vocabulary)
