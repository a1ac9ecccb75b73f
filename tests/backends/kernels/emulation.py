"""Running Arm kernels on another CPU, with QEMU's emulator (Unicorn) inside this process."""

import ctypes
import mmap

import llvmlite.binding as llvm
import unicorn
from unicorn import arm64_const as arm

from corral.backends.kernels.machine_code import MachineCode
from corral.backends.kernels.workspace import Kernel

_STACK, _STACK_SIZE = 0x10000, 0x100000
_Function = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * 4)


class EmulatedArmCode(MachineCode):
    """Its kernels must run on one thread. The callback is the host's, since it calls libc."""

    def __init__(self, isa, cache_folder, host):
        super().__init__(isa, cache_folder)
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        self.callback = host.callback
        self._functions = []

    def _kernel(self, name, emit, form):
        kernel = super()._kernel(name, emit, form)
        return Kernel(self._emulated(kernel.run), self._emulated(kernel.scratch_size), form)

    def _emulated(self, address):
        self._functions.append(_Function(lambda *arguments: _call(address, arguments)))
        return ctypes.cast(self._functions[-1], ctypes.c_void_p)


def _call(address, arguments):
    cpu = unicorn.Uc(unicorn.UC_ARCH_ARM64, unicorn.UC_MODE_ARM)
    cpu.ctl_set_cpu_model(arm.UC_CPU_ARM64_MAX)
    cpu.mem_map(_STACK, _STACK_SIZE)
    cpu.hook_add(unicorn.UC_HOOK_MEM_UNMAPPED, _share_page)
    cpu.reg_write(arm.UC_ARM64_REG_SP, _STACK + _STACK_SIZE)
    cpu.reg_write(arm.UC_ARM64_REG_LR, _STACK)
    for register, argument in enumerate(arguments, arm.UC_ARM64_REG_X0):
        cpu.reg_write(register, argument % 2**64)
    cpu.emu_start(address, until=_STACK)
    return cpu.reg_read(arm.UC_ARM64_REG_X0)


def _share_page(cpu, _access, address, *_):
    page = address & -mmap.PAGESIZE
    cpu.mem_map_ptr(page, mmap.PAGESIZE, unicorn.UC_PROT_ALL, page)
    return True


def most_threads(code):
    return 1 if isinstance(code, EmulatedArmCode) else 3
