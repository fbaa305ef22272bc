"""GPTQ: rounding one input's weights at a time, while those not yet rounded make up for the error."""

import numpy as np

from qonnx_tools.fixedpoint import Array
from qonnx_tools.quantizer import tuning
from qonnx_tools.quantizer.hessian import Hessian

BLOCK_SIZE = 32
"""The errors of all earlier blocks reach a block in one matrix product. That is only for speed."""


class Gptq:
    def __init__(self, hessian: Hessian) -> None:
        # The strongest inputs go first, while most others are still free to make up for them ("act-order").
        self._order = np.argsort(-hessian.diagonal.sum(0), kind="stable")
        # Reversed before and after, Cholesky gives the upper triangular U with U U^T = H, so no inverse is needed.
        backwards = self._order[::-1]
        damped = hessian.damped(tuning.GPTQ_DAMPING)
        factor = np.linalg.cholesky(damped[:, backwards][:, :, backwards])[:, ::-1, ::-1]
        diagonal = np.einsum("gkk->gk", factor)
        self._shares = np.ascontiguousarray((factor / diagonal[:, None]).mT, np.float32)
        """[group, k, j]: how much of the error in an earlier weight j is added to weight k."""

    def round(self, steps: Array, low: Array, high: Array) -> Array:
        """Takes the weights divided by their scales, and the limits of each one's code, as [group, output, input]."""
        given = np.broadcast_arrays(steps, low, high)
        wanted, low, high = (np.ascontiguousarray(each[:, :, self._order].mT, np.float32) for each in given)
        codes = np.empty_like(wanted)
        errors = np.zeros_like(wanted)
        for start in range(0, wanted.shape[1], BLOCK_SIZE):
            block = slice(start, start + BLOCK_SIZE)
            targets = wanted[:, block] + self._shares[:, block, :start] @ errors[:, :start]
            for index in range(start, start + targets.shape[1]):
                from_block = self._shares[:, index : index + 1, start:index] @ errors[:, start:index]
                nearest = np.rint(targets[:, index - start] + from_block[:, 0])
                codes[:, index] = nearest.clip(low[:, index], high[:, index])
                errors[:, index] = wanted[:, index] - codes[:, index]
        return codes.mT[:, :, np.argsort(self._order)]
