"""Data movement."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from qonnx_tools.fixedpoint import Array
from qonnx_tools.program.access import Gather
from qonnx_tools.program.op import Op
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
    def access(self) -> Gather:
        return Gather(self.index)

    @property
    def is_copy(self) -> bool:
        """Whether it moves its one input, whole and in order."""
        return self.access.is_copy(self)

    def evaluate(self, *inputs: Array) -> Array:
        return np.concatenate([x.reshape(len(x), -1) for x in inputs], axis=1)[:, self.index]
