"""The matmul driver: the product of two computed tensors, one matrix at a time."""

from qonnx_tools.codegen.drivers.base import Tuned
from qonnx_tools.codegen.emit.unit import TranslationUnit
from qonnx_tools.codegen.kernel import Call
from qonnx_tools.program.ops import MatMul
from qonnx_tools.targets import Work

MATMUL = ("const void *left", "const void *right", "void *y")


class MatMulKernel(Tuned[MatMul]):
    """Its one routine takes MATMUL."""

    algorithm = "matmul"

    @property
    def work(self) -> Work:
        return self.routines[0].work(calls=self.op.output.shape[0])

    def emit(self, unit: TranslationUnit, call: Call) -> str:
        op = self.op
        function = self.routines[0].add_to(unit)
        pointers = [
            f"{pointer} + item * {tensor.size // tensor.shape[0]}" if tensor.shape[0] > 1 else pointer
            for pointer, tensor in zip((*call.inputs, call.output), op.operands, strict=True)
        ]
        return f"for (int32_t item = 0; item < {op.output.shape[0]}; item++)\n    {function}({', '.join(pointers)});"
