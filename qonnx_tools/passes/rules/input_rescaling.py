"""The scale and shift that a model applies to its raw input."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from qonnx_tools.graph import Model, Node, Value, constant_of, has_shape, is_op, producer, readers, shape_of
from qonnx_tools.graph.editor import redirect
from qonnx_tools.graph.positions import index_map
from qonnx_tools.ops import traits
from qonnx_tools.ops.description import Motion
from qonnx_tools.passes.rules.affine import Affine, match_affine, operand_of
from qonnx_tools.passes.rules.axes import MAX_DISTANCE, has_constant_settings, is_rearrangement
from qonnx_tools.passes.rules.driver import for_any_size


@dataclass(frozen=True)
class Rescaling:
    """The scales and shifts that all readers of a value see, as one function of that value."""

    source: Value
    affine: Affine
    nodes: list[Node]
    end: Value
    """The last value before the graph branches or does anything else."""

    @classmethod
    def behind(cls, model: Model, source: Value) -> Self:
        total = Affine.identity(source)
        value = source
        nodes = []
        moves: list[Node] = []
        while node := model.only_reader(value):
            if not has_shape(node.outputs[0]) or model.is_output(node.outputs[0]):
                break
            if found := match_affine(node):
                step: Affine | None = found.affine
                for move in reversed(moves):
                    step = step and step.across(move, forward=False)
                if step is None or not total.then(step).fits_float32:
                    break
                total = total.then(step)
                nodes.append(node)
            elif traits.moves(node, Motion.TRANSPOSE, Motion.RESHAPE) and len(moves) < MAX_DISTANCE:
                moves.append(node)
            else:
                break
            value = node.outputs[0]
        return cls(source, total, nodes, value)

    @property
    def is_gathered(self) -> bool:
        """Whether it stands directly behind its source, in no more nodes than it needs."""
        operands = [self.source, *(node.outputs[0] for node in self.nodes)]
        adjacent = all(operand_of(node) is value for node, value in zip(self.nodes, operands, strict=False))
        plain = not any(is_op(node, "BatchNormalization", "Neg") for node in self.nodes)
        return adjacent and plain and len(self.nodes) <= self.affine.node_count

    def gather(self, model: Model) -> None:
        for node in self.nodes:
            model.substitute(node.outputs[0], operand_of(node))
        insert_behind(model, self.source, self.affine)


def insert_behind(model: Model, value: Value, affine: Affine) -> None:
    """Makes all readers of the value read a function of it."""
    nodes = list(value.outputs)
    redirect(nodes, value, affine.build(model, value, value.name))


def is_raw(value: Value) -> bool:
    """Whether nothing but scales, shifts, casts and rearrangements lie between the graph's inputs and the value."""
    for _ in range(MAX_DISTANCE):
        if (source := producer(value)) is None:
            return constant_of(value) is None
        if match_affine(source):
            value = operand_of(source)
        elif is_rearrangement(source) or is_op(source, "Cast", "Concat"):
            value = source.inputs[0]
        else:
            break
    return False


@for_any_size
def split_over_concat(model: Model, node: Node) -> str | None:
    """Inputs that are joined and then rescaled may be in unrelated units, so each gets its own part first."""
    if not (found := match_affine(node)) or not (joined := producer(found.source)) or not is_op(joined, "Concat"):
        return None
    if not model.only_reader(found.source) or not all(is_raw(part) and has_shape(part) for part in joined.inputs):
        return None
    axis = joined.attrs["axis"]
    parts = found.affine.split(axis, [shape_of(part)[axis] for part in joined.inputs])
    model.rewire(
        joined, [affine.build(model, part, node.name) for affine, part in zip(parts, joined.inputs, strict=True)]
    )
    model.substitute(node.outputs[0], found.source)
    return f'applied to each input of Concat "{joined.name}"'


def join_over_parts(model: Model, source: Value) -> bool:
    """Moves the rescalings of separate parts of an input ahead of the cut, where each keeps its own range."""
    whole = Rescaling.behind(model, source).end
    cuts = readers(whole)
    if model.has_open_sizes or model.is_output(whole) or not all(_is_fixed_cut(model, node) for node in cuts):
        return False
    shape = shape_of(whole)
    scale = np.zeros(shape)
    shift = np.zeros(shape)
    is_taken = np.zeros(shape, bool)
    dropped = []
    for node in cuts:
        for result, taken in zip(node.outputs, index_map(node), strict=True):
            part = Rescaling.behind(model, result)
            if is_taken.flat[taken].any() or np.unique(taken).size < taken.size:
                return False
            is_taken.flat[taken] = True
            for joined, array in ((scale, part.affine.scale), (shift, part.affine.shift)):
                joined.flat[taken.ravel()] = np.broadcast_to(array, taken.shape).ravel()
            dropped += part.nodes
    for node in dropped:
        model.substitute(node.outputs[0], operand_of(node))
    if dropped:
        insert_behind(model, whole, Affine.make(scale, shift, len(shape)))
    return bool(dropped)


def _is_fixed_cut(model: Model, node: Node) -> bool:
    return traits.moves(node, Motion.CUT) and model.owns(node) and has_constant_settings(node)
