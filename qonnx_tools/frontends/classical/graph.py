"""A rewriter that knows the type and the origin of each value that it has written."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from qonnx_tools.fixedpoint import Array
from qonnx_tools.frontends.rewriter import CannotRepairError, Operand, Rewriter, integers
from qonnx_tools.graph.opsets import opset_of
from qonnx_tools.graph.reader import constants_in, declared_dtype, declared_shape, read_attribute
from qonnx_tools.graph.schemas import SCHEMA_ERRORS
from qonnx_tools.graph.writer import element_type, schema_of
from qonnx_tools.ops.ensembles import ML_DOMAIN

Sizes = Sequence[int | str | None]


class TypedGraph(Rewriter):
    """Types are inferred with doubles as floats, since skl2onnx mixes the two in ways that no schema allows."""

    def __init__(self, proto: onnx.ModelProto) -> None:
        super().__init__(proto)
        self.classes: list[int | str] = []
        """The labels of the classifier that is nearest to the outputs."""
        self.ml_opset = max((entry.version for entry in proto.opset_import if entry.domain == ML_DOMAIN), default=1)
        self._opset = opset_of(proto)
        self._written: dict[str, onnx.NodeProto] = {}
        self._types: dict[str, onnx.ValueInfoProto] = {}
        self._doubles: set[str] = set()
        self._constants: dict[str, Array] = {}
        for value in self.graph.input:
            if (dtype := declared_dtype(value)) is not None:
                self.declare(value.name, dtype, declared_shape(value))
        names = {tensor.name for tensor in self.graph.initializer}
        names.update(name for node in self.graph.node for name in node.output)
        for name, array in constants_in(self.graph, names).items():
            self._declare_constant(name, array)

    @property
    def attributes(self) -> dict[str, Any]:
        """Those of the node that the pass is at."""
        return {each.name: read_attribute(each) for each in self.node.attribute}

    def constant(self, name: str) -> Array | None:
        return self._constants.get(name)

    def maker(self, name: str) -> onnx.NodeProto | None:
        """In the graph as it is written, behind any Identity."""
        node = self._written.get(name)
        while node and node.op_type == "Identity":
            node = self._written.get(node.input[0])
        return node

    def dtype(self, name: str) -> np.dtype[Any]:
        """Float32 where nothing is known."""
        if name in self._doubles:
            return np.dtype(np.float64)
        return np.dtype(declared_dtype(self._types[name]) if name in self._types else np.float32)

    def shape(self, name: str) -> Sizes | None:
        return declared_shape(self._types[name]) if name in self._types else None

    def width(self, name: str) -> int | None:
        """The columns of a matrix."""
        shape = self.shape(name) or ()
        return shape[1] if len(shape) == 2 and isinstance(shape[1], int) else None

    def declare(self, name: str, dtype: Any, shape: Sizes | None) -> None:
        if dtype == np.float64:
            self._doubles.add(name)
            dtype = np.float32
        self._types[name] = helper.make_tensor_value_info(name, element_type(dtype), shape)

    def cast(self, name: str, dtype: Any) -> str:
        is_already = name in self._types and self.dtype(name) == dtype
        return name if is_already else self.add("Cast", name, to=element_type(dtype))

    def as_rows(self, name: str) -> str:
        """A vector is one sample."""
        shape = self.shape(name)
        if shape is not None and len(shape) not in (1, 2):
            raise CannotRepairError(f"its input has {len(shape)} axes. Export the model for (samples, features)")
        return self.along("Unsqueeze", name, 0) if shape and len(shape) == 1 else name

    def along(self, op: str, operand: Operand, axis: int, **attributes: Any) -> str:
        """An operator whose axes are an attribute in old opsets, and an input in new ones."""
        schema = schema_of(op, self._opset)
        if schema and "axes" in schema.attributes:
            return self.add(op, operand, axes=[axis], **attributes)
        return self.add(op, operand, integers([axis]), **attributes)

    def _named(self, operand: Operand) -> str:
        name = super()._named(operand)
        if not isinstance(operand, str):
            self._declare_constant(name, operand)
        return name

    def _declare_constant(self, name: str, array: Array) -> None:
        self._constants[name] = array
        self.declare(name, array.dtype, array.shape)

    def _write(self, node: onnx.NodeProto) -> None:
        super()._write(node)
        self._written.update(dict.fromkeys(node.output, node))
        inputs = list(filter(None, node.input))
        schema = None if node.domain else schema_of(node.op_type, self._opset)
        if schema is None or not inputs or not all(name in self._types for name in inputs):
            return
        types = {name: self._types[name].type for name in inputs}
        arrays = {name: self._constants[name] for name in inputs if name in self._constants}
        sizes = {name: numpy_helper.from_array(array) for name, array in arrays.items() if array.dtype == np.int64}
        has_doubles = node.op_type != "Cast" and not self._doubles.isdisjoint(inputs)
        with suppress(*SCHEMA_ERRORS):  # What is wrong with a node is said when the model is read.
            imports = [helper.make_opsetid("", self._opset)]
            for name, kind in onnx.shape_inference.infer_node_outputs(
                schema, node, types, sizes, None, imports
            ).items():
                value = onnx.ValueInfoProto(type=kind)
                if has_doubles and kind.tensor_type.elem_type == TensorProto.FLOAT:
                    self.declare(name, np.float64, declared_shape(value))
                elif kind.tensor_type.elem_type:
                    self.declare(name, declared_dtype(value), declared_shape(value))
