"""The least alignment with which the kernels of a build can read an input that stays the caller's.

Kernels are chosen for a buffer that starts on a word boundary. But a tensor may lie anywhere in its buffer, so every
kernel knows whether it can start elsewhere. A shift is safe if the very same code is offered for the shifted tensor.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from qonnx_tools.codegen.build import Build
from qonnx_tools.codegen.emit.unit import TranslationUnit
from qonnx_tools.codegen.kernel import Call, Kernel, kernels_for
from qonnx_tools.program import Buffer, Tensor

_WORD = 4


def input_alignments(builds: Sequence[Build]) -> list[int]:
    """For each such input: 1, 2 or 4 bytes, which serves all of these builds of one program."""
    by_build = ([_alignment(build, port.tensor) for port in build.program.inputs] for build in builds)
    return [max(each) for each in zip(*by_build, strict=True)] if builds[0].program.keeps_inputs else []


def _alignment(build: Build, tensor: Tensor) -> int:
    readers = [kernel for op, kernel in build.kernels.items() if any(x.buffer is tensor.buffer for x in op.inputs)]
    alignment = _WORD
    while alignment > tensor.dtype.itemsize:
        half = alignment // 2
        new_shifts = range(half, _WORD, alignment)
        if not all(_is_unchanged(kernel, tensor.buffer, shift) for kernel in readers for shift in new_shifts):
            break
        alignment = half
    return alignment


def _is_unchanged(kernel: Kernel[Any], buffer: Buffer, shift: int) -> bool:
    longer = replace(buffer, size=buffer.size + shift)

    def shifted(tensor: Tensor) -> Tensor:
        return replace(tensor, buffer=longer, offset=tensor.offset + shift) if tensor.buffer is buffer else tensor

    offered = kernels_for(kernel.op.with_tensors(shifted), kernel.core)
    code = _code_of(kernel)
    alike = (other for other in offered if type(other) is type(kernel) and other.method == kernel.method)
    return any(_code_of(other) == code for other in alike)


def _code_of(kernel: Kernel[Any]) -> tuple[object, ...]:
    unit = TranslationUnit("net")
    inputs = tuple(f"x{index}" for index in range(len(kernel.op.inputs)))
    statement = kernel.emit(unit, Call(inputs, output="y", scratch="scratch"))
    return statement, unit.functions, [(table.values.dtype, table.values.tobytes()) for table in unit.constants]
