"""Cutting a model into parts that run alone."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper

from qonnx_tools.fixedpoint import Array
from qonnx_tools.graph import Model, Value, shape_of
from qonnx_tools.graph.reader import names_read
from qonnx_tools.graph.runner import Runner


class Parts:
    def __init__(self, model: Model) -> None:
        self.proto = model.to_proto()
        graph = self.proto.graph
        self._makers = {name: index for index, node in enumerate(graph.node) for name in node.output}
        self._constants = {tensor.name: tensor for tensor in graph.initializer}

    def runner(
        self,
        inputs: Sequence[Value],
        outputs: Sequence[Value],
        constants: Mapping[str, Array] | None = None,
        inner: Sequence[str] = (),
    ) -> Runner:
        """Runs the nodes between `inputs` and `outputs`, with other values for some constants.

        `inner` names more tensors to return, from the loops among those nodes.
        """
        given = {value.name: value for value in inputs}
        replaced = {name: numpy_helper.from_array(array, name) for name, array in (constants or {}).items()}
        needed = set(given)
        node_indices = set()
        pending = [value.name for value in outputs]
        while pending:
            name = pending.pop()
            if name in needed:
                continue
            needed.add(name)
            if name in self._makers:
                node_indices.add(self._makers[name])
                pending += names_read([self.proto.graph.node[self._makers[name]]])
        graph = helper.make_graph(
            nodes=[self.proto.graph.node[index] for index in sorted(node_indices)],
            name="part",
            inputs=[_declared(value) for value in given.values()],
            outputs=[_declared(value) for value in outputs],
            initializer=[
                replaced.get(name, self._constants[name]) for name in sorted(needed) if name in self._constants
            ],
        )
        part = helper.make_model(graph, opset_imports=self.proto.opset_import, functions=self.proto.functions)
        return Runner(part, [*(value.name for value in outputs), *inner], optimize=True)


def _declared(value: Value) -> onnx.ValueInfoProto:
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(value.dtype))
    return helper.make_tensor_value_info(value.name, kind, shape_of(value))
