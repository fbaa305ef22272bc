"""Running passes on a model with open sizes, which must go on holding for all of them."""

import copy
from collections.abc import Iterator
from itertools import islice
from typing import Self

import numpy as np

from qonnx_tools.data import Feed, Samples
from qonnx_tools.errors import QonnxError
from qonnx_tools.fixedpoint import Array
from qonnx_tools.graph import Model
from qonnx_tools.graph.open_sizes import OpenModel, Shapes
from qonnx_tools.passes.equivalence import Reference
from qonnx_tools.passes.log import PassLog
from qonnx_tools.passes.rules.cleanup import inline_decided_branch
from qonnx_tools.passes.rules.driver import rewrite
from qonnx_tools.quantizer.plan import Plan

_JOINED_SAMPLES = 4


class Resized(Samples):
    """The first few samples, each continued by those after it along every axis that must grow, or else cropped."""

    def __init__(self, samples: Samples, shapes: Shapes, count: int = _JOINED_SAMPLES) -> None:
        self.source = samples.source
        self._feeds = list(islice(samples, count))
        self._shapes = shapes

    def __len__(self) -> int:
        return len(self._feeds)

    def __iter__(self) -> Iterator[Feed]:
        for first, feed in enumerate(self._feeds):
            feeds = self._feeds[first:] + self._feeds[:first]
            yield {name: self._resized([each[name] for each in feeds], name) for name in feed}

    def _resized(self, arrays: list[Array], name: str) -> Array:
        for axis, size in enumerate(self._shapes.get(name, ())):
            if size != arrays[0].shape[axis]:
                orders = [arrays[first:] + arrays[:first] for first in range(len(arrays))]
                arrays = [np.concatenate(order, axis).take(range(size), axis, mode="wrap") for order in orders]
        return arrays[0]


def without_dead_branches(model: Model) -> Model:
    """Changes the model. onnxruntime refuses a branch that does not suit its sizes, though it is never taken."""
    rewrite(model, [inline_decided_branch], PassLog(""))
    model.refresh()
    return model


def fixed_at(model: OpenModel, shapes: Shapes) -> Model:
    return without_dead_branches(model.at(shapes))


def agrees(wanted: Model, got: Model, shapes: Shapes, samples: Samples | None) -> bool:
    """Whether two models, both with these shapes, give the same outputs to float rounding."""
    try:
        Reference(wanted, samples and Resized(samples, shapes)).confirm(got, culprit="")
    except QonnxError:
        return False
    return True


class Checkpoint:
    """A model with open sizes and its plan, as they are before a pass."""

    def __init__(self, model: OpenModel, plan: Plan) -> None:
        self.model = model
        self._before = model.copy()
        self._plan = copy.copy(plan)

    @classmethod
    def of(cls, model: Model, plan: Plan) -> Self | None:
        return cls(model, plan) if isinstance(model, OpenModel) and model.has_open_sizes else None

    def broken_shapes(self, is_exact: bool, samples: Samples | None) -> Shapes | None:
        """Shapes for which the model is no longer valid or, after an exact pass, gives other outputs."""
        for shapes in self.model.other_shapes:
            try:
                after = fixed_at(self.model, shapes)
            except QonnxError:
                return shapes
            if is_exact and not agrees(fixed_at(self._before, shapes), after, shapes, samples):
                return shapes
        return None

    def undo(self) -> Plan:
        """Puts the model back, and returns the plan that goes with it."""
        self.model.graph = self._before.graph
        self.model.names = self._before.names
        self.model.interface = self._before.interface
        return self._plan


def describe_shapes(shapes: Shapes) -> str:
    return " and ".join(f'"{name}" of the shape {list(shape)}' for name, shape in shapes.items())
