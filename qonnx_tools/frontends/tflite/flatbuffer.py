"""The content of a .tflite file, as plain objects."""

import math
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, Self

import numpy as np
from onnx import TensorProto, helper

from qonnx_tools.fixedpoint import Array

_IDENTIFIER = b"TFL3"
_ONNX_TYPES = {"FLOAT32": "FLOAT", "FLOAT64": "DOUBLE"}
"""The other types have the same name in both formats."""
_SUB_BYTE_BITS = {"int4": 4, "uint4": 4, "int2": 2}
_CODE_TYPES = ("int8", "uint8", "int16", "uint16", *_SUB_BYTE_BITS)


class CannotReadError(Exception):
    """Its argument is the cause and the way out, said of the file or of the operator that is being translated."""


@dataclass(frozen=True, eq=False)
class Quantization:
    scale: Array
    zero_point: Array
    """Both are scalars, or run along `axis`."""
    axis: int = 0

    def dequantize(self, codes: Array) -> Array:
        along_axis = [-1 if axis == self.axis else 1 for axis in range(codes.ndim)] if self.scale.ndim else []
        centred = codes.astype(np.int64) - self.zero_point.reshape(along_axis)
        return np.asarray(centred.astype(np.float32) * self.scale.reshape(along_axis))

    def transposed(self, order: list[int]) -> Self:
        return replace(self, axis=order.index(self.axis)) if self.scale.ndim else self


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    dtype: np.dtype[Any]
    """`object` for what holds no numbers: a string, a list of tensors, or the handle of a variable."""
    shape: tuple[int, ...]
    """With 1 for a dynamic size."""
    sizes: tuple[int | None, ...]
    """With None for a dynamic size."""
    stated_quantization: Quantization | None = None
    data: Array | None = None

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def quantization(self) -> Quantization | None:
        """Converters leave scales on floats and on indices too, where no kernel reads them."""
        return self.stated_quantization if self.dtype.name in _CODE_TYPES else None


@dataclass(frozen=True, eq=False)
class Operator:
    kind: str
    """The name of the builtin or custom operator."""
    inputs: list[Tensor | None]
    outputs: list[Tensor]
    options: dict[str, Any]
    intermediates: list[Tensor]

    @property
    def name(self) -> str:
        """An operator has no name of its own. That of its result lists the layers that the converter fused."""
        return (self.outputs[0].name.split(";")[0] if self.outputs else "") or self.kind


@dataclass(frozen=True, eq=False)
class Subgraph:
    tensors: list[Tensor]
    inputs: list[Tensor]
    outputs: list[Tensor]
    operators: list[Operator]


@dataclass(frozen=True)
class File:
    subgraphs: list[Subgraph]
    """The first is the model. The others are bodies, or further signatures."""
    port_names: dict[Tensor, str] = field(default_factory=dict)
    """From the signature, which has those of the source model. A tensor's own is like `serving_default_x:0`."""

    @property
    def main(self) -> Subgraph:
        return self.subgraphs[0]

    @property
    def is_quantized(self) -> bool:
        """Whether it computes with codes. Weights alone may be quantized in a float model."""
        return any(tensor.quantization and tensor.data is None for each in self.subgraphs for tensor in each.tensors)


def read_file(content: bytes) -> File:
    from ai_edge_litert import schema_py_generated as schema

    if content[4:8] != _IDENTIFIER:
        raise CannotReadError("it is no TFLite flatbuffer. Give the file that the converter wrote")
    model = schema.ModelT.InitFromPackedBuf(content, 0)
    if any(entry.name == b"COMPRESSION_METADATA" for entry in _listed(model.metadata)):
        raise CannotReadError("its weights are compressed. Give the file from before the compression")
    kinds = [_kind(code, schema) for code in _listed(model.operatorCodes)]
    subgraphs = []
    for graph in model.subgraphs:
        tensors = [_tensor(each, _buffer(model.buffers[each.buffer], content), schema) for each in graph.tensors]
        inputs, outputs = ([tensors[index] for index in _listed(ends)] for ends in (graph.inputs, graph.outputs))
        operators = [_operator(each, kinds[each.opcodeIndex], tensors, schema) for each in _listed(graph.operators)]
        subgraphs.append(Subgraph(tensors, inputs, outputs, operators))
    signatures = [each for each in _listed(model.signatureDefs) if each.subgraphIndex == 0]
    ports = [port for each in signatures[:1] for port in (*_listed(each.outputs), *_listed(each.inputs))]
    return File(subgraphs, {subgraphs[0].tensors[port.tensorIndex]: _text(port.name) for port in ports})


def _listed(vector: Any) -> list[Any]:
    """A flatbuffer leaves out a vector that is empty."""
    if isinstance(vector, np.ndarray):
        return list(vector.tolist())
    return list(vector or [])


def _text(raw: bytes | None) -> str:
    return (raw or b"").decode(errors="replace")


@cache
def _names_in(enumeration: type) -> dict[int, str]:
    return {number: name for name, number in vars(enumeration).items() if isinstance(number, int)}


def _kind(code: Any, schema: Any) -> str:
    # Files from before there were 128 operators have only the narrower field.
    number = max(code.builtinCode, code.deprecatedBuiltinCode)
    if number == schema.BuiltinOperator.CUSTOM:
        return _text(code.customCode)
    return _names_in(schema.BuiltinOperator).get(number, f"BUILTIN_{number}")


def _operator(given: Any, kind: str, tensors: list[Tensor], schema: Any) -> Operator:
    table = given.builtinOptions or given.builtinOptions2
    options = dict(vars(table)) if table else {}
    if given.customOptions is not None:
        options["custom"] = bytes(given.customOptions)
    if "fusedActivationFunction" in options:
        options["activation"] = _names_in(schema.ActivationFunctionType)[options.pop("fusedActivationFunction")]
    if "padding" in options:
        options["padding"] = _names_in(schema.Padding)[options["padding"]]
    return Operator(
        kind,
        inputs=[tensors[index] if index >= 0 else None for index in _listed(given.inputs)],
        outputs=[tensors[index] for index in _listed(given.outputs)],
        options=options,
        intermediates=[tensors[index] for index in _listed(given.intermediates)],
    )


def _buffer(buffer: Any, content: bytes) -> bytes:
    if buffer.offset > 1:  # The data lies behind the flatbuffer.
        return content[buffer.offset : buffer.offset + buffer.size]
    return b"" if buffer.data is None else bytes(buffer.data.tobytes())


def _tensor(given: Any, raw: bytes, schema: Any) -> Tensor:
    name = _text(given.name)
    type_name = _names_in(schema.TensorType)[given.type]
    kind = getattr(TensorProto, _ONNX_TYPES.get(type_name, type_name), TensorProto.STRING)
    dtype = np.dtype(helper.tensor_dtype_to_np_dtype(kind))
    shape = tuple(_listed(given.shape))
    signature = _listed(given.shapeSignature)
    sizes = tuple(None if size < 0 else size for size in (signature if len(signature) == len(shape) else shape))
    data = None
    if raw and dtype.kind != "O" and not given.isVariable:
        data = _elements(raw, dtype)
        data = _densified(data, shape, given.sparsity) if given.sparsity else data[: math.prod(shape)].reshape(shape)
    elif 0 in shape:
        data = np.zeros(shape, dtype)
    return Tensor(name, dtype, shape, sizes, _quantization(given.quantization, name, shape), data)


def _elements(raw: bytes, dtype: np.dtype[Any]) -> Array:
    bits = _SUB_BYTE_BITS.get(dtype.name)
    if bits is None:
        return np.frombuffer(raw, dtype, len(raw) // dtype.itemsize)
    fields = np.frombuffer(raw, np.uint8)[:, None] >> np.arange(0, 8, bits, dtype=np.uint8)
    return np.asarray(fields & (2**bits - 1)).ravel().view(dtype)


def _densified(values: Array, shape: tuple[int, ...], sparsity: Any) -> Array:
    """Each level of the traversal is dense or compressed, and the last levels are those within a block."""
    coordinates = np.zeros((1, 0), np.int64)
    for level in sparsity.dimMetadata:
        if level.arraySegments is None:
            counts = np.full(len(coordinates), level.denseSize)
            indices = np.tile(np.arange(level.denseSize), len(coordinates))
        else:
            counts = np.diff(level.arraySegments.values.astype(np.int64))
            indices = np.array(_listed(level.arrayIndices.values), np.int64)
        coordinates = np.column_stack([np.repeat(coordinates, counts, axis=0), indices])
    order = _listed(sparsity.traversalOrder)
    along = [coordinates[:, order.index(axis)] for axis in range(len(shape))]
    for block, axis in enumerate(_listed(sparsity.blockMap)):
        depth = order.index(len(shape) + block)
        along[axis] = along[axis] * sparsity.dimMetadata[depth].denseSize + coordinates[:, depth]
    dense = np.zeros(shape, values.dtype)
    dense[tuple(along)] = values[: len(coordinates)]
    return dense


def _quantization(given: Any, name: str, shape: tuple[int, ...]) -> Quantization | None:
    if given is not None and given.details is not None:
        raise CannotReadError(f'"{name}" is quantized in blocks. Convert the model with a scale for each channel')
    scale = np.array(_listed(given and given.scale), np.float32)
    if not scale.any():
        return None
    zero_point = np.broadcast_to(np.array(_listed(given.zeroPoint) or [0], np.int64), scale.shape)
    if scale.size == 1:
        return Quantization(scale.reshape(()), zero_point.reshape(()))
    # Old converters gave the bias of a depthwise convolution the axis of its weights.
    axis = given.quantizedDimension if len(shape) > 1 else 0
    # They also gave a scale of zero to a channel that is all zeros.
    return Quantization(np.where(scale == 0, scale.max(), scale), zero_point, axis)
