"""Writing small .tflite files, and running them in TensorFlow Lite Micro and in LiteRT."""

import copy
from dataclasses import dataclass, field

import numpy as np
import pytest

from qonnx_tools.frontends.tflite.flatbuffer import read_file
from qonnx_tools.frontends.tflite.model import translate

schema = pytest.importorskip("ai_edge_litert.schema_py_generated")
litert = pytest.importorskip("ai_edge_litert.interpreter")
micro = pytest.importorskip("tflite_micro.python.tflite_micro.runtime")
flatbuffers = pytest.importorskip("flatbuffers")
flexbuffers = pytest.importorskip("flatbuffers.flexbuffers")

CALLS = 6
KEEPING_SCALES = """AVERAGE_POOL_2D BATCH_TO_SPACE_ND BROADCAST_TO CONCATENATION DEPTH_TO_SPACE DYNAMIC_UPDATE_SLICE
EMBEDDING_LOOKUP EXPAND_DIMS GATHER GATHER_ND MAXIMUM MAX_POOL_2D MINIMUM MIRROR_PAD PACK PAD PADV2 REDUCE_MAX
REDUCE_MIN RESHAPE RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR REVERSE_V2 SELECT SELECT_V2 SLICE SPACE_TO_BATCH_ND
SPACE_TO_DEPTH SPLIT SPLIT_V SQUEEZE STRIDED_SLICE TILE TOPK_V2 TRANSPOSE UNPACK"""
FIXED_RANGES = {
    "LOGISTIC": (0, 1),
    "SOFTMAX": (0, 1),
    "TANH": (-1, 1),
    "L2_NORMALIZATION": (-1, 1),
    "LOG_SOFTMAX": (-255 / 16, 1 / 16),
}


@dataclass(eq=False)
class Tensor:
    dtype: type
    shape: tuple = ()
    data: np.ndarray | None = None
    scale: float | np.ndarray | None = None
    zero_point: int = 0
    axis: int = 0
    role: str = "activation"
    is_variable: bool = False
    name: str = ""
    signature: tuple | None = None
    sparsity: object = None
    range: tuple = (-2, 2)
    """Of the samples for an input."""


@dataclass(eq=False)
class Operator:
    kind: str
    inputs: list
    outputs: list
    table: str | None
    options: dict


@dataclass
class Subgraph:
    """Operators are methods: `y = b.ADD(x, b.values(4), table="Add", fusedActivationFunction=1)`."""

    seed: int = 0
    inputs: list = field(default_factory=list)
    outputs: list = field(default_factory=list)
    operators: list = field(default_factory=list)
    bodies: list = field(default_factory=list)

    def __post_init__(self):
        self.random = np.random.default_rng(self.seed)

    def input(self, *shape, dtype=np.float32, **more):
        self.inputs.append(Tensor(dtype, shape, **more))
        return self.inputs[-1]

    def values(self, *shape, low=-1, high=1, **more):
        """A constant that is quantized as activations are."""
        return constant(self.random.uniform(low, high, shape).astype(np.float32), **more)

    def weights(self, *shape, axis=None):
        """With `axis`, each channel gets a scale."""
        data = self.random.normal(size=shape) * np.sqrt(shape[axis or 0] / np.prod(shape))
        return constant(data.astype(np.float32), role="weights" if axis is None else "channels", axis=axis or 0)

    def bias(self, count):
        return self.values(count, role="bias")

    def operator(self, kind, *inputs, table=None, results=(np.float32,), **options):
        given = [each if each is None or isinstance(each, Tensor) else constant(each) for each in inputs]
        outputs = [each if isinstance(each, Tensor) else Tensor(each) for each in results]
        self.operators.append(Operator(kind, given, outputs, table, options))
        return outputs[0] if len(outputs) == 1 else outputs

    def __getattr__(self, kind):
        if not kind[0].isupper():
            raise AttributeError(kind)
        return lambda *inputs, **options: self.operator(kind, *inputs, **options)

    def body(self, build):
        """Adds a subgraph, and returns its index."""
        self.bodies.append(built(build, len(self.bodies) + 1))
        return len(self.bodies)

    @property
    def tensors(self):
        used = [each for op in self.operators for each in (*op.inputs, *op.outputs, *op.options.get("inner", ()))]
        return list(dict.fromkeys(filter(None, [*self.inputs, *used, *self.outputs])))


def constant(values, **more):
    """Python's integers become int32, and its floats float32."""
    array = np.asarray(values)
    if not isinstance(values, np.ndarray | np.generic):
        array = array.astype({"i": np.int32, "f": np.float32, "b": bool}[array.dtype.kind])
    return Tensor(array.dtype.type, array.shape, array, **more)


def built(build, seed=0):
    graph = Subgraph(seed)
    outputs = build(graph)
    graph.outputs = [outputs] if isinstance(outputs, Tensor) else list(outputs)
    return graph


def serialized(graph):
    model = schema.ModelT(version=3, operatorCodes=[], buffers=[schema.BufferT()], subgraphs=[])
    for each in (graph, *graph.bodies):
        index = {tensor: position for position, tensor in enumerate(each.tensors)} | {None: -1}
        written = schema.SubGraphT()
        written.tensors = [_tensor(tensor, position, model) for position, tensor in enumerate(each.tensors)]
        written.inputs = [index[tensor] for tensor in each.inputs]
        written.outputs = [index[tensor] for tensor in each.outputs]
        written.operators = [_operator(operator, index, model) for operator in each.operators]
        model.subgraphs.append(written)
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def _tensor(tensor, position, model):
    name = "RESOURCE" if tensor.dtype is object else np.dtype(tensor.dtype).name.upper()
    written = schema.TensorT(shape=list(tensor.shape), type=getattr(schema.TensorType, name))
    written.name = tensor.name or f"tensor{position}"
    written.isVariable = tensor.is_variable
    written.shapeSignature = tensor.signature
    written.sparsity = tensor.sparsity
    if tensor.data is not None:
        raw = np.frombuffer(tensor.data.tobytes(), np.uint8)
        if name == "INT4":
            raw = (raw[::2] & 15) | (np.append(raw[1::2], np.uint8(0))[: len(raw[::2])] << 4)
        written.buffer = len(model.buffers)
        model.buffers.append(schema.BufferT(data=raw))
    if tensor.scale is not None:
        scales = np.ravel(tensor.scale).tolist()
        written.quantization = schema.QuantizationParametersT(
            scale=scales, zeroPoint=[int(tensor.zero_point)] * len(scales), quantizedDimension=tensor.axis
        )
    return written


def _operator(operator, index, model):
    number = getattr(schema.BuiltinOperator, operator.kind, schema.BuiltinOperator.CUSTOM)
    code = schema.OperatorCodeT(deprecatedBuiltinCode=min(number, 127), builtinCode=number)
    code.version = 2 if operator.kind == "BROADCAST_TO" else 1  # It has no first version.
    options = dict(operator.options)
    written = schema.OperatorT(opcodeIndex=len(model.operatorCodes))
    written.inputs = [index[tensor] for tensor in operator.inputs]
    written.outputs = [index[tensor] for tensor in operator.outputs]
    written.intermediates = [index[tensor] for tensor in options.pop("inner", ())]
    if number == schema.BuiltinOperator.CUSTOM:
        code.customCode = operator.kind
        written.customOptions = list(flexbuffers.Dumps(options))
    elif operator.table:
        name = f"{operator.table}Options"
        suffix = "" if hasattr(schema.BuiltinOptions, name) else "2"
        setattr(written, f"builtinOptions{suffix}Type", getattr(getattr(schema, f"BuiltinOptions{suffix}"), name))
        setattr(written, f"builtinOptions{suffix}", getattr(schema, f"{name}T")(**options))
    model.operatorCodes.append(code)
    return written


def samples(graph, calls=CALLS):
    """An array for each input, with a row for each call. Quantized inputs get codes."""
    random = np.random.default_rng(1)
    arrays = []
    for tensor in graph.inputs:
        real = random.uniform(*tensor.range, (calls, *tensor.shape))
        arrays.append(real > 0 if tensor.dtype is bool else _stored(real, tensor))
    return arrays


def _stored(real, tensor):
    if tensor.scale is None:
        return real.astype(tensor.dtype)
    along = [-1 if axis == tensor.axis else 1 for axis in range(real.ndim)] if np.ndim(tensor.scale) else []
    limits = np.iinfo(tensor.dtype)
    codes = np.round(real / np.reshape(tensor.scale, along)) + tensor.zero_point
    return np.asarray(codes.clip(limits.min, limits.max)).astype(tensor.dtype)


def _litert(graph):
    interpreter = litert.Interpreter(
        model_content=serialized(graph),
        experimental_op_resolver_type=litert.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
        experimental_preserve_all_tensors=True,
    )
    interpreter.allocate_tensors()
    return interpreter


def in_litert(graph, inputs, tensors=None):
    """An array for each output, or for each of the tensors, over consecutive calls."""
    interpreter = _litert(graph)
    rows = []
    for call in zip(*inputs, strict=True):
        for tensor, array in zip(graph.inputs, call, strict=True):
            interpreter.set_tensor(graph.tensors.index(tensor), array)
        interpreter.invoke()
        rows.append([interpreter.get_tensor(graph.tensors.index(tensor)) for tensor in tensors or graph.outputs])
    return [np.stack(column) for column in zip(*rows, strict=True)]


def in_micro(graph, inputs):
    interpreter = micro.Interpreter.from_bytes(serialized(graph), arena_size=2**20)
    rows = []
    for call in zip(*inputs, strict=True):
        for index, array in enumerate(call):
            interpreter.set_input(np.array(array), index)
        interpreter.invoke()
        rows.append([np.array(interpreter.get_output(index)) for index in range(len(graph.outputs))])
    return [np.stack(column) for column in zip(*rows, strict=True)]


def translated(graph):
    """Without the check in LiteRT, which takes a process."""
    return translate(read_file(serialized(graph)), "test.tflite")


def finished(build, dtype=np.float32):
    """Builds a float graph, takes its shapes and ranges from a run, and quantizes it as the converter would."""
    graph = built(build)
    inputs = samples(graph)
    computed = [each for op in graph.operators for each in op.outputs if each.dtype is not object]
    seen = dict(zip([*graph.inputs, *computed], [*inputs, *in_litert(graph, inputs, computed)], strict=True))
    for tensor, array in seen.items():
        tensor.shape = array.shape[1:]
    if dtype is not np.float32:
        _quantize(graph, seen, dtype)
    return graph


def _quantize(graph, seen, dtype):
    floats = [tensor for tensor in graph.tensors if tensor.dtype is np.float32]
    groups = {tensor: {tensor} for tensor in floats}
    fixed = {}
    for op in graph.operators:
        if op.kind in KEEPING_SCALES.split():
            joined = set().union(*(groups.get(tensor, ()) for tensor in (*op.inputs, *op.outputs)))
            groups.update(dict.fromkeys(joined, joined))
        if op.kind in FIXED_RANGES:
            fixed[op.outputs[0]] = FIXED_RANGES[op.kind]
    originals = {tensor: copy.copy(tensor) for tensor in floats}
    for tensor in floats:
        if tensor.role == "activation":
            values = np.concatenate([seen.get(each, originals[each].data) for each in groups[tensor]], axis=None)
            _encode(tensor, dtype, *fixed.get(tensor, (values.min(), values.max())), is_fixed=tensor in fixed)
        elif tensor.role != "bias":
            _encode_weights(tensor, dtype)
    for op in graph.operators:
        if (bias := op.inputs[-1]) and bias.role == "bias":
            source = op.inputs[2 if op.kind == "TRANSPOSE_CONV" else 0]
            bias.dtype = np.int64 if dtype is np.int16 else np.int32
            bias.scale = source.scale * op.inputs[1].scale
    for tensor in floats:
        if tensor.data is not None:
            tensor.data = _stored(tensor.data, tensor)


def _encode(tensor, dtype, low, high, is_fixed=False):
    low, high = min(low, 0), max(high, 0)
    tensor.dtype = dtype
    if dtype is np.int16:
        tensor.scale = np.float32(max(-low, high) / (32768 if is_fixed else 32767))
    else:
        tensor.scale = np.float32((high - low) / (256 if is_fixed else 255))
        tensor.zero_point = np.iinfo(dtype).min - round(low / tensor.scale)


def _encode_weights(tensor, dtype):
    if dtype is np.uint8:
        _encode(tensor, dtype, tensor.data.min(), tensor.data.max())
        return
    others = tuple(axis for axis in range(tensor.data.ndim) if axis != tensor.axis or tensor.role == "weights")
    tensor.dtype = np.int8
    tensor.scale = np.abs(tensor.data).max(others) / np.float32(127)
