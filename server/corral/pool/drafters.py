"""Finding a drafter for a model whose settings name none, among the models on this machine."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from corral.config.settings import Settings
from corral.errors import ModelError
from corral.modelinfo.drafters import best_draft_model, is_attention_generator, known_sibling
from corral.modelinfo.model_file import ModelFile, is_piper
from corral.pool.files import ModelFiles
from corral.protocol import Load
from corral.store.names import stored_models

_log = logging.getLogger(__name__)


def add_drafter(spec: Load, settings: Settings) -> None:
    """It reads headers, and so takes too long for the event loop."""
    served = ModelFile(spec)
    if is_piper(served.path) or not is_attention_generator(served) or served.has_usable_mtp_head():
        return
    others = dict(_smaller_models(served, settings))
    if best := best_draft_model(served, others):
        spec.draft_path, spec.draft_is_optional = str(best.path), True
        _log.info("%s: %s drafts for it", spec.name, others[best])
    elif sibling := known_sibling(served.header):
        advice = "%s: one stream is faster with a draft model. Run `corral pull %s`, and restart"
        _log.info(advice, spec.name, sibling)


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
