"""Pools, and reductions, which are pools whose window is the whole of some axes."""

import math
import operator

import numpy as np

from qonnx_tools.fixedpoint import Array
from qonnx_tools.graph import Node, constant_of, input_at, is_op, shape_of
from qonnx_tools.graph.windows import WindowAttributes
from qonnx_tools.ops.conv import stack
from qonnx_tools.ops.description import Description, Spatial, Vjp
from qonnx_tools.ops.geometry import Geometry, why_not_image
from qonnx_tools.ops.gradients import convolution_vjp, extreme_vjp, max_pool_vjp, sum_vjp
from qonnx_tools.ops.lowering import Computed, Lowering, Stored, View, compress
from qonnx_tools.ops.lowering.floats import float_step, mapped
from qonnx_tools.ops.lowering.requantize import multipliers_into
from qonnx_tools.ops.operator import Operator, Role, why_not_constant
from qonnx_tools.ops.registry import register
from qonnx_tools.program import Op, Tensor, Window
from qonnx_tools.program.ops import FloatPool, MaxPool, Reduction, SumPool


def _max_pool(node: Node, lowering: Lowering, image: View, window: Window, result: tuple[int, ...]) -> View:
    if image.has_floats:
        reduction = Reduction.MINIMUM if node.op == "ReduceMin" else Reduction.MAXIMUM
        return float_step(lowering, FloatPool, [image], (*result, image.shape[2]), window, reduction)
    x = lowering.tensor(image)
    output = Tensor.new(node.name, (*result, x.shape[2]), x.encoding)
    lowering.steps.append(MaxPool(node.name, (x,), output, window, least=node.op == "ReduceMin"))
    return View.of(Stored(output))


def window_sums(node: Node, lowering: Lowering, image: View, window: Window, counts: Array) -> View:
    """`counts` holds the divisor of each output position."""
    if lowering.in_float:
        sums = float_step(lowering, FloatPool, [image], (*counts.shape, image.shape[2]), window, Reduction.SUM)
        return sums if (counts == 1).all() else mapped(lowering, operator.mul, sums, 1 / counts[..., None])
    x = lowering.tensor(image)
    factors = x.encoding.scale / compress(counts)[..., None]
    bound = math.prod(window.size) * x.encoding.reach
    max_abs = bound * x.encoding.scale / float(counts.max())

    def build(output: Tensor) -> Op:
        return SumPool(node.name, (x,), output, window, multipliers_into(output.encoding, factors, bound))

    return View.of(Computed((*counts.shape, x.shape[2]), (-max_abs, max_abs), build, is_loose=x.encoding.bits > 16))


class _Pool(Spatial, Operator):
    def map_axis(self, node: Node, index: int, axis: int) -> int | None:
        return axis if axis < 2 else None

    def sliding_window(self, node: Node) -> WindowAttributes:
        return WindowAttributes(node)

    def why_not(self, node: Node) -> str | None:
        return why_count_is_disputed(node) or why_not_image(node)

    def lower(self, node: Node, lowering: Lowering) -> list[View]:
        geometry = Geometry(node)
        batch = geometry.channels_last(lowering.view(node.inputs[0]))
        window = geometry.window
        images = [batch[index] for index in range(batch.shape[0])]
        if node.op == "MaxPool":
            results = [_max_pool(node, lowering, image, window, geometry.result) for image in images]
        else:
            counts = np.outer(*(counted_cells(node, geometry, axis, batch.shape[1 + axis]) for axis in (0, 1)))
            results = [window_sums(node, lowering, image, window, counts) for image in images]
        return [geometry.channels_first(stack(results))]


def why_count_is_disputed(node: Node) -> str | None:
    """ONNX's own test of a dilated average over a volume counts the overhang of `ceil_mode`. onnxruntime does not."""
    window = WindowAttributes(node)
    may_count_overhang = node.attrs.get("ceil_mode") and node.attrs.get("count_include_pad")
    if not may_count_overhang or len(window.kernel) < 3 or max(window.dilations) == 1:
        return None
    return "ONNX and onnxruntime disagree on whether it counts the overhang of `ceil_mode`. Give `pads` in its place"


def counted_cells(node: Node, geometry: Geometry, axis: int, size: int) -> Array:
    """Declared padding counts when asked for. The overhang that `ceil_mode` adds never does."""
    start = 0
    end = size
    if node.attrs.get("count_include_pad"):
        start -= geometry.pads_before[axis]
        end += geometry.pads_after[axis]
    positions = geometry.window.positions(axis, geometry.result[axis])
    return np.asarray(np.maximum(((positions >= start) & (positions < end)).sum(axis=1), 1))


class _Extreme(Description):
    """The largest or the least of some values."""

    def commutes_with_scale(self, node: Node, inputs: set[int], positive: bool) -> bool:
        return positive

    def commutes_with_shift(self, node: Node) -> bool:
        return True

    def commutes_with_clamp(self, node: Node) -> bool:
        return self.is_spatial(node)

    def shows_clipping(self, node: Node, low_end: bool) -> bool:
        return not low_end or is_op(node, "ReduceMin")


@register
class MaxPooling(_Extreme, _Pool):
    """1D and 2D, with any padding, dilation and `ceil_mode`."""

    types = ("MaxPool",)
    role = Role.MOVE

    def vjp(self, node: Node) -> Vjp:
        return max_pool_vjp(node)


@register
class AveragePooling(_Pool):
    """1D and 2D, with any padding, dilation, `ceil_mode` and `count_include_pad`."""

    types = ("AveragePool",)
    role = Role.COMPUTE

    def commutes_with_scale(self, node: Node, inputs: set[int], positive: bool) -> bool:
        return True

    def commutes_with_shift(self, node: Node) -> bool:
        window = WindowAttributes(node)
        may_be_padded = window.has_auto_pad or node.attrs.get("ceil_mode") or window.pads.any()
        return not (may_be_padded and node.attrs.get("count_include_pad"))

    def vjp(self, node: Node) -> Vjp | None:
        _, channels, *positions = shape_of(node.outputs[0])
        if max(positions) == 1:
            return sum_vjp(node, reduced_axes(node), is_mean=True)
        kernel = WindowAttributes(node).kernel
        return convolution_vjp(node, np.full((channels, 1, *kernel), 1 / math.prod(kernel), np.float32), channels)


def gather_axes(view: View, axes: list[int]) -> tuple[View, list[int]]:
    """The view as (outer, the axes, inner), as near to memory order as can be, and the other axes in that order."""
    order = [axis for axis in view.memory_order() if view.shape[axis] > 1 or axis not in axes]
    chosen = [axis for axis in order if axis in axes]
    cut = order.index(chosen[0]) if chosen else len(order)
    outer = order[:cut]
    inner = [axis for axis in order[cut:] if axis not in axes]
    trivial = [axis for axis in axes if axis not in chosen]
    sizes = (math.prod(view.shape[axis] for axis in part) for part in (outer, chosen, inner))
    return view.transpose(outer + chosen + trivial + inner).reshape(*sizes), outer + inner


def scatter_axes(result: View, source: tuple[int, ...], kept: list[int], shape: tuple[int, ...]) -> View:
    """Gives the result of reducing what `gather_axes` returned its ONNX shape."""
    return result.reshape(*(source[axis] for axis in kept)).untranspose(kept).reshape(*shape)


def axis_after_reduction(node: Node, axis: int, reduced: list[int]) -> int | None:
    if axis in reduced:
        return None
    if node.attrs.get("keepdims", 1):
        return axis
    return axis - sum(other < axis for other in reduced)


class _Reduction(Operator):
    def map_axis(self, node: Node, index: int, axis: int) -> int | None:
        return axis_after_reduction(node, axis, reduced_axes(node)) if index == 0 else None

    def is_spatial(self, node: Node) -> bool:
        return is_op(node, "GlobalAveragePool", "GlobalMaxPool")

    def reduces(self, node: Node) -> bool:
        return True

    def why_not(self, node: Node) -> str | None:
        return why_not_constant(node, 1)

    def lower(self, node: Node, lowering: Lowering) -> list[View]:
        view = lowering.view(node.inputs[0])
        image, kept = gather_axes(view, reduced_axes(node))
        rows, count, _ = image.shape
        window = Window((1, count))
        if self.role is Role.MOVE:
            result = _max_pool(node, lowering, image, window, (rows, 1))
        elif is_op(node, "ReduceProd"):
            result = float_step(lowering, FloatPool, [image], (rows, 1, image.shape[2]), window, Reduction.PRODUCT)
        else:
            divisor = 1 if node.op == "ReduceSum" else count
            result = window_sums(node, lowering, image, window, np.full((rows, 1), divisor))
        return [scatter_axes(result, view.shape, kept, shape_of(node.outputs[0]))]


def reduced_axes(node: Node) -> list[int]:
    rank = len(shape_of(node.inputs[0]))
    if node.op.endswith("Pool"):
        return list(range(2, rank))
    axes = constant_of(input_at(node, 1))
    if axes is None or not axes.size:
        return [] if node.attrs.get("noop_with_empty_axes") else list(range(rank))
    return sorted({int(axis) % rank for axis in axes.ravel()})


@register
class ExtremeReduction(_Extreme, _Reduction):
    """Over any axes."""

    types = ("GlobalMaxPool", "ReduceMax", "ReduceMin")
    role = Role.MOVE

    def vjp(self, node: Node) -> Vjp:
        return extreme_vjp(node, reduced_axes(node))


@register
class SumReduction(_Reduction):
    """Over any axes."""

    types = ("GlobalAveragePool", "ReduceMean", "ReduceSum")
    role = Role.COMPUTE

    def commutes_with_scale(self, node: Node, inputs: set[int], positive: bool) -> bool:
        return True

    def commutes_with_shift(self, node: Node) -> bool:
        return not is_op(node, "ReduceSum")

    def vjp(self, node: Node) -> Vjp:
        return sum_vjp(node, reduced_axes(node), is_mean=not is_op(node, "ReduceSum"))


@register
class ProductReduction(_Reduction):
    """Of floats, over any axes, as a float step."""

    types = ("ReduceProd",)
    role = Role.COMPUTE

    def why_not(self, node: Node) -> str | None:
        return "a product of many floats has only a float form"

    def why_not_float(self, node: Node) -> str | None:
        return why_not_constant(node, 1)
