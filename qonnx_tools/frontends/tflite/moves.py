"""Operators that rearrange values by their shapes alone."""

from itertools import pairwise

import numpy as np

from qonnx_tools.frontends.rewriter import Operand, integers
from qonnx_tools.frontends.tflite.codes import dequantized, real_type
from qonnx_tools.frontends.tflite.graph import as_array, is_constant
from qonnx_tools.frontends.tflite.layer import TO_CHANNELS_FIRST, Layer, Stored, translates

END = np.iinfo(np.int64).max
"""Where a Slice ends that runs to the end of its axis."""


@translates("SHAPE")
def shape(layer: Layer) -> Stored:
    return Stored(layer.graph.cast(layer.shape(0), layer.output.dtype))


@translates("RANK")
def rank(layer: Layer) -> Stored:
    return Stored(np.array(layer.input(0).rank, layer.output.dtype))


@translates("BROADCAST_ARGS")
def broadcast_shape(layer: Layer) -> Stored:
    first = layer.add("Expand", np.zeros((), bool), layer.sizes(0))
    return Stored(layer.graph.cast(layer.add("Shape", layer.add("Expand", first, layer.sizes(1))), layer.output.dtype))


@translates("RANGE")
def counting(layer: Layer) -> Operand:
    return layer.add("Range", *(layer.add("Squeeze", layer.real(index)) for index in layer.indices))


@translates("RESHAPE")
def reshape(layer: Layer) -> Operand:
    """Old converters gave the shape as an option, and some gave it only to the result."""
    stated = layer.output.sizes
    wanted: Operand = integers(layer.option("newShape", layer.output.shape))
    if layer.has(1) and layer.input(1).rank == 1:
        wanted = layer.sizes(1)
    if not is_constant(wanted) and stated and stated.count(None) <= 1:
        wanted = integers([size or -1 for size in stated])
    if is_constant(wanted) and as_array(wanted).tolist() == [0]:  # They also wrote a scalar so.
        wanted = integers([])
    return layer.add("Reshape", dequantized(layer.graph, layer.scope.read_flat(layer.input(0)), layer.output), wanted)


@translates("SQUEEZE")
def squeeze(layer: Layer) -> Operand:
    axes = integers(layer.option("squeezeDims", []))
    if not axes.size:
        axes = np.flatnonzero([size == 1 for size in layer.input(0).sizes])
    return layer.add("Squeeze", layer.moved(0), axes) if axes.size else layer.moved(0)


@translates("EXPAND_DIMS")
def expand_dims(layer: Layer) -> Operand:
    return layer.add("Unsqueeze", layer.moved(0), integers(layer.numbers(1)))


@translates("TRANSPOSE")
def transpose(layer: Layer) -> Operand:
    return layer.add(
        "Transpose", layer.moved(0), perm=[layer.axis(axis, layer.input(0).rank) for axis in layer.numbers(1)]
    )


@translates("BROADCAST_TO")
def broadcast(layer: Layer) -> Operand:
    return layer.add("Expand", layer.moved(0), layer.sizes(1))


@translates("TILE")
def tile(layer: Layer) -> Operand:
    return layer.add("Tile", layer.moved(0), layer.sizes(1))


@translates("REVERSE_V2")
def reverse(layer: Layer) -> Operand:
    axes = integers(layer.numbers(1))
    backwards = np.full_like(axes, -1)
    return layer.add("Slice", layer.moved(0), backwards, np.full_like(axes, -END), axes, backwards)


@translates("CONCATENATION")
def concatenate(layer: Layer) -> Operand:
    layer.follow_layout(*layer.indices)
    parts = [layer.real(index) for index in layer.indices if 0 not in layer.input(index).sizes]
    return layer.add("Concat", *parts, axis=layer.axis(layer.option("axis"), layer.output.rank))


@translates("PACK")
def pack(layer: Layer) -> Operand:
    axis = layer.axis(layer.option("axis"), layer.input(0).rank + 1)
    parts = [layer.add("Unsqueeze", layer.moved(index), integers([axis])) for index in layer.indices]
    return layer.add("Concat", *parts, axis=axis)


@translates("UNPACK")
def unpack(layer: Layer) -> list[Operand]:
    source = layer.moved(0)
    count = len(layer.operator.outputs)
    return [layer.add("Gather", source, integers(index), axis=layer.option("axis")) for index in range(count)]


@translates("SPLIT")
def split_evenly(layer: Layer) -> list[Operand]:
    layer.follow_layout(1)
    axis = layer.axis(layer.numbers(0)[0], layer.input(1).rank)
    count = len(layer.operator.outputs)
    return layer.graph.add_several("Split", count, layer.moved(1), axis=axis, num_outputs=count)


@translates("SPLIT_V")
def split(layer: Layer) -> list[Operand]:
    """One size may be -1, for the rest. The parts after that one are counted from the end."""
    layer.follow_layout(0)
    axis = integers([layer.axis(layer.numbers(2)[0], layer.input(0).rank)])
    sizes = layer.numbers(1)
    cuts = [
        -sum(sizes[index:]) or END if -1 in sizes[:index] else sum(sizes[:index]) for index in range(len(sizes) + 1)
    ]
    source = layer.moved(0)
    return [layer.add("Slice", source, integers([start]), integers([end]), axis) for start, end in pairwise(cuts)]


def _pads(layer: Layer, index: int) -> Operand:
    """From a row for each axis to all the near sides and then all the far ones."""
    return layer.add("Reshape", layer.add("Transpose", layer.sizes(index)), integers([-1]))


@translates("PAD", "PADV2", "MIRROR_PAD")
def pad(layer: Layer) -> Operand:
    layer.follow_layout(0)
    pads = _pads(layer, 1)
    if layer.is_channels_first:
        pads = layer.add("Gather", pads, integers([*TO_CHANNELS_FIRST, *(axis + 4 for axis in TO_CHANNELS_FIRST)]))
    source = layer.moved(0)
    if layer.kind == "MIRROR_PAD":
        return _mirrored(layer, source, pads)
    if not layer.has(2):
        return layer.add("Pad", source, pads)
    fill = layer.constant(2).reshape(())
    if quantization := layer.output.quantization:
        fill = quantization.dequantize(fill)
    return layer.add("Pad", source, pads, fill.astype(real_type(layer.output)))


def _mirrored(layer: Layer, source: Operand, pads: Operand) -> Operand:
    if not layer.option("mode"):
        return layer.add("Pad", source, pads, mode="reflect")
    # ONNX has no mode that repeats the edge.
    for axis, (before, after) in enumerate(layer.constant(1).tolist()):
        if before or after:
            positions = np.pad(np.arange(layer.input(0).shape[axis]), (before, after), "symmetric")
            source = layer.add("Gather", source, integers(positions), axis=layer.axis(axis, layer.output.rank))
            layer.require_fixed(0, [axis])
    return source


@translates("DEPTH_TO_SPACE", "SPACE_TO_DEPTH")
def blocks_in_depth(layer: Layer) -> Operand:
    layer.is_channels_first = True
    op = "DepthToSpace" if layer.kind == "DEPTH_TO_SPACE" else "SpaceToDepth"
    return layer.add(op, layer.moved(0), blocksize=layer.option("blockSize"))


@translates("SPACE_TO_BATCH_ND")
def space_to_batch(layer: Layer) -> Operand:
    """Converters write a dilated convolution between this and its inverse."""
    blocks = layer.numbers(1)
    count = len(blocks)
    layer.require_fixed(0, range(1, layer.input(0).rank))
    padded = layer.add("Pad", layer.moved(0), _pads(layer, 2), None, integers(range(1, count + 1)))
    sizes = (integers(layer.input(0).shape[1 : count + 1]) + layer.constant(2).sum(axis=1)) // blocks
    rest = layer.input(0).shape[count + 1 :]
    parted = layer.add("Reshape", padded, integers([-1, *np.column_stack([sizes, blocks]).ravel(), *rest]))
    last = 2 * count + 1
    order = [*range(2, last, 2), 0, *range(1, last, 2), *range(last, last + len(rest))]
    return layer.add("Reshape", layer.add("Transpose", parted, perm=order), integers([-1, *sizes, *rest]))


@translates("BATCH_TO_SPACE_ND")
def batch_to_space(layer: Layer) -> Operand:
    blocks = layer.numbers(1)
    count = len(blocks)
    layer.require_fixed(0, range(1, layer.input(0).rank))
    sizes = integers(layer.input(0).shape[1 : count + 1])
    rest = layer.input(0).shape[count + 1 :]
    parted = layer.add("Reshape", layer.moved(0), integers([*blocks, -1, *sizes, *rest]))
    last = 2 * count + 1
    order = [count, *(axis for block in range(count) for axis in (count + 1 + block, block))]
    joined = layer.add("Transpose", parted, perm=[*order, *range(last, last + len(rest))])
    whole = layer.add("Reshape", joined, integers([-1, *(sizes * blocks), *rest]))
    before, after = integers(layer.constant(2)).T
    return layer.add("Slice", whole, before, sizes * blocks - after, integers(range(1, count + 1)))
