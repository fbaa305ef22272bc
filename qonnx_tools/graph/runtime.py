"""Running graphs in onnxruntime, by default with its optimizations off: its fused integer kernels change results."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import groupby

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper

from qonnx_tools.errors import QonnxError
from qonnx_tools.fixedpoint import Array
from qonnx_tools.graph.bfloat16 import with_float32_for_bfloat16
from qonnx_tools.graph.custom import CUSTOM_OPERATORS, custom_operator
from qonnx_tools.graph.nodes import Node, UnsupportedError, Value, describe, item_name, shape_of
from qonnx_tools.graph.reader import all_graphs, declared_dtype, names_read, origin_of, read_attribute
from qonnx_tools.graph.saturation import with_unsigned_weights
from qonnx_tools.graph.writer import IR_VERSION, OPSET, element_type, schema_of, write_node

RUNTIME_DOMAINS = {"com.microsoft": 1, "ai.onnx.ml": 3}
"""The other domains that onnxruntime implements, with their versions."""


_ONLY_FATAL = 4
"""The severity from which onnxruntime logs."""

# Kernels log their deprecation notices here, not to their session.
ort.set_default_logger_severity(_ONLY_FATAL)


class Session:
    """Computes the outputs of a model, or the named values instead. `optimize` is safe for float graphs only.

    `as_users` opens the model as a default session does, with whatever that gets wrong.
    """

    def __init__(
        self,
        proto: onnx.ModelProto,
        outputs: Sequence[str] | None = None,
        optimize: bool = False,
        as_users: bool = False,
    ) -> None:
        self.outputs = [value.name for value in proto.graph.output] if outputs is None else list(outputs)
        read = names_read(proto.graph.node) | set(self.outputs)
        inputs = [value for value in proto.graph.input if value.name in read]
        # onnxruntime would ask for a feed for an input that nothing reads.
        if outputs is not None or len(inputs) < len(proto.graph.input):
            probed = onnx.ModelProto()
            probed.CopyFrom(proto)
            del probed.graph.input[:]
            probed.graph.input.extend(inputs)
            del probed.graph.output[:]
            probed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in self.outputs)
            proto = probed
        proto = with_float32_for_bfloat16(proto)
        self._dtypes = {value.name: declared_dtype(value) for value in proto.graph.input}
        has_custom = CUSTOM_OPERATORS and any(map(_is_custom, proto.graph.node))
        self._engine = _Stages(proto, optimize) if has_custom else _Runtime(proto, optimize, as_users)

    def run(self, feed: Mapping[str, Array]) -> dict[str, Array]:
        """Floats are given the width that the model takes, and entries that it has no input for are left out.

        The items of a sequence are also given under names of their own.
        """
        arrays = {name: np.asarray(array) for name, array in feed.items() if name in self._dtypes}
        for name, array in arrays.items():
            dtype = self._dtypes[name]
            is_float = array.dtype.kind == "f" or array.dtype.name == "bfloat16"
            if is_float and dtype is not None and dtype.kind == "f":
                arrays[name] = array.astype(dtype, copy=False)
        results = self._engine.run(arrays)
        for name, result in list(results.items()):
            if isinstance(result, list):
                results |= {item_name(name, index): item for index, item in enumerate(result)}
        return results


class _Runtime:
    def __init__(self, proto: onnx.ModelProto, optimize: bool, as_users: bool = False) -> None:
        options = ort.SessionOptions()
        levels = ort.GraphOptimizationLevel
        options.graph_optimization_level = levels.ORT_ENABLE_ALL if optimize or as_users else levels.ORT_DISABLE_ALL
        options.enable_cpu_mem_arena = False
        options.log_severity_level = _ONLY_FATAL
        options.intra_op_num_threads = 1
        self._outputs = [value.name for value in proto.graph.output]
        nodes = (node for graph in all_graphs(proto.graph) for node in graph.node)
        self._origins = {node.name: origin for node in nodes if (origin := origin_of(node))}
        try:
            # Pad_Fusion merges zeros into a MaxPool, which pads with the lowest value.
            self._session = ort.InferenceSession(
                (proto if as_users else with_unsigned_weights(proto)).SerializeToString(),
                options,
                ["CPUExecutionProvider"],
                disabled_optimizers=[] if as_users else ["Pad_Fusion"],
                enable_fallback=False,
            )
        except Exception as error:  # onnxruntime's errors share no narrower base class.
            raise _unknown_operators(proto) or QonnxError(
                f"onnxruntime cannot load the model: {self._cause(error)}"
            ) from error

    def run(self, feed: Mapping[str, Array]) -> dict[str, Array]:
        try:
            return dict(zip(self._outputs, self._session.run(None, feed), strict=True))
        except Exception as error:
            raise QonnxError(f"onnxruntime cannot run the model: {self._cause(error)}") from error

    def _cause(self, error: Exception) -> str:
        cause = " ".join(re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", str(error)).split())
        origin = next((origin for name, origin in self._origins.items() if f"'{name}'" in cause), None)
        return f"in {origin}: {cause}" if origin else cause


def _unknown_operators(proto: onnx.ModelProto) -> UnsupportedError | None:
    defined = {(function.domain, function.name) for function in proto.functions}
    unknown = []
    for graph in all_graphs(proto.graph):
        for node in graph.node:
            is_known = node.domain in RUNTIME_DOMAINS if node.domain else schema_of(node.op_type) is not None
            if not is_known and (node.domain, node.op_type) not in defined:
                unknown.append(node)
    listed = ", ".join(f'{node.op_type} "{node.name}"' for node in unknown)
    cause = f"onnxruntime does not know {listed}."
    if any(map(_is_custom, unknown)):
        cause += " An operator of your own cannot run inside a loop."
    return UnsupportedError(cause, [node.name for node in unknown]) if unknown else None


def _is_custom(node: onnx.NodeProto) -> bool:
    return (node.domain, node.op_type) in CUSTOM_OPERATORS


class _Stages:
    """Runs users' operators in numpy, and the stretches between them in onnxruntime."""

    def __init__(self, proto: onnx.ModelProto, optimize: bool) -> None:
        self._proto = proto
        self._optimize = optimize
        self._outputs = [value.name for value in proto.graph.output]
        self._stretches = [list(nodes) for _, nodes in groupby(proto.graph.node, _is_custom)]
        self._sessions: dict[int, tuple[list[str], _Runtime | None]] = {}
        needed = names_read(filter(_is_custom, proto.graph.node)) | set(self._outputs)
        self._constants = {
            tensor.name: onnx.numpy_helper.to_array(tensor)
            for tensor in proto.graph.initializer
            if tensor.name in needed
        }

    def run(self, feed: Mapping[str, Array]) -> dict[str, Array]:
        values = {**self._constants, **feed}
        for index, nodes in enumerate(self._stretches):
            if _is_custom(nodes[0]):
                for node in nodes:
                    attributes = {attribute.name: read_attribute(attribute) for attribute in node.attribute}
                    compute = CUSTOM_OPERATORS[node.domain, node.op_type]
                    results = compute([values.get(name) for name in node.input], attributes)
                    values.update(zip(node.output, map(np.asarray, results), strict=True))
                continue
            if index not in self._sessions:
                self._sessions[index] = self._open(index, values)
            inputs, session = self._sessions[index]
            if session:
                values.update(session.run({name: values[name] for name in inputs}))
        return {name: values[name] for name in self._outputs}

    def _open(self, index: int, values: Mapping[str, Array]) -> tuple[list[str], _Runtime | None]:
        """The inputs of a stretch, and its session unless nothing reads its results.

        Types are known only once the stretches before have run.
        """
        nodes = self._stretches[index]
        read = names_read(nodes)
        later = names_read(node for stretch in self._stretches[index + 1 :] for node in stretch) | set(self._outputs)
        inputs = sorted(name for name in read if name in values and name not in self._constants)
        graph = helper.make_graph(
            nodes,
            "stretch",
            [helper.make_tensor_value_info(name, element_type(values[name].dtype), None) for name in inputs],
            [onnx.ValueInfoProto(name=name) for node in nodes for name in node.output if name and name in later],
            [tensor for tensor in self._proto.graph.initializer if tensor.name in read],
        )
        model = helper.make_model(graph, opset_imports=self._proto.opset_import, ir_version=IR_VERSION)
        return inputs, _Runtime(model, self._optimize) if graph.output else None


def noise_for(inputs: Iterable[Value], seed: int) -> dict[str, Array]:
    """A random feed. Indices are 0 or 1, and so are wide integers, which may be indices."""
    random = np.random.default_rng(seed)
    feed = {}
    for value in inputs:
        dtype = np.dtype(value.dtype)
        shape = shape_of(value)
        if dtype.kind in "iu" and dtype.itemsize <= 2 and not _is_index(value):
            feed[value.name] = random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
        elif dtype.kind == "f":
            feed[value.name] = np.asarray(random.normal(size=shape)).astype(dtype)
        else:
            feed[value.name] = np.asarray(random.integers(2, size=shape)).astype(dtype)
    return feed


def _is_index(value: Value) -> bool:
    for node in value.outputs:
        if node.op.startswith("Gather") and node.inputs[1] is value:
            return True
        if node.op == "Cast" and _is_index(node.outputs[0]):
            return True
    return False


def evaluate_node(node: Node, arguments: Sequence[Array | None], opset: int = OPSET) -> list[Array]:
    """What one node makes of these inputs, whose shapes and types need not be those in its graph."""
    if compute := custom_operator(node):
        return [np.asarray(array) for array in compute(arguments, node.attrs)]
    feed = {f"x{index}": np.asarray(array) for index, array in enumerate(arguments) if array is not None}
    inputs = ["" if array is None else f"x{index}" for index, array in enumerate(arguments)]
    single = write_node(node, inputs, [f"y{index}" for index in range(len(node.outputs))])
    types = tuple((name, element_type(array.dtype)) for name, array in feed.items())
    try:
        return list(_node_session(single.SerializeToString(), types, opset).run(feed).values())
    except QonnxError as error:
        raise QonnxError(f"{describe(node)}: {error}") from error


@lru_cache(maxsize=256)
def _node_session(serialized: bytes, types: tuple[tuple[str, int], ...], opset: int) -> _Runtime:
    node = onnx.NodeProto.FromString(serialized)
    inputs = [helper.make_tensor_value_info(name, kind, None) for name, kind in types]
    graph = helper.make_graph([node], "node", inputs, [onnx.ValueInfoProto(name=name) for name in node.output])
    imports = [helper.make_opsetid(*entry) for entry in {"": opset, **RUNTIME_DOMAINS}.items()]
    return _Runtime(helper.make_model(graph, opset_imports=imports, ir_version=IR_VERSION), optimize=False)
