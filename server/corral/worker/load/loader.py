"""Loading a model with the loader that its kind names (`modelinfo/kinds.py`)."""

import gc
import logging
from collections.abc import Callable
from contextlib import suppress
from pkgutil import resolve_name

from msgspec.structs import replace

from corral.backends.llama import runtime
from corral.errors import ModelError
from corral.modelinfo.draft_heads import is_draft_head
from corral.modelinfo.kinds import kind_of
from corral.modelinfo.model_file import ModelFile
from corral.protocol import Load
from corral.system import confine_to, trim_heap
from corral.worker.load.decisions import refuse_special_head
from corral.worker.load.loaded import LoadedModel
from corral.worker.load.optional_drafter import OptionalDrafterFailed
from corral.worker.load.planner import Planner
from corral.worker.served import Served

_MOST_ATTEMPTS = 6

_log = logging.getLogger(__name__)


def load(spec: Load, progress: Callable[[float], None]) -> Served:
    if spec.cpu_mask:
        confine_to(spec.cpu_mask)
    file = ModelFile(spec)
    kind = kind_of(file)
    # A loader is imported only now, because some need packages that may not be installed.
    serve: Callable[..., Served] = resolve_name(f"{__package__}.{kind.loader}")
    if not kind.llama:
        return serve(file)
    refuse_special_head(file.header)
    if is_draft_head(file.header):
        raise ModelError(f"{file.path} is a draft head, which cannot be served without its model.")
    if spec.lib_variant:
        _check_build(spec.lib_variant)
    served = _serve_with_or_without_drafter(file, serve, progress)
    trim_heap()  # Compiling and trying the kernels leaves much freed memory behind.
    progress(1)  # A weight that is packed later must not look like a load still under way.
    return served


def _check_build(folder: str) -> None:
    """corral mirrors llama.cpp's structures, and would misread those of another version."""
    if not (commit := runtime.commit()):
        _log.warning(
            "lib_variant: %s must be llama.cpp %s, and does not say.", folder, runtime.COMMIT
        )
    elif not commit.startswith(runtime.COMMIT):
        raise ModelError(f"lib_variant: {folder} is llama.cpp {commit}. Build {runtime.COMMIT}.")


def _serve_with_or_without_drafter(
    file: ModelFile, serve: Callable[..., Served], progress: Callable[[float], None]
) -> Served:
    try:
        return _fit_and_serve(file, serve, progress)
    except OptionalDrafterFailed as error:
        _log.warning("%s: its drafter is left out. %s", file.spec.name, error.message)
    gc.collect()
    return _fit_and_serve(ModelFile(replace(file.spec, draft_path=None)), serve, progress)


def _fit_and_serve(
    file: ModelFile, serve: Callable[..., Served], progress: Callable[[float], None]
) -> Served:
    planner = Planner(file)
    planned, attempts = planner.choose(), 1
    while True:
        try:
            served = serve(LoadedModel(file, progress, planned))
        except (runtime.OutOfMemory, runtime.DeviceFailed) as error:
            failure = str(error)
        else:
            planner.warn_of_shortfalls(planned)
            return served
        gc.collect()  # The failed attempt's model and contexts must go before the next is made.
        failed = planned.plan
        with suppress(ModelError):  # The settings leave nothing to lower.
            planned = planner.step_down(planned)
        if planned.plan == failed or (attempts := attempts + 1) > _MOST_ATTEMPTS:
            raise ModelError(failure)
        _log.warning("%s: %s. It is tried again with less memory.", file.spec.name, failure)
