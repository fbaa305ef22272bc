"""A plugin that uses every seam: a core with wait states, a weight format, a float op and a row-wise op."""

from dataclasses import dataclass, replace

import numpy as np

from qonnx_tools.codegen.asm.routine import Routine
from qonnx_tools.codegen.drivers.epilogue import Epilogue
from qonnx_tools.codegen.drivers.gemm import GEMM, IM2COL, GemmMicrokernel, offers_gemm
from qonnx_tools.codegen.drivers.weights import WeightFormat
from qonnx_tools.codegen.emit.unit import render
from qonnx_tools.codegen.kernel import implements
from qonnx_tools.codegen.portable.base import Portable, PortableElementwise
from qonnx_tools.codegen.portable.counts import ITERATION, load_centred, store_requantized
from qonnx_tools.fixedpoint import Multipliers, divide_up, round_up
from qonnx_tools.graph import shape_of
from qonnx_tools.ops import Operator, Role, register
from qonnx_tools.ops.lowering import Computed, View, from_floats, multipliers_into, to_floats
from qonnx_tools.program import Elementwise, Float, Op, Rowwise, Tensor
from qonnx_tools.program.ops import Conv
from qonnx_tools.targets import CORES, MemoryModel, Work, register_core

# A core with wait states, and an instruction set of its own.

register_core(
    replace(
        CORES["cortex-m4"],
        name="slow-flash",
        isas=("palette", "armv7em"),
        memory=MemoryModel(wait_states=5, read_width=16, code_cache=1024, data_cache=128),
    )
)


# A weight format, with the epilogue and the microkernel that read it.


@dataclass(frozen=True)
class PaletteWeights(WeightFormat):
    """For each channel, in words: its bias, its multiplier, a palette of four bytes, and then two bits a weight."""

    channels: int
    depth: int

    title = "2-bit palette"

    @property
    def channel_words(self):
        return 3 + divide_up(self.depth, 16)

    @property
    def nbytes(self):
        return 4 * self.channels * self.channel_words

    def pack(self, weights, bias, constants):
        table = np.zeros((self.channels, self.channel_words), np.uint32)
        table[:, 0] = bias.astype(np.uint32)
        table[:, 1] = constants
        for words, row in zip(table, weights, strict=True):
            palette, indices = np.unique(row, return_inverse=True)
            words[2:3] = np.resize(palette, 4).astype(np.int8).view(np.uint32)
            fields = np.pad(indices, (0, -self.depth % 16)).reshape(-1, 16)
            words[3:] = (fields << 2 * np.arange(16)).sum(axis=1)
        return table.ravel()

    def unpack(self, table):
        words = table.reshape(self.channels, -1)
        palettes = words[:, 2:3].copy().view(np.int8)
        indices = (words[:, 3:, None] >> 2 * np.arange(16) & 3).reshape(self.channels, -1)
        return np.take_along_axis(palettes, indices[:, : self.depth], axis=1).astype(np.int64)


class WideEpilogue(Epilogue):
    """Takes the whole 64-bit product."""

    def constants(self, multipliers):
        return multipliers.values


_IM2COL = """
    void NAME({{parameters}}) {
        const uint8_t *window = x;
        for (uint8_t *patch = patches; pixels--; window += {{source.pixel_step}}, patch += {{patch_bytes}}) {
            uint8_t *to = patch;
            for (int32_t row = 0; row < {{source.rows}}; row++) {
                for (int32_t column = 0; column < {{source.columns}}; column++) {
                    const uint8_t *piece = window + row * {{source.row_step}} + column * {{source.column_step}};
                    for (int32_t i = 0; i < {{source.length}}; i++) *to++ = piece[i];
                }
            }
        }
    }
"""
_GEMM = """
    void NAME({{parameters}}) {
        const {{x.dtype}}_t *patch = patches;
        for ({{y.dtype}}_t *out = y; tiles--; patch += {{kernel.patch_bytes}}, out += {{kernel.out_bytes}}) {
            const uint32_t *words = weights;
            for (int32_t n = 0; n < {{format.channels}}; n++, words += {{format.channel_words}}) {
                const int8_t *palette = (const int8_t *)(words + 2);
                int32_t sum = (int32_t)words[0];
                for (int32_t k = 0; k < {{format.depth}}; k++) {
                    sum += patch[k] * palette[words[3 + k / 16] >> 2 * (k % 16) & 3];
                }
                const int64_t product = (int64_t)sum * (int32_t)words[1];
                const int64_t code = ((product + {{2 ** shift // 2}}) >> {{shift}}) + {{y.zero_point}};
                out[n] = ({{y.dtype}}_t)(code < {{y.low}} ? {{y.low}} : code > {{y.high}} ? {{y.high}} : code);
            }
        }
    }
"""


@offers_gemm("palette")
@dataclass(frozen=True, eq=False, kw_only=True)
class PaletteMicrokernel(GemmMicrokernel):
    op: Conv

    @classmethod
    def after_im2col(cls, op, core):
        is_narrow = op.inputs[0].dtype.itemsize == op.output.dtype.itemsize == 1 and op.bound < 1 << 30
        has_palettes = op.weight_bits <= 8 and all(len(np.unique(row)) <= 4 for row in op.weights)
        if is_narrow and has_palettes:
            depth = op.weights[0].size
            yield cls(
                mr=(1,),
                nr=1,
                weights=PaletteWeights(len(op.weights) // op.groups, depth),
                epilogue=WideEpilogue(),
                patch_bytes=round_up(depth, 4),
                out_bytes=len(op.weights),
                op=op,
            )

    def im2col(self, source):
        text = render(_IM2COL, parameters=", ".join(IM2COL), source=source, patch_bytes=self.patch_bytes)
        pixel = (Work(loads=1, stores=1) + ITERATION) * source.size
        return Routine(hint="im2col", text=text, size=60, per_call=Work(operations=10), per_count=pixel, stack=24)

    def routine(self, mr):
        op = self.op
        text = render(
            _GEMM,
            parameters=", ".join(GEMM),
            kernel=self,
            format=self.weights,
            x=op.inputs[0].encoding,
            y=op.output.encoding,
            shift=op.multipliers.shift,
        )
        mac = Work(loads=3, operations=5, multiply_adds=1) + ITERATION
        pixel = (mac * self.weights.depth + store_requantized(op.output, 1 << 32)) * self.weights.channels
        return Routine(hint="gemm", text=text, size=140, per_call=Work(operations=20), per_count=pixel, stack=48)


# An op in float32.


@dataclass(frozen=True, eq=False)
class FloatCubic(Op):
    access = Elementwise()

    def evaluate(self, x):
        return x * x * x + x


@register
class Cubic(Operator):
    domain = "com.example"
    types = ("Cubic",)
    role = Role.COMPUTE

    def compute(self, inputs, attributes):
        return [inputs[0] ** 3 + inputs[0]]

    def map_axis(self, node, index, axis):
        return axis

    def lower(self, node, lowering):
        x = to_floats(lowering.view(node.inputs[0]), lowering)
        y = Tensor.new(node.name, x.shape, Float())
        lowering.steps.append(FloatCubic(node.name, (x,), y))
        return [from_floats(y)]


@implements(FloatCubic)
class PortableCubic(PortableElementwise):
    tensor_types = (Float,)
    title = "cubic"
    template = 'for (int32_t i = 0; i < {{y.size}}; i++) y[i] = {{float_product("x[i] * x[i]", "x[i]")}} + x[i];'
    element_work = Work(loads=2, float_operations=3, stores=2)


# An op on rows, which fuses and streams.


@dataclass(frozen=True, eq=False)
class RowDifference(Op):
    multipliers: Multipliers
    bound: int

    access = Rowwise()

    def evaluate(self, x):
        return self.multipliers.apply(np.diff(x, prepend=0))


@register
class Difference(Operator):
    """Each value less the one before it along the last axis."""

    domain = "com.example"
    types = ("Difference",)
    role = Role.COMPUTE

    def compute(self, inputs, attributes):
        return [np.diff(inputs[0], prepend=np.float32(0))]

    def map_axis(self, node, index, axis):
        return axis if axis < len(shape_of(node.inputs[0])) - 1 else None

    def lower(self, node, lowering):
        view = lowering.view(node.inputs[0])
        x = lowering.tensor(view.reshape(-1, view.shape[-1]))
        bound = 2 * x.encoding.reach

        def build(output):
            multipliers = multipliers_into(output.encoding, x.encoding.scale, bound)
            return RowDifference(node.name, (x,), output, multipliers, bound)

        largest = bound * x.encoding.scale
        return [View.of(Computed(x.shape, (-largest, largest), build)).reshape(*view.shape)]


@implements(RowDifference)
class PortableRowDifference(Portable):
    title = "difference"
    template = """
        % set multiplier = op.multipliers.values.item()
        for (int32_t row = 0; row < {{x.shape[0]}}; row++) {
            for (int32_t i = 0, before = 0; i < {{x.shape[1]}}; i++) {
                const int32_t value = {{centred(x, "*x++")}}, change = value - before;
                *y++ = {{requantized("change", multiplier, op.multipliers.shift, op.bound * multiplier)}};
                before = value;
            }
        }
    """

    @property
    def work(self):
        op = self.op
        return (load_centred(op.inputs[0]) + store_requantized(op.output, 1 << 32) + ITERATION) * op.output.size
