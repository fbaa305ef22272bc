"""What the quantizer and lowering need to know about an ONNX operator."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import Any, ClassVar

import numpy as np

from qonnx_tools.errors import QonnxError
from qonnx_tools.fixedpoint import Array
from qonnx_tools.graph import Node, Value, constant_of, evaluate_node, producer
from qonnx_tools.graph.bodies import captured
from qonnx_tools.graph.nodes import position_of
from qonnx_tools.ops.description import Description
from qonnx_tools.ops.formulas import FloatFunction, standard_function
from qonnx_tools.ops.lowering import Lowering, View
from qonnx_tools.ops.weights import LinearWeights

_CONSTANT_DEPTH = 6  # Weights sit behind at most a quantizer, a clip, a dequantizer and a few reshapes.


class Role(Enum):
    """An operator's quantization rule."""

    PRELUDE = auto()
    """Scales or moves a float input of the model. It stays in float, before the first quantizer."""
    LINEAR = auto()
    """Has weights and a bias. Its output gets a range of its own."""
    COMPUTE = auto()
    """Its output gets a range of its own."""
    MOVE = auto()
    """Its outputs are some of its inputs' values. Sharing one encoding makes it free or nearly so."""
    TABLE = auto()
    """A function of one value."""
    INDEX = auto()
    """Gives positions, or other integers or truth values. They are not quantized."""
    LOOP = auto()
    """Has a body that is quantized like a model."""
    UNSUPPORTED = auto()


class Operator(Description, ABC):
    """A family of ONNX operators. Subclass it, and decorate the class with `register`."""

    role: ClassVar[Role]
    domain: ClassVar[str] = ""
    """Empty for ONNX's own operators. A family from another domain must define `compute`."""
    is_special_case: ClassVar[bool] = False
    """Whether it takes the nodes that it matches from our other families of the same types."""

    def compute(self, inputs: Sequence[Array | None], attributes: Mapping[str, Any]) -> Sequence[Array]:
        """The float meaning of an operator that onnxruntime does not know."""
        raise QonnxError(f"{type(self).__name__} has the domain {self.domain}, so it needs a `compute` method.")

    def why_not(self, node: Node) -> str | None:
        """The cause and the way out, if the node has no integer form."""
        return None

    def why_not_float(self, node: Node) -> str | None:
        """The same for a float step. A node that only `why_not` refuses is always one."""
        return None if self.float_function(node) else self.why_not(node)

    def float_function(self, node: Node) -> FloatFunction | None:
        """For an element-wise node, its formula. A float step then needs no `lower`."""
        return standard_function(node)

    def weights(self, node: Node) -> LinearWeights | None:
        """Where a linear layer keeps its parameters."""
        return None

    def fuses(self, node: Node, following: Node) -> bool:
        """Whether `lower` gives a result that takes in this constant scale or shift, with no quantizer between."""
        return False

    @abstractmethod
    def lower(self, node: Node, lowering: Lowering) -> list[View]:
        """A view for each of the node's outputs.

        Where `lowering.in_float`, it should read `lowering.floats` and give float tensors, as `Stored`. It may always.
        """


def is_constant(value: Value, depth: int = _CONSTANT_DEPTH) -> bool:
    """Whether a value is a constant, quantized or not."""
    if constant_of(value) is not None or not value.name:
        return True
    source = producer(value)
    if not (depth and source and source.inputs):
        return False
    return all(is_constant(x, depth - 1) for x in (*source.inputs, *captured(source)))


def evaluate_constant(value: Value) -> Array:
    """The array of a value for which `is_constant` holds."""
    array = constant_of(value)
    if array is not None:
        return array
    node = value.inputs[0]
    results = evaluate_node(node, [evaluate_constant(given) if given.name else None for given in node.inputs])
    return results[position_of(value, node.outputs)]


def is_float(value: Value) -> bool:
    return bool(np.dtype(value.dtype).kind == "f")


def has_c_type(value: Value) -> bool:
    """Text, floats of 8 bits and integers of 4 have none."""
    return bool(value.dtype == np.float32 or np.dtype(value.dtype).kind in "biu")


def activations(node: Node) -> list[Value]:
    """The inputs that are not constant, with those that a body reads directly."""
    return [value for value in (*node.inputs, *captured(node)) if not is_constant(value)]


def why_not_constant(node: Node, first: int) -> str | None:
    """Refuses a node whose inputs from number `first` on are computed at run time."""
    for value in node.inputs[first:]:
        if not is_constant(value):
            way_out = "Make it a constant" if producer(value) else "Make it a constant, as `constants:` can"
            return f'its input "{value.name}" is computed at run time. {way_out}'
    return None
