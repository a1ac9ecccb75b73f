"""Which files are models that speak, as both the front and a worker must tell."""

from pathlib import Path

from corral.gguf_header import Header


def is_piper(path: Path) -> bool:
    return path.suffix == ".onnx"


def only_speaks(projector: Header | None, chat_template: str | None) -> bool:
    """One that has a chat template as well as a vocoder is served for chat."""
    vocoder = projector and projector.metadata.get("clip.has_gen_audio_encoder")
    return bool(vocoder) and not chat_template
