"""The properties of element-wise arithmetic, which are the same whether an operand is a constant or a tensor."""

from qonnx_tools.graph import Node
from qonnx_tools.ops.description import Broadcasting, Vjp
from qonnx_tools.ops.gradients import Partials, binary_vjp

_SIGNS = {"Add": (1, 1), "Sub": (1, -1)}
_PARTIALS: dict[str, Partials] = {
    "Add": lambda a, b, g: (g, g),
    "Sub": lambda a, b, g: (g, -g),
    "Mul": lambda a, b, g: (g * b, g * a),
    "Div": lambda a, b, g: (g / b, -g * a / b / b),
    "Max": lambda a, b, g: (g * (a >= b), g * (a < b)),
    "Min": lambda a, b, g: (g * (a <= b), g * (a > b)),
}


class Algebra(Broadcasting):
    def commutes_with_scale(self, node: Node, inputs: set[int], positive: bool) -> bool:
        match node.op:
            case "Add" | "Sub":
                return inputs == {0, 1}
            case "Max" | "Min":
                return positive and len(node.inputs) == 2 and inputs == {0, 1}
            case "Mul":
                return len(inputs) == 1
            case "Div":
                return inputs == {0}
        return False

    def signs_of_sum(self, node: Node) -> tuple[int, int] | None:
        return _SIGNS.get(node.op)

    def has_coefficients(self, node: Node) -> bool:
        return node.op in ("Add", "BatchNormalization", "Div", "Mul", "Sub")

    def shows_clipping(self, node: Node, low_end: bool) -> bool:
        return not (low_end and node.op == "Max")

    def vjp(self, node: Node) -> Vjp | None:
        return binary_vjp(node, _PARTIALS[node.op]) if node.op in _PARTIALS else None
