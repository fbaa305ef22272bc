"""Constant folding, no-op elimination and common subexpression elimination (CSE)."""

from qonnx_tools.graph import Model, Node, Value, constant_of, evaluate_node, input_at, is_op, present, producer
from qonnx_tools.graph.folding import is_foldable, is_pure
from qonnx_tools.graph.nodes import has_open_sizes
from qonnx_tools.graph.shapes import SMALL_TENSOR
from qonnx_tools.graph.windows import WindowAttributes
from qonnx_tools.ops import traits
from qonnx_tools.ops.description import Motion
from qonnx_tools.passes.rules.driver import for_any_size

_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1, "Pow": 1}
_KEEPING_ANY_SIZE = ("Cast", "CastLike", "Dropout", "Identity", "Max", "Mean", "Min", "Pad", "Sum", "Transpose")
"""The others, such as a Slice, may keep the shape of their input at one size and change it at another."""


@for_any_size
def fold_constants(model: Model, node: Node) -> str | None:
    """Loading has folded all that it could, apart from the quantizers of weights. Rules make more."""
    arguments = [constant_of(value) for value in node.inputs]
    if sum(array is not None for array in arguments) < len(present(node.inputs)):
        return None
    if node.op == "Identity" or not is_foldable(node):
        return None
    for value, array in zip(list(node.outputs), evaluate_node(node, arguments), strict=True):
        if value.name:
            model.substitute(value, model.constant(array, value.name))
    return "computed in advance"


@for_any_size
def eliminate_no_op(model: Model, node: Node) -> str | None:
    source = _passed_through(model, node)
    return "removed, as it changes nothing" if source is not None and model.remove(node, source) else None


def _passed_through(model: Model, node: Node) -> Value | None:
    """The input that equals the node's result."""
    if not node.inputs or any(model.is_used(value) for value in present(node.outputs[1:])):
        return None
    result = node.outputs[0]
    alike = [value for value in node.inputs if value.name and tuple(value.shape) == tuple(result.shape)]
    if node.op in _NEUTRAL:
        for side in (0, 1) if node.op in ("Add", "Mul") else (0,):
            other = constant_of(node.inputs[1 - side])
            is_neutral = other is not None and (other == _NEUTRAL[node.op]).all()
            if is_neutral and any(node.inputs[side] is value for value in alike):
                return node.inputs[side]
        return None
    if node.op == "Where" and (condition := constant_of(node.inputs[0])) is not None:
        chosen = node.inputs[1 if condition.all() else 2]
        is_uniform = condition.all() == condition.any()
        return chosen if is_uniform and any(chosen is value for value in alike) else None
    if alike and alike[0] is node.inputs[0] and alike[0].dtype == result.dtype and _keeps_values(node):
        return alike[0]
    return None


def _keeps_values(node: Node) -> bool:
    """For a node whose result has the shape and type of its first input."""
    if has_open_sizes(node) and node.op not in _KEEPING_ANY_SIZE:
        return False
    match node.op:
        case "Sum" | "Max" | "Min" | "Mean":
            return len(node.inputs) == 1
        case "Dropout":
            return _holds(node, index=2, default=0)  # Not in training mode.
        case "Pad":
            return _holds(node, index=1, default=0)  # No padding.
        case "Slice":
            return _holds(node, index=4, default=1)  # No reversal.
        case "Transpose":
            return "perm" in node.attrs and node.attrs["perm"] == sorted(node.attrs["perm"])
        case "MaxPool" | "AveragePool":
            window = WindowAttributes(node)
            return set(window.kernel) == {1} and window.pads.max() <= 0
        case "Cast" | "CastLike" | "Expand" | "Split" | "Tile":
            return True
    return traits.moves(node, Motion.COPY, Motion.RESHAPE, Motion.JOIN)


def _holds(node: Node, index: int, default: int) -> bool:
    """Whether an optional input is left out, or holds its default everywhere."""
    array = constant_of(input_at(node, index))
    return input_at(node, index) is None or (array is not None and bool((array == default).all()))


@for_any_size
def skip_widening_cast(model: Model, node: Node) -> str | None:
    """Exporters cast to a wider type and straight back."""
    if node.op != "Cast" or not (first := producer(node.inputs[0])) or not is_op(first, "Cast"):
        return None
    narrow = first.inputs[0].dtype
    wide = node.inputs[0].dtype
    if narrow is None or narrow.kind not in "iuf" or narrow.kind != wide.kind or narrow.itemsize > wide.itemsize:
        return None
    model.rewire(node, [first.inputs[0]])
    return "reads past a Cast that loses nothing"


@for_any_size
def inline_decided_branch(model: Model, node: Node) -> str | None:
    if node.op != "If" or (condition := constant_of(node.inputs[0])) is None:
        return None
    branch = node.attrs.pop("then_branch" if condition.item() else "else_branch")
    model.graph.nodes += branch.nodes
    for old, new in zip(list(node.outputs), branch.outputs, strict=True):
        model.replace(old, new)
    return "replaced by the branch that it always takes"


@for_any_size
class EliminateCommonSubexpressions:
    """CSE. The rule remembers the nodes that it has seen, so that finding a twin takes one look-up."""

    def __init__(self) -> None:
        self._seen: dict[object, Node] = {}

    def __call__(self, model: Model, node: Node) -> str | None:
        if node.op in ("Identity", "DequantizeLinear") or all(len(value.outputs) < 2 for value in node.inputs):
            return None
        if not is_pure(node) or any(map(model.is_output, node.outputs)):
            return None
        key = _signature(model, node)
        twin = self._seen.get(key)
        if twin is None or twin is node or not twin.outputs or _signature(model, twin) != key:
            self._seen[key] = node
            return None
        for old, new in zip(list(node.outputs), twin.outputs, strict=True):
            if old.name:
                model.substitute(old, new)
        return f'shares the result of "{twin.name}"'


def _signature(model: Model, node: Node) -> object:
    outputs = tuple(bool(value.name) for value in node.outputs)
    return id(model.graph), node.op, repr(sorted(node.attrs.items())), tuple(map(_identity, node.inputs)), outputs


def _identity(value: Value) -> object:
    array = constant_of(value)
    return (
        (array.dtype, array.shape, array.tobytes()) if array is not None and array.size <= SMALL_TENSOR else value.name
    )
