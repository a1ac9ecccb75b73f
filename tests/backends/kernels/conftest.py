import pytest

from corral.backends.kernels import isa
from corral.backends.kernels.cpu_kernels import CpuKernels
from corral.backends.kernels.machine_code import MachineCode
from corral.backends.kernels.packing import Packer
from tests.backends.kernels.emulation import EmulatedArmCode
from tests.support import KERNELS

NATIVE = isa.supported()
EMULATED = [each for each in isa.ISAS if each.machine == "aarch64" and each not in NATIVE]


@pytest.fixture(scope="session", params=NATIVE + EMULATED, ids=lambda each: each.name)
def code(request):
    """The kernels of each instruction set that this CPU has, and Arm's under emulation."""
    if request.param in EMULATED:
        return EmulatedArmCode(request.param, KERNELS, MachineCode(NATIVE[0], KERNELS))
    return MachineCode(request.param, KERNELS)


@pytest.fixture
def kernels(monkeypatch):
    """The fastest kernels, with no trial of speed that a busy machine could make them fail."""
    monkeypatch.setattr("corral.backends.kernels.trials._MOST_SLOWDOWN", float("inf"))
    return CpuKernels(MachineCode(NATIVE[0], KERNELS), Packer(NATIVE[0], threads=2))
