"""`python -m corral.worker.build_report` prints what native code runs here, for `corral doctor`."""

import json
from importlib.util import find_spec

from corral.backends.llama import runtime
from corral.backends.llama.features import cpu_features


def _kernels() -> tuple[list[str], str | None]:
    """The instruction sets that corral's kernels can use here, or else why there are none."""
    if not find_spec("llvmlite"):
        return [], "llvmlite is not installed"
    from corral.backends.kernels import isa
    from corral.backends.kernels.machine_code import MachineCode

    if not (supported := isa.supported()):
        return [], "this CPU has neither AVX2 nor Arm's dot product"
    try:
        MachineCode(supported[0], None).callback()
    except OSError as error:
        return [], f"the system forbids memory that can be executed ({error})"
    return [each.name for each in supported], None


if __name__ == "__main__":
    kernels, obstacle = _kernels()
    report = {"version": runtime.version(), "features": cpu_features()}
    print(json.dumps(report | {"kernels": kernels, "obstacle": obstacle}))
