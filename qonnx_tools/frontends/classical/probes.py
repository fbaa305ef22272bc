"""Inputs that tell a right rewrite from a wrong one, without any data: the model's constants say where to look."""

from collections import defaultdict
from collections.abc import Collection, Sequence

import numpy as np

from qonnx_tools.fixedpoint import Array
from qonnx_tools.frontends.classical.columns import trace
from qonnx_tools.frontends.classical.features import category_input, encoder_list
from qonnx_tools.frontends.classical.graph import TypedGraph
from qonnx_tools.graph import Value, shape_of
from qonnx_tools.graph.reader import read_attribute
from qonnx_tools.ops.ensembles import LEAF, listed
from qonnx_tools.program.float_order import floats_of, keys_of

_Place = tuple[str, int]
"""A matrix and one of its columns."""

_DEVIATIONS = np.linspace(-2, 2, 17)
_MISSING_SHARE = 0.05
_CLEARANCE = 1e-3
"""Relative. So far from a threshold, floats and doubles fall on the same side."""


class Landmarks:
    """The values that matter to each column."""

    def __init__(self) -> None:
        self._usual: defaultdict[_Place, list[float]] = defaultdict(list)
        self._categories: defaultdict[_Place, list[float]] = defaultdict(list)
        self._thresholds: defaultdict[_Place, list[float]] = defaultdict(list)
        self._may_be_missing: set[_Place] = set()

    def note(self, graph: TypedGraph) -> None:
        """Those of the node that the pass is at."""
        op = graph.node.op_type
        if op not in ("Scaler", "Imputer", "OneHotEncoder", "LabelEncoder"):
            return
        for index, place in enumerate(_places(graph, category_input(graph))):
            if op == "Scaler":
                offset, scale = (graph.attribute(name) or [1] for name in ("offset", "scale"))
                self._usual[place] += list(offset[index % len(offset)] + _DEVIATIONS / (scale[index % len(scale)] or 1))
            elif op == "Imputer" and np.isnan(graph.attribute("replaced_value_float", 0)):
                self._may_be_missing.add(place)
            elif op != "Imputer":
                keys = encoder_list(graph, "keys")
                self._categories[place] += graph.attribute("cats_int64s") if keys is None else keys.tolist()

    def note_thresholds(self, graph: TypedGraph) -> None:
        """Those of the trees, once the graph is written."""
        for node in graph.graph.node:
            if node.op_type != "TreeEnsembleRegressor":
                continue
            attributes = {each.name: read_attribute(each) for each in node.attribute}
            thresholds = listed(attributes, "nodes_values", np.float32)
            features = listed(attributes, "nodes_featureids", np.int64)
            is_used = (listed(attributes, "nodes_modes", str) != LEAF) & np.isfinite(thresholds)
            for index, place in enumerate(_places(graph, node.input[0])):
                self._thresholds[place] += thresholds[is_used & (features == index)].tolist()
                self._may_be_missing.add(place)

    def missing_in(self, inputs: Collection[str]) -> set[_Place]:
        """The columns of those that may be NaN."""
        return {place for place in self._may_be_missing if place[0] in inputs}

    def probes(self, inputs: Sequence[Value], count: int, at_thresholds: bool) -> dict[str, Array]:
        """For each input, so many seeded samples. Half of them have no missing value."""
        random = np.random.default_rng(0)
        batch = {}
        for value in inputs:
            shape = shape_of(value)
            samples = random.normal(size=(count, *shape)).astype(np.float32)
            for index in range(shape[1] if len(shape) == 2 else 0):
                place = value.name, index
                if len(options := self._options(place, at_thresholds)):
                    samples[..., index] = random.choice(options, (count, shape[0]))
                if place in self._may_be_missing and not self._categories[place] and value.dtype == np.float32:
                    samples[count // 2 :, :, index][random.random(count - count // 2) < _MISSING_SHARE] = np.nan
            batch[value.name] = samples.astype(value.dtype)
        return batch

    def _options(self, place: _Place, at_thresholds: bool) -> Array:
        if self._categories[place] or not self._thresholds[place]:
            return np.array(self._categories[place] or self._usual[place], np.float32)
        at = np.array(self._thresholds[place], np.float32)
        if at_thresholds:
            return floats_of(np.add.outer(keys_of(at), [-1, 0, 1]).ravel())
        return np.outer(at, [1 - _CLEARANCE, 1 + _CLEARANCE]).ravel()


def _places(graph: TypedGraph, name: str) -> list[_Place]:
    columns = (trace(graph, name, index) for index in range(graph.width(name) or 0))
    return [(column.source, column.index) for column in columns]
