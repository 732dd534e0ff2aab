"""From LLVM assembly to object code for a processor, by way of the disk cache."""

from __future__ import annotations

import functools
import re
import threading
from typing import NamedTuple

import llvmlite.binding as llvm

from rlx import cache

#: LLVM's objects are not safe to share between threads.
lock = threading.RLock()

#: A vector of several registers as one integer, from which the optimiser takes a later load.
_WIDE_INTEGER = re.compile(r"(%[-\w.]+) = bitcast (<\d+ x \w+> %[-\w.]+) to i(\d{3,})\b")

llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()


class Processor(NamedTuple):
    triple: str
    name: str
    features: str

    @property
    def vector_bytes(self) -> int:
        found = self.features.split(",")
        return 64 if "+avx512bw" in found else 32 if "+avx" in found else 16


@functools.cache
def this_processor() -> Processor:
    features = llvm.get_host_cpu_features().flatten()
    return Processor(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


def object_code(text: str, processor: Processor) -> bytes:
    key = "llvm", repr([llvm.llvm_version_info, processor]), text
    if (code := cache.load(*key)) is None:
        with lock:
            code = _machine(processor).emit_object(optimised(text, processor))
        cache.store(code, *key)
    return code


def optimised(text: str, processor: Processor) -> llvm.ModuleRef:
    machine = _machine(processor)
    # A context never gives back the types and the constants that a module has made in it.
    module = llvm.parse_assembly(text, llvm.create_context())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=2))
    builder.getModulePassManager().run(module, builder)
    fenced, count = _WIDE_INTEGER.subn(_fenced, str(module))
    return llvm.parse_assembly(fenced, llvm.create_context()) if count else module


def _fenced(cast: re.Match[str]) -> str:
    """With AVX-512, LLVM 22 turns parts of that integer back into loads, after a store to there."""
    name, vector, bits = cast.groups()
    if int(bits) % 32:
        return cast[0]
    floats, own = f"<{int(bits) // 32} x float>", f"%fenced{name[1:]}"
    return f"""{own}.in = bitcast {vector} to {floats}
  {own} = call {floats} @llvm.arithmetic.fence({floats} {own}.in)
  {name} = bitcast {floats} {own} to i{bits}"""


@functools.cache
def _machine(processor: Processor) -> llvm.TargetMachine:
    # LLVM loads ELF objects best, even on Windows.
    target = llvm.Target.from_triple(processor.triple + "-elf" * ("windows" in processor.triple))
    return target.create_target_machine(
        processor.name, processor.features, reloc="pic", codemodel="small"
    )
