"""Finding a drafter for a model whose settings name none, among the files on this machine."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from corral.config.settings import Settings
from corral.config.sources import parse_source
from corral.errors import ModelError
from corral.modelinfo.draft_heads import has_usable_mtp_head, kind_of_drafter
from corral.modelinfo.drafters import best_draft_model, is_attention_generator, known_sibling
from corral.modelinfo.header import read_header
from corral.modelinfo.kinds import kind_of
from corral.modelinfo.model_file import ModelFile, is_piper
from corral.pool.files import ModelFiles
from corral.protocol import Load
from corral.store.catalog import locate_draft_head
from corral.store.names import stored_models

_log = logging.getLogger(__name__)


def add_drafter(spec: Load, source: str, settings: Settings) -> None:
    """It reads headers, and so takes too long for the event loop."""
    served = ModelFile(spec)
    if kind_of(served).ability != "complete" or has_usable_mtp_head(served.header):
        return
    if found := _own_head(served, source, settings.home) or _sibling(served, settings):
        path, name = found
        spec.draft_path, spec.draft_is_optional = str(path), True
        _log.info("%s: %s drafts for it", spec.name, name)


def _own_head(served: ModelFile, source: str, home: Path) -> tuple[Path, str] | None:
    with suppress(ModelError, OSError):  # A pulled model outlives the folder that it came from.
        if path := locate_draft_head(parse_source(source, Path.cwd()), home):
            try:
                kind_of_drafter(served.header, read_header(path))
                return path, path.name
            except ModelError as error:
                _log.warning("%s: its draft head is left out. %s", served.spec.name, error.message)
    return None


def _sibling(served: ModelFile, settings: Settings) -> tuple[Path, str] | None:
    if not is_attention_generator(served):
        return None
    others = dict(_smaller_models(served, settings))
    if best := best_draft_model(served, others):
        return best.path, others[best]
    if sibling := known_sibling(served.header):
        advice = "%s: one stream is faster with a draft model. Run `corral pull %s`, and restart"
        _log.info(advice, served.spec.name, sibling)
    return None


def _smaller_models(served: ModelFile, settings: Settings) -> Iterator[tuple[ModelFile, str]]:
    """Each with its name. One that cannot be read is no reason to fail another's load."""
    for path, name in _named_paths(settings).items():
        with suppress(ModelError, OSError):
            # The size spares the reading of most headers.
            if not is_piper(path) and path.stat().st_size < served.header.size:
                file = ModelFile(Load(str(path)))
                if is_attention_generator(file):
                    yield file, name


def _named_paths(settings: Settings) -> dict[Path, str]:
    paths = {}
    with suppress(ModelError, OSError):
        paths = {each.path: each.name for each in stored_models(settings.home) if each.pulled}
    for name, model in settings.models.items():
        with suppress(ModelError, OSError):
            if files := ModelFiles.find(model, settings.home):
                paths[files.path] = name
    return paths
