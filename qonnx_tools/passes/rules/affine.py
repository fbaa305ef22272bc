"""`scale * x + shift` with constant arrays, however it is written, and how it moves past other operators."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from qonnx_tools.fixedpoint import Array
from qonnx_tools.graph import Model, Node, Value, constant_of, has_shape, is_op, present, shape_of
from qonnx_tools.graph.nodes import has_open_sizes
from qonnx_tools.graph.positions import index_map
from qonnx_tools.ops import traits
from qonnx_tools.ops.affine import affine_input, affine_terms
from qonnx_tools.ops.description import Motion
from qonnx_tools.ops.lowering import compress
from qonnx_tools.ops.operator import activations
from qonnx_tools.passes.rules.axes import AxisMap, has_constant_settings
from qonnx_tools.passes.rules.revisions import stops_folding


@dataclass(frozen=True)
class Affine:
    """Both arrays are float64, have the rank of the tensor, and have size 1 on each axis along which they agree."""

    scale: Array
    shift: Array

    @classmethod
    def make(cls, scale: Array | float, shift: Array | float, rank: int) -> Self:
        return cls(_compact(np.asarray(scale, np.float64), rank), _compact(np.asarray(shift, np.float64), rank))

    @classmethod
    def identity(cls, value: Value) -> Self:
        return cls.make(1.0, 0.0, len(shape_of(value)))

    @property
    def is_identity(self) -> bool:
        return not self.node_count

    @property
    def node_count(self) -> int:
        """How many nodes `build` makes."""
        return int(self.scales) + int(self.shifts)

    @property
    def scales(self) -> bool:
        return bool((self.scale != 1).any())

    @property
    def shifts(self) -> bool:
        return bool(self.shift.any())

    @property
    def fits_float32(self) -> bool:
        return all((np.abs(array) <= np.finfo(np.float32).max).all() for array in (self.scale, self.shift))

    @property
    def axes(self) -> set[int]:
        """Those along which it varies."""
        return {axis for array in (self.scale, self.shift) for axis, size in enumerate(array.shape) if size != 1}

    @property
    def _size(self) -> int:
        """One that grows by a reshape is repeated along another axis, which ties it to the size of that."""
        return self.scale.size + self.shift.size

    def then(self, other: Self) -> Self:
        return self.make(self.scale * other.scale, self.shift * other.scale + other.shift, self.scale.ndim)

    def per_channel(self, channels: int) -> tuple[Array, Array]:
        """For one that varies along a single axis at most."""
        return np.broadcast_to(self.scale.ravel(), channels), np.broadcast_to(self.shift.ravel(), channels)

    def source_of(self, result: float) -> Array | None:
        """The values that become this one."""
        with np.errstate(all="ignore"):
            source = np.where(self.shift == result, 0, (result - self.shift) / self.scale)
            return compress(source) if np.isfinite(source.astype(np.float32)).all() else None

    def split(self, axis: int, sizes: Sequence[int]) -> list[Self]:
        """For each part of the tensor along an axis."""
        scales, shifts = (
            [array] * len(sizes) if array.shape[axis] == 1 else np.split(array, np.cumsum(sizes)[:-1], axis)
            for array in (self.scale, self.shift)
        )
        return [self.make(scale, shift, scale.ndim) for scale, shift in zip(scales, shifts, strict=True)]

    def behind(self, node: Node) -> list[Self]:
        """The same function of each result of a node. Empty where there is none."""
        if is_op(node, "Split"):
            axis = node.attrs.get("axis", 0)
            return self.split(axis, [shape_of(value)[axis] for value in node.outputs])
        if traits.moves(node, Motion.CUT):
            if not has_constant_settings(node):
                return []
            (taken,) = index_map(node)
            shape = shape_of(node.inputs[0])
            scale, shift = (np.asarray(np.broadcast_to(array, shape).take(taken)) for array in (self.scale, self.shift))
            return [self.make(scale, shift, scale.ndim)] if scale.size else []
        moved = self.across(node, forward=True)
        return [moved] if moved else []

    def across(self, node: Node, forward: bool) -> Self | None:
        """The same function on the other side of a node, where that gives the same result."""
        if len(present(node.outputs)) != 1 or not (has_shape(node.inputs[0]) and has_shape(node.outputs[0])):
            return None
        before = shape_of(node.inputs[0])
        after = shape_of(node.outputs[0])
        here, there = (before, after) if forward else (after, before)
        if axes := AxisMap.of(node):
            if not forward:
                axes = axes.inverse()
            return type(self)(axes.apply(self.scale), axes.apply(self.shift))
        if traits.is_reshape(node):
            scale, shift = (
                array.reshape(()) if array.size == 1 else np.broadcast_to(array, here).reshape(there)
                for array in (self.scale, self.shift)
            )
            moved = self.make(scale, shift, len(there))
            return None if has_open_sizes(node) and moved._size > self._size else moved
        return self if len(here) == len(there) and self._commutes_with(node) else None

    def _commutes_with(self, node: Node) -> bool:
        # A constant border gets a value of its own, which is for `Carry` to work out.
        has_border = is_op(node, "Pad") and not traits.commutes_with_shift(node)
        if has_border or stops_folding(node):
            return False
        if not traits.commutes_with_scale(node, {0}, positive=bool((self.scale > 0).all())):
            return False
        if self.shifts and not traits.commutes_with_shift(node):
            return False
        return all(traits.map_axis(node, 0, axis) == axis for axis in self.axes)

    def build(self, model: Model, value: Value, hint: str) -> Value:
        if self.scales:
            value = _with_constant(model, "Mul", value, self.scale, f"{hint}_scale")
        if self.shifts:
            value = _with_constant(model, "Add", value, self.shift, f"{hint}_shift")
        return value


def _with_constant(model: Model, op: str, value: Value, array: Array, name: str) -> Value:
    operand = array.reshape(()) if array.size == 1 else array
    return model.add(op, [value, model.constant(operand.astype(value.dtype), f"{name}s")], name)


def _compact(array: Array, rank: int) -> Array:
    return compress(array.reshape((1,) * (rank - array.ndim) + array.shape))


def operand_of(node: Node) -> Value:
    """For a node that `match_affine` takes."""
    return activations(node)[0]


class AffineMatch(NamedTuple):
    source: Value
    affine: Affine


def match_affine(node: Node | None) -> AffineMatch | None:
    """The tensor that a node scales and shifts by constants that are not quantized, and by what."""
    source = affine_input(node)
    if node is None or source is None or 0 in source.shape or node.attrs.get("training_mode"):
        return None
    arrays = [constant_of(value) for value in node.inputs if value is not source]
    constants = [array.astype(np.float64) for array in arrays if array is not None]
    if len(constants) < len(arrays):
        return None
    terms = affine_terms(node, source is node.inputs[0], constants)
    return None if terms is None else AffineMatch(source, Affine.make(*terms, len(shape_of(source))))
