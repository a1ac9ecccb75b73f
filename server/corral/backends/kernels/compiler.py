"""From emitted functions to machine code in this process."""

from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm

from corral.backends.kernels.ir.control import module_text
from corral.backends.kernels.isa import Isa


def compile_object(emit: Callable[[], object], isa: Isa) -> bytes:
    """An object file with the functions that `emit` defines."""
    machine, module = _target_machine(isa), llvm.parse_assembly(module_text(emit))
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    # The kernels are optimised as they are written. These passes only put variables in registers
    # (SROA) and merge needless branches.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return bytes(machine.emit_object(module))


class Library:
    """An object file's code, which stays in memory for as long as this does."""

    def __init__(self, code: bytes, isa: Isa) -> None:
        machine, empty = _target_machine(isa), llvm.parse_assembly("")
        empty.triple = machine.triple
        # llvmlite's own memory manager keeps code and constants within reach of each other.
        self._engine = llvm.create_mcjit_compiler(empty, machine, use_lmm=True)
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        self._code = code

    def address(self, function: str) -> int:
        return int(self._engine.get_function_address(function))


def _target_machine(isa: Isa) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # The kernels order their own instructions to fit the registers, and LLVM's scheduler spills.
    llvm.set_option("", "-enable-misched=false")
    features = ",".join(f"+{name}" for name in isa.features)
    # LLVM would otherwise split 512-bit vectors in two. A minus turns a feature off.
    features += ",-prefer-256-bit" if isa.lanes == 16 else ""
    _, _, system = llvm.get_process_triple().partition("-")
    target = llvm.Target.from_triple(f"{isa.machine}-{system}")
    return target.create_target_machine(isa.cpu, features, opt=2, reloc="pic", codemodel="small")
