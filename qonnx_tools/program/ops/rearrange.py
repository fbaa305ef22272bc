"""Data movement."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from qonnx_tools.fixedpoint import Array, Integers
from qonnx_tools.program.steps import Op
from qonnx_tools.program.tensor import Tensor


@dataclass(frozen=True, eq=False)
class Rearrange(Op):
    """All data movement. Each output element is one element of the inputs, which have the output's width."""

    index: Array
    """Shaped like the output: positions in the inputs, flattened and laid end to end."""

    @classmethod
    def copy(cls, name: str, source: Tensor, destination: Tensor) -> Self:
        return cls(name, (source,), destination, np.arange(source.size, dtype=np.int32).reshape(destination.shape))

    @property
    def is_copy(self) -> bool:
        """Whether it moves its one input, whole and in order."""
        return len(self.inputs) == 1 and np.array_equal(self.index.ravel(), np.arange(self.inputs[0].size))

    def evaluate(self, *inputs: Integers) -> Integers:
        return np.concatenate([x.reshape(len(x), -1) for x in inputs], axis=1)[:, self.index]
