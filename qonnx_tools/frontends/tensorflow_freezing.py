"""A TensorFlow function as a graph without variables, in float32."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from qonnx_tools.errors import QonnxError
from qonnx_tools.fixedpoint import Array
from qonnx_tools.frontends.comparison import NO_NOISE, Step
from qonnx_tools.frontends.graph_defs import all_nodes, ends_of, pruned
from qonnx_tools.frontends.tensorflow_state import is_write, with_explicit_state


@dataclass
class Frozen:
    graph: Any
    inputs: list[str]
    outputs: list[str]
    """Tensors. Those of the state come last in both."""
    state: dict[str, Array]
    """The variables that a call assigns, with the values that they have now."""
    is_widened: bool
    """Whether the function computes in 16 bits, and so only roughly what the graph does."""

    def run(self, steps: Sequence[Step], zeroed: Sequence[Array] = ()) -> list[Step]:
        """`zeroed` is state that the function itself takes and gives."""
        import tensorflow as tf

        state = [*zeroed, *self.state.values()]
        count = len(self.outputs) - len(state)
        results = []
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            tf.import_graph_def(self.graph, name="")
            for step in steps:
                outputs = session.run(self.outputs, dict(zip(self.inputs, (*step, *state), strict=True)))
                results.append([np.asarray(output) for output in outputs[:count]])
                state = outputs[count:]
        return results


def freeze(function: Any, place: str, widens: bool = True) -> Frozen:
    """Of a concrete function."""
    from tf2onnx import tf_loader

    nodes = list(all_nodes(pruned(function.graph.as_graph_def(), ends_of(function)[1])))
    for node in nodes:
        if node.op.startswith("LookupTable"):
            raise QonnxError(
                f'{place}: "{node.name}" looks values up in a hash table, which has no form in C. Look them up outside'
                " the model. An IntegerLookup with default settings converts from a .keras file."
            )
        if re.match("Rng|StatelessRandom(Normal|Uniform)", node.op):
            raise QonnxError(f'{place}: "{node.name}" draws random numbers. {NO_NOISE}')
    state: dict[str, Array] = {}
    if any(map(is_write, nodes)):
        function, state = with_explicit_state(function, place)
    inputs, outputs = ends_of(function)
    graph = tf_loader.from_function(function, inputs, outputs)
    return Frozen(graph, inputs, outputs, state, is_widened=widens and _widen(graph))


def _widen(graph: Any) -> bool:
    """Makes bfloat16 and float16 float32, which C computes in. Returns whether there was any."""
    import tensorflow as tf

    narrow = (tf.bfloat16.as_datatype_enum, tf.float16.as_datatype_enum)
    wide = tf.float32.as_datatype_enum
    values = [value for node in all_nodes(graph) for value in node.attr.values()]
    signatures = [function.signature for function in graph.library.function]
    arguments = [each for signature in signatures for each in (*signature.input_arg, *signature.output_arg)]
    if not any(value.type in narrow for value in values):
        return False
    for typed in (*values, *arguments):
        if typed.type in narrow:
            typed.type = wide
    for value in values:
        if value.list.type:
            value.list.type[:] = [wide if kind in narrow else kind for kind in value.list.type]
        if value.tensor.dtype in narrow:
            value.tensor.CopyFrom(tf.make_tensor_proto(tf.make_ndarray(value.tensor).astype(np.float32)))
    # These repeat the types of what lists hold.
    for node in all_nodes(graph):
        node.ClearField("experimental_type")
    for argument in arguments:
        argument.ClearField("experimental_full_type")
        argument.ClearField("handle_data")
    return True
