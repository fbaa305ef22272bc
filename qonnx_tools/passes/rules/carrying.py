"""Carrying a scale and shift forward, along every branch, into the linear layers that read it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from qonnx_tools.fixedpoint import Array
from qonnx_tools.graph import Model, Node, Value, describe, has_shape, present, readers, shape_of
from qonnx_tools.graph.windows import WindowAttributes
from qonnx_tools.ops import traits
from qonnx_tools.passes.rules.affine import Affine, match_affine, operand_of
from qonnx_tools.passes.rules.axes import MAX_DISTANCE, is_rearrangement
from qonnx_tools.passes.rules.layers import LinearLayer
from qonnx_tools.passes.rules.padding import can_pad_with, constant_padding, pad_with, pads_by_size


@dataclass(frozen=True)
class Border:
    """Padding that must be given in the units before the scale and shift."""

    widths: Array
    fill: Array


@dataclass(frozen=True)
class Stop:
    """Readers that cannot take the scale and shift over, so that it is computed just ahead of them."""

    value: Value
    affine: Affine
    readers: list[Node]


@dataclass
class Carry:
    """What it takes to remove the scales and shifts behind a value. Nothing changes before `commit`."""

    model: Model
    dropped: list[Node] = field(default_factory=list)
    layers: list[tuple[LinearLayer, Border | None]] = field(default_factory=list)
    pads: list[tuple[Node, Border]] = field(default_factory=list)
    pools: list[Node] = field(default_factory=list)
    stops: list[Stop] = field(default_factory=list)
    obstacles: list[str] = field(default_factory=list)
    """Why each branch that ends short of a layer does."""

    @property
    def fills(self) -> list[Array]:
        """Every border value other than zero."""
        borders = [border for _, border in (*self.layers, *self.pads)]
        return [border.fill for border in borders if border and border.fill.any()]

    @property
    def destination(self) -> str:
        return ", ".join(describe(layer.node) for layer, _ in self.layers)

    def follow(self, value: Value, affine: Affine, nodes: Sequence[Node] | None = None, distance: int = 0) -> None:
        """Plans for readers that expect `affine` of what the value will hold."""
        blocked = [node for node in nodes or readers(value) if not self._try(node, value, affine, distance)]
        if blocked and not affine.is_identity:
            self.stops.append(Stop(value, affine, blocked))

    def _try(self, node: Node, value: Value, affine: Affine, distance: int) -> bool:
        """Enters a branch, and backs out unless it leads to a layer, or to a pool that leaves less to scale."""
        plans: list[list[Any]] = [self.layers, self.pools, self.dropped, self.pads, self.stops]
        marks = [len(plan) for plan in plans]
        gains_before = len(self.layers) + len(self.pools)
        obstacle = self._enter(node, value, affine, distance)
        if obstacle and not affine.is_identity:
            self.obstacles.append(obstacle)
        if len(self.layers) + len(self.pools) > gains_before:
            return True
        for plan, mark in zip(plans, marks, strict=True):
            del plan[mark:]
        return False

    def _enter(self, node: Node, value: Value, affine: Affine, distance: int) -> str | None:
        """Why the node cannot take the scale and shift over."""
        refusal = f"it cannot move into or past {describe(node)}"
        if not self.model.owns(node) or not all(map(has_shape, present(node.outputs))):
            return refusal
        if layer := LinearLayer.of(node):
            return None if affine.is_identity else self._absorb(layer, affine)
        if distance == MAX_DISTANCE or any(map(self.model.is_output, node.outputs)):
            return refusal
        found = match_affine(node)
        total = affine.then(found.affine) if found else None
        if total and total.fits_float32:
            self.dropped.append(node)
            moved = [total]
        elif any(other is value for other in node.inputs[1:]) or (affine.is_identity and not is_rearrangement(node)):
            moved = []
        elif padding := constant_padding(node):
            moved = self._pad(node, affine, *padding)
        else:
            moved = affine.behind(node)
            if moved and traits.is_spatial(node):
                self.pools.append(node)
        for result, each in zip(node.outputs, moved, strict=False):
            self.follow(result, each, distance=distance + 1)
        return None if moved else refusal

    def _absorb(self, layer: LinearLayer, affine: Affine) -> str | None:
        subject = describe(layer.node)
        window = layer.layout.window
        border = None
        if affine.axes - {1}:
            return f"it varies along another axis than the channels of {subject}"
        if affine.shifts and layer.layout.is_transposed:
            return f"each output of {subject} would need a bias of its own"
        if affine.shifts and window and pads_by_size(layer.node):
            return f"the padding of {subject} changes with the dynamic sizes"
        if affine.shifts and window and window.pads.any():
            if (fill := affine.source_of(0.0)) is None:
                return f"no input gives the zeros that {subject} pads with"
            if not can_pad_with(self.model, fill):
                return f"a border for each channel of {subject} would fix the dynamic sizes"
            border = Border(np.pad(window.pads, [(0, 0), (2, 0)]), fill)
        scaled = layer.with_inputs_scaled(*affine.per_channel(shape_of(layer.node.inputs[0])[1]))
        if scaled is None:
            return f"the weights of {subject} would overflow"
        self.layers.append((scaled, border))
        return None

    def _pad(self, node: Node, affine: Affine, widths: Array, value: float) -> list[Affine]:
        if widths[:, sorted(affine.axes)].any() or (fill := affine.source_of(value)) is None:
            return []
        if not can_pad_with(self.model, fill):
            return []
        if (fill != value).any():
            self.pads.append((node, Border(widths, fill)))
        return [affine]

    def commit(self) -> None:
        model = self.model
        for stop in self.stops:
            restored = stop.affine.build(model, stop.value, f"{stop.readers[0].name}_input")
            for node in stop.readers:
                model.rewire(node, [restored if value is stop.value else value for value in node.inputs])
        for layer, border in self.layers:
            layer.store(model)
            if border:
                node = layer.node
                node.inputs[0] = pad_with(model, node.inputs[0], border.widths, border.fill, f"{node.name}_border")
                WindowAttributes(node).set_pads(np.zeros_like(border.widths[:, 2:]))
        for node, border in self.pads:
            model.substitute(node.outputs[0], pad_with(model, node.inputs[0], border.widths, border.fill, node.name))
        for node in self.dropped:
            model.substitute(node.outputs[0], operand_of(node))
