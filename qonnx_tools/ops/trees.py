"""Tree ensembles, in the one form that loading a model leaves."""

import math
from collections.abc import Mapping

import numpy as np

from qonnx_tools.graph import Model, Node, shape_of
from qonnx_tools.graph.nodes import walk
from qonnx_tools.ops.ensembles import EQUALITIES, LEAF, ML_DOMAIN, Ensemble, InvalidEnsembleError, listed
from qonnx_tools.ops.lowering import Lowering, RefusalError, View
from qonnx_tools.ops.lowering.floats import float_step
from qonnx_tools.ops.operator import Operator, Role
from qonnx_tools.ops.registry import operator_for, register
from qonnx_tools.program.float_order import floats_of, keys_of
from qonnx_tools.program.ops import Tree, TreeEnsemble


@register
class Trees(Operator):
    """A walk through each tree, as a float step. Every other [tree ensemble](scikit-learn.md) is loaded as this one."""

    types = ("TreeEnsembleRegressor",)
    domain = ML_DOMAIN
    role = Role.COMPUTE

    def why_not(self, node: Node) -> str | None:
        return "rounding its features would change its comparisons"

    def why_not_float(self, node: Node) -> str | None:
        is_sum = node.attrs.get("aggregate_function", "SUM") == "SUM"
        if is_sum and node.attrs.get("post_transform", "NONE") == "NONE" and not _has_base_values(node):
            return None
        return "inside a loop, a function or a pass's result, it may only sum its leaves. Write the rest as other nodes"

    def map_axis(self, node: Node, index: int, axis: int) -> int | None:
        return 0 if axis == 0 and len(shape_of(node.inputs[0])) == 2 else None

    def is_discontinuous(self, node: Node) -> bool:
        return True

    def lower(self, node: Node, lowering: Lowering) -> list[View]:
        view = lowering.view(node.inputs[0])
        shape = shape_of(node.outputs[0])
        try:
            ensemble = Ensemble.of(node.attrs, "target", shape[-1])
            ensemble.check(view.shape[-1])
        except InvalidEnsembleError as error:
            raise RefusalError(f"{error}. Export the model again") from error
        trees = tuple(_tree(ensemble, order) for order in ensemble.orders())
        return [float_step(lowering, TreeEnsemble, [view.reshape(-1, view.shape[-1])], shape, trees)]


def has_trees(model: Model) -> bool:
    return any(node.domain == ML_DOMAIN and isinstance(operator_for(node), Trees) for node in walk(model.graph))


def _has_base_values(node: Node) -> bool:
    return bool(listed(node.attrs, "base_values", np.float64).any())


def _tree(ensemble: Ensemble, order: list[int]) -> Tree:
    """With every comparison as "at most". A test for equality takes two of those."""
    is_leaf = ensemble.modes[order] == LEAF
    leaves = np.array(order)[is_leaf]
    rows = np.array(order)[~is_leaf]
    sizes = 1 + np.isin(ensemble.modes[rows], EQUALITIES)
    places = dict(zip(rows.tolist(), (np.cumsum(sizes) - sizes).tolist(), strict=True))
    places.update((row, ~number) for number, row in enumerate(leaves.tolist()))
    splits = [split for row in rows.tolist() for split in _splits(ensemble, row, places)]

    # A tree that is only a leaf gets a split that leads there either way.
    features, thresholds, nan_goes_left, *children = zip(*(splits or [(0, 0, False, ~0, ~0)]), strict=True)
    return Tree(
        np.array(features, np.int64),
        np.array(thresholds, np.float32),
        np.array(nan_goes_left, bool),
        np.stack(children, axis=1),
        ensemble.weights[leaves].astype(np.float32),
    )


def _splits(ensemble: Ensemble, row: int, places: Mapping[int, int]) -> list[tuple[int, float, bool, int, int]]:
    """For one node. `places` has what stands for each node among a tree's children."""
    mode = ensemble.modes[row]
    at = float(ensemble.thresholds[row])
    if_true = places[ensemble.if_true[row]]
    if_false = places[ensemble.if_false[row]]
    if_nan = if_true if ensemble.missing_is_true[row] or mode == "BRANCH_NEQ" else if_false
    if math.isnan(at) and mode in ("BRANCH_GT", "BRANCH_GTE"):  # No number passes, as none is at most a NaN.
        mode = "BRANCH_LEQ"
    match mode:
        case "BRANCH_LEQ":
            tests = [(at, if_true, if_false)]
        case "BRANCH_LT":
            tests = [(_float_below(at), if_true, if_false)]
        case "BRANCH_GT":
            tests = [(at, if_false, if_true)]
        case "BRANCH_GTE":
            tests = [(_float_below(at), if_false, if_true)]
        case "BRANCH_EQ":
            tests = [(_float_below(at), if_false, places[row] + 1), (at, if_true, if_false)]
        case _:
            tests = [(_float_below(at), if_true, places[row] + 1), (at, if_false, if_true)]
    return [(ensemble.features[row], most, left == if_nan, left, right) for most, left, right in tests]


def _float_below(value: float) -> float:
    """NaN if there is none."""
    return float(floats_of(keys_of(value) - 1)) if value > -math.inf else math.nan
