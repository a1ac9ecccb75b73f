"""A model's files, whether they are in a folder or still on the hub."""

from pathlib import Path
from typing import Protocol

from corral.errors import ModelError
from corral.modelinfo.header import part_names
from corral.store import gguf_names
from corral.store.voices import voice_files

_PEFT_CONFIG = "adapter_config.json"


class Files(Protocol):
    names: frozenset[str]
    """The paths of the files, relative and with forward slashes."""
    downloads: list[Path]
    """The files that `get` has had to download."""

    def get(self, name: str) -> Path:
        """The file on this machine, downloaded first if need be."""
        ...


class LocalFiles:
    """The files in a folder and one level below: enough for a model, and quick in a huge tree."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.downloads: list[Path] = []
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
    if not candidates and _PEFT_CONFIG in files.names:
        raise ModelError("This is a LoRA adapter. Serve its base model, with it in lora_list.")
    if not candidates:
        raise ModelError("Found no GGUF model, and no safetensors with a config.json.")

    parts = part_names(gguf_names.choose(candidates, tag))
    for part in parts:
        if part not in files.names:
            raise ModelError(f"{part} is missing. A split model needs every part.")
    return parts
