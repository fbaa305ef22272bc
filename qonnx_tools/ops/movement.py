"""Operators that only move values. onnxruntime runs each on the positions of its elements, attributes and all."""

import math
from typing import ClassVar

import numpy as np

from qonnx_tools.graph import Node, input_at, is_op, shape_of
from qonnx_tools.graph.positions import index_map
from qonnx_tools.graph.training import why_not_for_inference
from qonnx_tools.graph.windows import pad_widths
from qonnx_tools.ops import traits
from qonnx_tools.ops.description import Broadcasting, Motion, axis_of
from qonnx_tools.ops.elementwise import scalar_of
from qonnx_tools.ops.embedding import is_embedding
from qonnx_tools.ops.history import shift_in_place
from qonnx_tools.ops.lowering import Constant, Lowering, View
from qonnx_tools.ops.operator import Operator, Role, why_not_constant
from qonnx_tools.ops.registry import register


def is_permutation(node: Node) -> bool:
    """Whether the node shows each element of its one input exactly once."""
    keeps_all = is_op(node, "Dropout") or traits.moves(node, Motion.COPY, Motion.RESHAPE, Motion.TRANSPOSE)
    return keeps_all and len(node.outputs) == 1 and not why_not_constant(node, 1)


def move(node: Node, lowering: Lowering, data: dict[int, View]) -> list[View]:
    """The node's outputs, given a view for each input that holds data."""
    merged = View.merged(list(data.values()))
    given = {index: view.index for index, view in zip(data, merged, strict=True)}
    return [merged[0].with_index(result.astype(np.int32)) for result in index_map(node, given, lowering.constant)]


def move_or_zero(node: Node, lowering: Lowering) -> list[View]:
    """For a node that gives elements of its first input, and zeros of its own: those are position 0."""
    _, view = View.merged([View.of(Constant(np.zeros(()))), lowering.view(node.inputs[0])])
    return move(node, lowering, {0: view})


class Movement(Operator):
    role = Role.MOVE
    kind: ClassVar[Motion] = Motion.OTHER

    def motion(self, node: Node) -> Motion:
        return self.kind

    def commutes_with_clamp(self, node: Node) -> bool:
        return self.kind in (Motion.RESHAPE, Motion.TRANSPOSE, Motion.CUT, Motion.BLOCKS) and node.op != "Split"

    def why_not(self, node: Node) -> str | None:
        return why_not_constant(node, 1)

    def lower(self, node: Node, lowering: Lowering) -> list[View]:
        return move(node, lowering, {0: lowering.view(node.inputs[0])})


@register
class Reshape(Movement):
    """Free. A copy is made only if the next layer needs another order in memory."""

    types = ("Flatten", "Reshape", "Squeeze", "Unsqueeze")
    kind = Motion.RESHAPE

    def lower(self, node: Node, lowering: Lowering) -> list[View]:
        return [lowering.view(node.inputs[0]).reshape(*shape_of(node.outputs[0]))]


@register
class Transpose(Movement):
    """Free. A copy is made only if the next layer needs another order in memory."""

    types = ("Transpose",)
    kind = Motion.TRANSPOSE

    def lower(self, node: Node, lowering: Lowering) -> list[View]:
        view = lowering.view(node.inputs[0])
        return [view.transpose(node.attrs.get("perm", range(len(view.shape))[::-1]))]


@register
class Identity(Movement):
    """Free."""

    types = ("Identity",)
    kind = Motion.COPY

    def map_axis(self, node: Node, index: int, axis: int) -> int | None:
        return axis

    def commutes_with_scale(self, node: Node, inputs: set[int], positive: bool) -> bool:
        return True

    def commutes_with_shift(self, node: Node) -> bool:
        return True

    def lower(self, node: Node, lowering: Lowering) -> list[View]:
        return [lowering.view(node.inputs[0])]


@register
class Dropout(Movement):
    """Free, outside training mode."""

    types = ("Dropout",)

    def why_not(self, node: Node) -> str | None:
        return why_not_for_inference(node) or super().why_not(node)

    def map_axis(self, node: Node, index: int, axis: int) -> int | None:
        return axis if index == 0 else None

    def lower(self, node: Node, lowering: Lowering) -> list[View]:
        view = lowering.view(node.inputs[0])
        masks = [View.of(Constant(np.ones(view.shape))) for _ in node.outputs[1:]]
        return [view, *masks]


@register
class Cut(Movement):
    """With constant indices and sizes. Free where the result is contiguous in memory, else one strided copy."""

    types = ("Gather", "Slice", "Split")
    kind = Motion.CUT

    def matches(self, node: Node) -> bool:
        return not is_embedding(node)

    def shows_clipping(self, node: Node, low_end: bool) -> bool:
        return is_op(node, "Split")  # The others may drop just the values that were cut off.


@register
class Blocks(Movement):
    """With constant sizes. One strided copy."""

    types = ("DepthToSpace", "SpaceToDepth", "Tile")
    kind = Motion.BLOCKS


@register
class Reverse(Movement):
    """With constant lengths. One copy."""

    types = ("ReverseSequence",)
    kind = Motion.REVERSE


@register
class Selection(Movement):
    """With constant indices and sizes. Free where the result is contiguous in memory, else one copy."""

    types = ("Compress", "Expand", "GatherElements", "GatherND")


@register
class Concat(Movement):
    """On any axis. Inputs with other encodings are rescaled, and constant borders become a convolution's padding."""

    types = ("Concat",)
    kind = Motion.JOIN

    def map_axis(self, node: Node, index: int, axis: int) -> int | None:
        return None if axis == axis_of(node, 0) else axis

    def why_not(self, node: Node) -> str | None:
        return None

    def lower(self, node: Node, lowering: Lowering) -> list[View]:
        if shifted := shift_in_place(node, lowering):
            return [shifted]
        views = View.merged([lowering.view(value) for value in node.inputs if math.prod(shape_of(value))])
        return [views[0].with_index(np.concatenate([view.index for view in views], node.attrs["axis"]))]


@register
class Pad(Movement):
    """Constant, edge, reflect and wrap. Constant padding before a convolution costs no copy."""

    types = ("Pad",)
    kind = Motion.FILL

    def map_axis(self, node: Node, index: int, axis: int) -> int | None:
        widths = pad_widths(node)
        return axis if index == 0 and widths is not None and not widths[:, axis].any() else None

    def commutes_with_scale(self, node: Node, inputs: set[int], positive: bool) -> bool:
        if self.commutes_with_shift(node) or input_at(node, 2) is None:
            return True
        return bool(scalar_of(node.inputs[2]) == 0)

    def commutes_with_shift(self, node: Node) -> bool:
        return bool(node.attrs.get("mode", "constant") != "constant")

    def lower(self, node: Node, lowering: Lowering) -> list[View]:
        given = input_at(node, 2)
        fill = View.of(Constant(np.zeros(()))) if given is None else lowering.view(given).reshape()
        return move(node, lowering, {0: lowering.view(node.inputs[0]), 2: fill})


@register
class Choice(Broadcasting, Movement):
    """With a constant condition. Free where the result is contiguous in memory, else one copy."""

    types = ("Where",)
    kind = Motion.FILL

    def why_not(self, node: Node) -> str | None:
        return None

    def lower(self, node: Node, lowering: Lowering) -> list[View]:
        return move(node, lowering, {index: lowering.view(node.inputs[index]) for index in (1, 2)})


@register
class Assignment(Movement):
    """With constant indices and no reduction, as PyTorch writes an assignment to a slice."""

    types = ("ScatterElements", "ScatterND")
    kind = Motion.FILL

    def why_not(self, node: Node) -> str | None:
        return None

    def lower(self, node: Node, lowering: Lowering) -> list[View]:
        return move(node, lowering, {index: lowering.view(node.inputs[index]) for index in (0, 2)})


@register
class Triangle(Movement):
    """With a constant diagonal. One copy."""

    types = ("Trilu",)
    kind = Motion.FILL

    def lower(self, node: Node, lowering: Lowering) -> list[View]:
        return move_or_zero(node, lowering)
