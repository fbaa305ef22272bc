"""The matrix product for sums that need 64 bits: long rows of 16-bit values."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from qonnx_tools.codegen.asm.routine import Routine
from qonnx_tools.codegen.asm.thumb import R
from qonnx_tools.codegen.drivers.gemm import GEMM
from qonnx_tools.codegen.drivers.packing import Words, packed, words
from qonnx_tools.codegen.drivers.weights import WeightFormat
from qonnx_tools.codegen.isa.armv7em.assembler import Armv7em, word
from qonnx_tools.codegen.isa.armv7em.epilogue import RequantizeEpilogue
from qonnx_tools.fixedpoint import Integers
from qonnx_tools.targets.instructions import Mem, Shift, op

_WIDTH, _UNROLLED = 4, 16
_SPARE, _X, _W = R[3:6]
_SUMS = [R[at : at + 2] for at in range(6, 14, 2)]


@dataclass(frozen=True)
class LongProduct(WeightFormat):
    """In flash, for each four channels: their biases, two words of bytes for each step, and their multipliers."""

    steps: int
    channels: int
    output: RequantizeEpilogue
    out_step: int

    @property
    def title(self) -> str:
        return "8-bit weights"

    @property
    def nbytes(self) -> int:
        return 4 * -(-self.channels // _WIDTH) * (2 * _WIDTH + 2 * self.steps + _WIDTH)

    def pack(self, weights: Integers, bias: Integers, multipliers: Integers) -> Words:
        channels = np.arange(self.channels + -self.channels % _WIDTH).clip(0, self.channels - 1).reshape(-1, _WIDTH)
        taps = weights[channels].reshape(len(channels), 2, 2, self.steps, 2).transpose(0, 3, 1, 4, 2)
        taps = packed(taps.reshape(len(channels), -1, 4), 8)
        parts = np.stack([bias, bias >> 32], axis=-1)[channels], taps, multipliers[channels]
        return words([np.hstack([part.reshape(len(channels), -1) for part in parts])])


@lru_cache(maxsize=64)
def multiply_long(product: LongProduct) -> Routine:
    asm, output = Armv7em(), product.output
    x, y, weights, pixels = (asm.local(register) for register in R[:4])
    size, (trips, rest) = output.clamp.bits // 8, divmod(product.steps, _UNROLLED)

    def steps(count: int) -> None:
        code = []
        for step, number in np.ndindex(count, _WIDTH):
            code.append(op("sxtb16", _SPARE, word(_W, 8 * step + number // 2 * 4), Shift("ror", number % 2 * 8)))
            code.append(op("smlald", *_SUMS[number], word(_X, 4 * step), _SPARE))
        asm.extend_allocated(code, R[:3])
        asm.add(_X, 4 * count)
        asm.add(_W, 8 * count)

    def group(channels: int) -> None:
        asm.extend([op("ldm", f"{_W.name}!", list(R[6:])), op("ldr", _X, x)])
        if trips:
            with asm.repeat(trips, asm.local(), R[0]):
                steps(_UNROLLED)
        steps(rest)
        asm.set(R[1], output.addend)
        asm.emit("ldr", _X, y)
        for number, (low, high) in enumerate(_SUMS[:channels]):
            asm.extend([op("ldr", R[0], Mem(_W, 4 * number)), *output.long_code(low, high, R[0], R[1], _SPARE)])
            asm.emit(output.clamp.store, low, Mem(_X, size, "after"))
        asm.emit("str", _X, y)
        asm.add(_W, 4 * _WIDTH)

    with asm.count_down(pixels, R[0]):
        asm.emit("ldr", _W, weights)
        for count, channels in ((product.channels // _WIDTH, _WIDTH), (1, product.channels % _WIDTH)):
            if count and channels:
                with asm.repeat(count, asm.local(), R[0]):
                    group(channels)
        for place, step in ((x, 4 * product.steps), (y, product.out_step - size * product.channels)):
            asm.emit("ldr", R[0], place)
            asm.add(R[0], step)
            asm.emit("str", R[0], place)
    return asm.finish("multiply_long", GEMM)
