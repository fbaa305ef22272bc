"""The product of two computed matrices."""

from dataclasses import dataclass

from qonnx_tools.fixedpoint import Integers, Multipliers
from qonnx_tools.program.op import Op
from qonnx_tools.program.tensor import Tensor


@dataclass(frozen=True, eq=False)
class MatMul(Op):
    """(count, rows, depth) and (count, columns, depth) give (count, rows, columns). Either count may be 1."""

    multipliers: Multipliers

    @property
    def macs(self) -> int:
        return self.output.size * self.inputs[0].shape[2]

    @property
    def bound(self) -> int:
        return product_bound(*self.inputs)

    def evaluate(self, *inputs: Integers) -> Integers:
        return self.multipliers.apply(inputs[0] @ inputs[1].swapaxes(-1, -2))


def product_bound(left: Tensor, right: Tensor) -> int:
    return left.shape[2] * left.encoding.reach * right.encoding.reach
