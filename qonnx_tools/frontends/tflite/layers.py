"""Convolutions, dense layers, pools and resizing."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from qonnx_tools.fixedpoint import Array
from qonnx_tools.frontends.rewriter import Operand, floats, integers
from qonnx_tools.frontends.tflite.codes import rounded
from qonnx_tools.frontends.tflite.flatbuffer import CannotReadError
from qonnx_tools.frontends.tflite.graph import as_array, is_constant
from qonnx_tools.frontends.tflite.layer import TO_CHANNELS_FIRST, Layer, translates

_SPATIAL_AXES = (2, 3)


def _strides(layer: Layer, axes: str = "HW") -> list[int]:
    return [layer.option(f"stride{axis}") for axis in axes]


def _same_padding(size: int, span: int, stride: int) -> int:
    """Of both sides together. The far side gets the odd one."""
    return max((-(-size // stride) - 1) * stride + span - size, 0)


def _window(layer: Layer, kernel: Sequence[int], axes: str = "HW") -> dict[str, Any]:
    strides = _strides(layer, axes)
    dilations = [layer.option(f"dilation{axis}Factor", 1) for axis in axes]
    attributes: dict[str, Any] = {"kernel_shape": list(kernel), "strides": strides}
    if "CONV" in layer.kind:
        attributes["dilations"] = dilations
    if layer.option("padding") == "VALID":
        return attributes
    totals = []
    for size, taps, stride, dilation in zip(layer.input(0).sizes[1:-1], kernel, strides, dilations, strict=True):
        if size is None and stride > 1:
            return attributes | {"auto_pad": "SAME_UPPER"}
        totals.append(_same_padding(size or 1, (taps - 1) * dilation + 1, stride))
    return attributes | {"pads": [total // 2 for total in totals] + [total - total // 2 for total in totals]}


def _with_bias(layer: Layer, source: int, bias: int) -> list[Operand]:
    found = layer.bias(bias, layer.input(source), layer.input(1))
    return [] if found is None else [found]


@translates("CONV_2D", "DEPTHWISE_CONV_2D")
def convolution(layer: Layer) -> Operand:
    layer.is_channels_first = True
    _, *kernel, last = layer.input(1).shape
    channels = layer.input(0).shape[-1]
    is_depthwise = layer.kind == "DEPTHWISE_CONV_2D"
    if layer.input(0).sizes[-1] is None:
        channels = last // (layer.option("depthMultiplier") or 1) if is_depthwise else last
    weights = layer.weights(1, [3, 0, 1, 2] if is_depthwise else TO_CHANNELS_FIRST)
    groups = channels if is_depthwise else channels // last
    return layer.add("Conv", layer.real(0), weights, *_with_bias(layer, 0, 2), group=groups, **_window(layer, kernel))


@translates("CONV_3D")
def volume_convolution(layer: Layer) -> Operand:
    source = layer.weights(0, [0, 4, 1, 2, 3])
    window = _window(layer, layer.input(1).shape[:3], "DHW")
    result = layer.add("Conv", source, layer.weights(1, [4, 3, 0, 1, 2]), *_with_bias(layer, 0, 2), **window)
    return layer.add("Transpose", result, perm=[0, 2, 3, 4, 1])


@translates("TRANSPOSE_CONV")
def transposed_convolution(layer: Layer) -> Operand:
    """The first input is the shape of the result, and the padding is that of a convolution over that result."""
    layer.is_channels_first = True
    kernel = integers(layer.input(1).shape[1:3])
    strides = integers(_strides(layer))
    operands = [layer.real(2), layer.weights(1, [3, 0, 1, 2]), *_with_bias(layer, 2, 3)]
    window = {"auto_pad": "NOTSET", "kernel_shape": kernel.tolist(), "strides": strides.tolist()}
    stated = layer.output.sizes[1:3]
    wanted = (
        integers(stated)
        if len(stated) == 2 and None not in stated
        else layer.add("Gather", layer.sizes(0), integers([1, 2]))
    )
    before: Operand = integers([0, 0])
    if layer.option("padding") == "SAME":
        in_last_stride = layer.add("Mod", layer.add("Sub", wanted, integers(1)), strides)
        total = layer.add("Max", layer.add("Sub", kernel - 1, in_last_stride), integers(0))
        before = layer.add("Div", total, integers(2))
    given = layer.input(2).sizes[1:3]
    if is_constant(wanted) and None not in given:
        after = (integers(given) - 1) * strides + kernel - as_array(before) - as_array(wanted)
        if (-after >= strides).any():
            raise CannotReadError("its result is larger than its input can fill. Convert the model again")
        window["pads"] = [*as_array(before).tolist(), *np.maximum(after, 0).tolist()]
        if (after < 0).any():
            window["output_padding"] = np.maximum(-after, 0).tolist()
        return layer.add("ConvTranspose", *operands, **window)
    whole = layer.add("ConvTranspose", *operands, output_padding=(strides - 1).tolist(), **window)
    whole = rounded(layer.graph, whole, layer.output)
    return layer.add("Slice", whole, before, layer.add("Add", before, wanted), integers(_SPATIAL_AXES))


@translates("FULLY_CONNECTED")
def dense(layer: Layer) -> Operand:
    if layer.option("weightsFormat"):
        raise CannotReadError("its weights are shuffled for one processor. Convert the model without that")
    source = layer.input(0)
    units, depth = layer.input(1).shape
    keeps_axes = layer.option("keepNumDims") and source.rank != 2
    bias = _with_bias(layer, 0, 2)
    rows = layer.real(0)
    if source.sizes[1:] != (depth,) and not (keeps_axes and not source.quantization):
        rows = rounded(layer.graph, layer.add("Reshape", rows, integers([-1, depth])), source)
    if not source.quantization:
        product = layer.add("MatMul", rows, layer.weights(1, [1, 0]))
        return layer.add("Add", product, *bias, name="Add") if bias else product
    # onnxruntime's default session computes a quantized MatMul of 16 bits wrongly, and a Gemm rightly.
    product = layer.add("Gemm", rows, layer.weights(1), *bias, transB=1)
    if not keeps_axes:
        return product
    leading = layer.add("Slice", layer.shape(0), integers([0]), integers([-1]))
    shape = layer.add("Concat", leading, integers([units]), axis=0)
    return layer.add("Reshape", rounded(layer.graph, product, layer.output), shape)


@translates("BATCH_MATMUL")
def matrix_product(layer: Layer) -> Operand:
    operands = []
    for index, key in enumerate(("adjX", "adjY")):
        *leading, rows, columns = range(layer.input(index).rank)
        operands.append(layer.weights(index, [*leading, columns, rows] if layer.option(key) else None))
    return layer.add("MatMul", *operands)


@translates("AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D")
def pool(layer: Layer) -> Operand:
    layer.is_channels_first = True
    window = _window(layer, [layer.option("filterHeight"), layer.option("filterWidth")])
    source = layer.moved(0)
    if layer.kind == "L2_POOL_2D":  # The root of the mean square, where ONNX's LpPool takes that of the sum.
        return layer.add("Sqrt", layer.add("AveragePool", layer.add("Mul", source, source), **window))
    return layer.add("MaxPool" if layer.kind == "MAX_POOL_2D" else "AveragePool", source, **window)


def _resized(layer: Layer, source: Operand, sizes: Operand, axes: Sequence[int]) -> Operand:
    is_aligned = layer.option("alignCorners")
    is_centred = layer.option("halfPixelCenters")
    mode: dict[str, Any] = {"mode": "linear"}
    if layer.kind == "RESIZE_NEAREST_NEIGHBOR":
        mode = {"mode": "nearest", "nearest_mode": "round_prefer_ceil" if is_aligned or is_centred else "floor"}
    coordinates = "align_corners" if is_aligned else "half_pixel" if is_centred else "asymmetric"
    return layer.add("Resize", source, None, None, sizes, axes=axes, coordinate_transformation_mode=coordinates, **mode)


def _nearest_positions(layer: Layer, size: int, wanted: int) -> Array:
    """In float32, as the kernel rounds them."""
    is_aligned = layer.option("alignCorners")
    ratio = floats(size - 1) / floats(wanted - 1) if is_aligned and wanted > 1 else floats(size) / floats(wanted)
    positions = (floats(range(wanted)) + floats(0.5 if layer.option("halfPixelCenters") else 0)) * ratio
    return integers(np.minimum(np.floor(positions.astype(float) + (0.5 if is_aligned else 0)), size - 1))


@translates("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
def resize(layer: Layer) -> Operand:
    layer.is_channels_first = True
    source = layer.moved(0)
    sizes = layer.sizes(1)
    given = layer.input(0).sizes[1:3]
    if layer.kind == "RESIZE_BILINEAR" or not is_constant(sizes) or None in given:
        return _resized(layer, source, sizes, _SPATIAL_AXES)
    # A position on the border between two pixels may round the other way in ONNX. Then the pixels are listed.
    agrees = True
    gathered = source
    for axis, size, wanted in zip(_SPATIAL_AXES, layer.input(0).shape[1:3], as_array(sizes).tolist(), strict=True):
        positions = _nearest_positions(layer, size, wanted)
        agrees &= np.array_equal(_resized(layer, floats(range(size)), integers([wanted]), [0]), positions)
        gathered = layer.add("Gather", gathered, positions, axis=axis)
    return _resized(layer, source, sizes, _SPATIAL_AXES) if agrees else gathered
