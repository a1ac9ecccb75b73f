"""How large a repository's model is, as far as the hub's listing tells without any download."""

from pathlib import PurePosixPath

from corral.config.sources import Repository
from corral.store import gguf_names, weight_types
from corral.store.files import ready_made
from corral.store.hub import HubFiles
from corral.store.reports import Preview

_USUAL_BYTES_PER_PARAMETER = 2
_SCALE_BITS = 0.5
"""About what the scales of a quantised type add to each weight."""


def preview(source: Repository) -> Preview:
    hub = HubFiles(source.id)
    if parts := ready_made(hub, source.tag):
        files = [*parts, *filter(None, [gguf_names.projector(hub.names, parts[0])])]
        size = _size_of(hub, files)
        return Preview(files, size, size)

    weight_type = weight_types.parse_weight_type(source.tag or weight_types.GENERATOR_DEFAULT)
    files = _checkpoint_files(hub.names)
    size = _size_of(hub, files)
    if not (parameters := hub.parameters or (size or 0) / _USUAL_BYTES_PER_PARAMETER):
        return Preview(files, size, None, is_imported=True)
    bits = gguf_names.bits(weight_type) + _SCALE_BITS * ("Q" in weight_type)
    return Preview(files, size, int(parameters * bits / 8), is_imported=True)


def _checkpoint_files(names: frozenset[str]) -> list[str]:
    """Beside the files that transformers reads, some repositories hold a second copy of them."""
    weights = sorted(name for name in names if PurePosixPath(name).suffix == ".safetensors")
    return [name for name in weights if name.startswith("model")] or weights


def _size_of(hub: HubFiles, files: list[str]) -> int | None:
    """A mirror of the hub may list no sizes."""
    return sum(hub.sizes[name] for name in files) if hub.sizes.keys() >= set(files) else None
