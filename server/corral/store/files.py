"""A model's files, whether they are in a folder or still on the hub."""

from collections.abc import Collection, Mapping
from pathlib import Path, PurePosixPath
from typing import Protocol

from corral.errors import ModelError
from corral.modelinfo.header import part_names
from corral.store import gguf_names
from corral.store.voices import voice_files

_PEFT_CONFIG = "adapter_config.json"
_PICKLE = "PyTorch's pickle format, and could run code if it were read"
_RESAVE = "save it as safetensors with transformers' save_pretrained and name that folder"
_OTHER_FORMATS = (
    ("ggml*.bin", "llama.cpp's or whisper.cpp's old GGML format", None),
    ("pytorch_model*.bin", _PICKLE, _RESAVE),
    ("*.pt", _PICKLE, None),
    ("*.pth", _PICKLE, None),
    ("*.h5", "TensorFlow's format", None),
    ("*.msgpack", "Flax's format", None),
    ("*.onnx", "ONNX, which corral runs only for Piper voices", None),
)
"""A pattern for weights that corral cannot read, their format, and any way to convert them."""


class Files(Protocol):
    names: frozenset[str]
    """The paths of the files, relative and with forward slashes."""
    downloads: list[Path]
    """The files that `get` has had to download."""
    ids: Mapping[str, str]
    """For each name, a value that changes with the file's content. It is empty off the hub."""

    def get(self, name: str) -> Path:
        """The file on this machine, downloaded first if need be."""
        ...


class LocalFiles:
    """The files in a folder and one level below: enough for a model, and quick in a huge tree."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.downloads: list[Path] = []
        self.ids: Mapping[str, str] = {}
        paths = (path for pattern in ("[!.]*", "[!.]*/[!.]*") for path in folder.glob(pattern))
        self.names = frozenset(
            path.relative_to(folder).as_posix() for path in paths if path.is_file()
        )

    def get(self, name: str) -> Path:
        return self._folder / name


def ready_made_adapter(files: Files, tag: str | None) -> list[str] | None:
    """The GGUF adapter that the tag picks, or None where a PEFT one must be imported."""
    # Beside a PEFT adapter, a GGUF file is as often the merged model, so it has to be asked for.
    if _PEFT_CONFIG in files.names and not tag:
        return None
    if not (candidates := gguf_names.adapters(files.names, tag)):
        if _PEFT_CONFIG in files.names:
            raise ModelError(f"A PEFT adapter is imported as it is. Leave out ':{tag}'.")
        raise ModelError("Found no GGUF adapter, and no adapter_config.json.")
    return [gguf_names.choose(candidates, tag)]


def ready_made(files: Files, tag: str | None) -> list[str] | None:
    """The GGUF's parts, or the voice, that the tag picks. None where safetensors need import."""
    candidates = gguf_names.models(files.names, tag)
    offered = gguf_names.matching(candidates, tag) if tag else candidates
    has_safetensors = any(name.endswith(".safetensors") for name in files.names)
    if not offered and has_safetensors and "config.json" in files.names:
        return None
    if not candidates and (voice := voice_files(files.names, tag)):
        return voice
    if not candidates:
        raise ModelError(_why_no_model(files.names))

    parts = part_names(gguf_names.choose(candidates, tag))
    for part in parts:
        if part not in files.names:
            raise ModelError(f"{part} is missing. A split model needs every part.")
    return parts


def _why_no_model(names: Collection[str]) -> str:
    if _PEFT_CONFIG in names:
        return "This is a LoRA adapter. Serve its base model, with it in lora_list."
    if weights := _first_like("*.safetensors", names):
        return (
            f"Found {weights}, but no config.json at the top. Name the folder that has both, or "
            "a copy of the model in transformers' layout."
        )
    for pattern, weights_format, conversion in _OTHER_FORMATS:
        if weights := _first_like(pattern, names):
            ways = ", or ".join(filter(None, ("Use a safetensors or GGUF copy", conversion)))
            return f"The weights are only in {weights}, which is {weights_format}. {ways}."
    if side_file := _first_like("*.gguf", names):
        return f"Found no GGUF model. {side_file} only goes with one, which is elsewhere."
    return "Found no GGUF model, and no safetensors with a config.json."


def _first_like(pattern: str, names: Collection[str]) -> str | None:
    return min((name for name in names if PurePosixPath(name).match(pattern)), default=None)
