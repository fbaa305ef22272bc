"""Operators that take positions as inputs, which may be computed."""

import numpy as np

from qonnx_tools.frontends.rewriter import Operand, integers
from qonnx_tools.frontends.tflite.codes import real_type
from qonnx_tools.frontends.tflite.flatbuffer import CannotReadError
from qonnx_tools.frontends.tflite.graph import as_array, is_constant
from qonnx_tools.frontends.tflite.layer import FROM_SOURCE, Layer, Result, Stored, translates
from qonnx_tools.frontends.tflite.moves import END


@translates("SLICE")
def window(layer: Layer) -> Operand:
    source = layer.moved(0)
    starts = layer.sizes(1)
    sizes = layer.sizes(2)
    if is_constant(sizes) and not is_constant(starts):
        # Gathering keeps the shape of the result fixed.
        for axis, size in enumerate(as_array(sizes).tolist()):
            if size != layer.input(0).sizes[axis] and size >= 0:
                positions = layer.add("Add", layer.add("Gather", starts, integers(axis)), integers(range(size)))
                source = layer.add("Gather", source, positions, axis=axis)
        if (as_array(sizes) >= 0).all():
            return source
        starts = layer.add("Mul", starts, integers(as_array(sizes) < 0))
    ends = layer.add("Where", layer.add("Less", sizes, integers(0)), integers(END), layer.add("Add", starts, sizes))
    return layer.add("Slice", source, starts, ends)


@translates("STRIDED_SLICE")
def strided_slice(layer: Layer) -> Operand:
    """Each entry of the inputs is one item of a Python subscript, and the masks say of which kind."""
    steps = integers(layer.numbers(3))
    entries = np.arange(len(steps))
    is_open_start, is_open_end, is_ellipsis, is_new, is_index = (
        (layer.option(f"{key}Mask") >> entries) & 1 == 1
        for key in ("begin", "end", "ellipsis", "newAxis", "shrinkAxis")
    )
    is_new &= ~is_ellipsis
    is_range = ~is_new & ~is_ellipsis
    is_index &= is_range
    # An ellipsis stands for all axes that no entry names, so the axes behind it are counted from the end.
    behind = np.cumsum(is_ellipsis) * (layer.input(0).rank - is_range.sum())
    axes = np.cumsum(is_range) - 1 + behind
    remaining_axes = np.cumsum(is_new | (is_range & ~is_index)) - 1 + behind

    starts = layer.sizes(1)
    ends = layer.add("Add", starts, layer.sizes(2)) if layer.option("offset") else layer.sizes(2)
    steps[is_index] = 1
    starts = layer.add("Where", is_open_start, integers(np.where(steps > 0, 0, -1)), starts)
    ends = layer.add("Where", is_open_end, integers(np.where(steps > 0, END, -END)), ends)
    ranges = np.flatnonzero(is_range & ~is_index & ~(is_open_start & is_open_end & (steps == 1)))
    result = layer.moved(0)
    if ranges.size:
        limits = [layer.add("Gather", each, ranges) for each in (starts, ends)]
        result = layer.add("Slice", result, *limits, integers(axes[ranges]), steps[ranges])
    for entry in np.flatnonzero(is_index)[::-1]:
        result = layer.add("Gather", result, layer.add("Gather", starts, integers(entry)), axis=int(axes[entry]))
    return layer.add("Unsqueeze", result, integers(remaining_axes[is_new])) if is_new.any() else result


@translates("GATHER")
def gather(layer: Layer) -> Operand:
    source = layer.input(0)
    axis = layer.axis(layer.option("axis"), source.rank)
    batch_axes = (
        layer.option("batchDims") % layer.input(1).rank if layer.option("batchDims") < 0 else layer.option("batchDims")
    )
    if not batch_axes:
        return layer.add("Gather", layer.moved(0), layer.sizes(1), axis=axis)
    # GatherND takes its axis straight after those of the batch.
    between = range(batch_axes, axis)
    order = [*range(batch_axes), axis, *between, *range(axis + 1, source.rank)]
    positions = layer.add("Unsqueeze", layer.sizes(1), integers([-1]))
    found = layer.add("GatherND", layer.add("Transpose", layer.moved(0), perm=order), positions, batch_dims=batch_axes)
    last = layer.input(1).rank
    after = last + len(between)
    back = [*range(batch_axes), *range(last, after), *range(batch_axes, last), *range(after, layer.output.rank)]
    return layer.add("Transpose", found, perm=back)


@translates("EMBEDDING_LOOKUP")
def embedding(layer: Layer) -> Operand:
    return layer.add("Gather", layer.moved(1), layer.sizes(0))


@translates("GATHER_ND")
def gather_by_coordinates(layer: Layer) -> Operand:
    return layer.add("GatherND", layer.moved(0), layer.sizes(1))


@translates("SCATTER_ND")
def scatter(layer: Layer) -> Operand:
    zeros = layer.add("Expand", np.zeros((), real_type(layer.output)), layer.sizes(2))
    return layer.add("ScatterND", zeros, layer.sizes(0), layer.real(1), reduction="add")


@translates("DYNAMIC_UPDATE_SLICE")
def update_window(layer: Layer) -> Operand:
    """A window that would reach beyond the tensor is moved back into it."""
    whole, part = layer.input(0), layer.input(1)
    layer.require_fixed(0, range(whole.rank))
    layer.require_fixed(1, range(whole.rank))
    slack = integers(whole.shape) - part.shape
    if not slack.any():
        return layer.moved(1)
    # The last axes, which are written whole, need no coordinates.
    count = np.flatnonzero(slack)[-1] + 1
    starts = layer.add("Slice", layer.sizes(2), integers([0]), integers([count]))
    starts = layer.add("Min", layer.add("Max", starts, integers(0)), slack[:count])
    coordinates = layer.add("Add", integers(np.moveaxis(np.indices(part.shape[:count]), 0, -1)), starts)
    return layer.add("ScatterND", layer.moved(0), coordinates, layer.moved(1))


@translates("ONE_HOT")
def one_hot(layer: Layer) -> Operand:
    """ONNX would count a negative index from the end."""
    axis = layer.axis(layer.option("axis"), layer.output.rank)
    classes = integers(range(layer.numbers(1)[0])).reshape(-1, *[1] * (layer.output.rank - 1 - axis))
    is_hot = layer.add("Equal", layer.add("Unsqueeze", layer.sizes(0), integers([axis])), classes)
    return layer.graph.select(is_hot, layer.moved(2), layer.moved(3), real_type(layer.output))


@translates("REVERSE_SEQUENCE")
def reverse_sequence(layer: Layer) -> Operand:
    time_axis, batch_axis = layer.option("seqDim"), layer.option("batchDim")
    if {time_axis, batch_axis} != {0, 1}:
        raise CannotReadError(f"its batch and its steps must be the first two axes. {FROM_SOURCE}")
    return layer.add("ReverseSequence", layer.moved(0), layer.sizes(1), time_axis=time_axis, batch_axis=batch_axis)


@translates("TOPK_V2")
def top(layer: Layer) -> list[Result]:
    count = layer.add("Reshape", layer.sizes(1), integers([1]))
    values, positions = layer.graph.add_several("TopK", 2, layer.moved(0), count)
    return [values, Stored(layer.graph.cast(positions, layer.operator.outputs[1].dtype))]


@translates("WHERE")
def nonzero(layer: Layer) -> Stored:
    return Stored(layer.add("Transpose", layer.add("NonZero", layer.stored(0))))
