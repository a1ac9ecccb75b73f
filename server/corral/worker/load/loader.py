"""Loading a model with the loader that its kind names (`modelinfo/kinds.py`)."""

from collections.abc import Callable
from pathlib import Path
from pkgutil import resolve_name

from corral.backends.llama.devices import list_devices
from corral.modelinfo.kinds import kind_of
from corral.modelinfo.model_file import ModelFile
from corral.protocol import Load
from corral.system import confine_to, trim_heap
from corral.worker.compute_lock import ComputeLock
from corral.worker.load.loaded import LoadedModel
from corral.worker.served import Served


def load(spec: Load, progress: Callable[[float], None]) -> Served:
    if spec.cpu_mask:
        confine_to(spec.cpu_mask)
    file = ModelFile(spec)
    kind = kind_of(file)
    # A loader is imported only now, because some need packages that may not be installed.
    serve: Callable[..., Served] = resolve_name(f"{__package__}.{kind.loader}")
    if not kind.gguf:
        return serve(file)
    # Models that loaded at once would each plan to fill the same free memory of the GPUs.
    has_gpu = any(device.kind != "cpu" for device in list_devices())
    with ComputeLock(Path(spec.lock_folder, "gpus") if spec.lock_folder and has_gpu else None):
        served = serve(LoadedModel(file, progress))
    trim_heap()  # Compiling and trying the kernels leaves much freed memory behind.
    progress(1)  # A weight that is packed later must not look like a load still under way.
    return served
