"""What a model takes, and how the shape of an array is read as samples of it."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx

from qonnx_tools.data.samples import Shape
from qonnx_tools.errors import QonnxError, did_you_mean
from qonnx_tools.fixedpoint import Array
from qonnx_tools.graph.dependence import unused_inputs
from qonnx_tools.graph.empty import empty_inputs
from qonnx_tools.graph.missing import recorded_missing
from qonnx_tools.graph.precision import OTHER_FLOATS, working_dtype
from qonnx_tools.graph.reader import metadata_of

Sizes = tuple[int | None, ...]
"""A declared shape, in which None is a dynamic size."""


@dataclass(frozen=True)
class Input:
    name: str
    declared_dtype: np.dtype[Any]
    sizes: Sizes | None
    """None if the model does not even state a rank."""
    is_state: bool = False
    is_unused: bool = False
    """Whether no output depends on it. Data that holds it is then passed over."""
    empty_shape: Shape | None = None
    """If it is declared without elements. Data that has some shows that its 0 stood for a dynamic size."""
    may_be_missing: tuple[int, ...] = ()
    """The columns in which the model expects NaN."""

    @property
    def dtype(self) -> np.dtype[Any]:
        """That of its feeds. Floats are rounded to the declared type, and then held as float32."""
        return working_dtype(self.declared_dtype)

    @property
    def needs_data(self) -> bool:
        return not (self.is_state or self.is_unused or self.empty_shape)

    @property
    def is_one_value(self) -> bool:
        """Whether a sample is, as where a table was exported with an input for each column."""
        return self.sizes is not None and set(self.sizes[:1]) <= {None, 1} and set(self.sizes[1:]) <= {1}

    def without_missing(self, values: Array) -> Array:
        """With zero for each NaN that the model expects. The last axis counts columns."""
        if not self.may_be_missing:
            return values
        is_expected = np.isin(np.arange(values.shape[-1]), self.may_be_missing)
        return np.where(np.isnan(values) & is_expected, 0, values)

    def shape_with_unit_axes(self, shape: Shape) -> Shape | None:
        """That of one feed, if an array of this shape is one but for axes of size 1."""
        sizes = self.sizes or ()
        return _with_unit_axes(shape, (sizes[0] or 1, *sizes[1:]) if sizes else ())

    def sample_shape(self, stored: Shape, place: str, flat_rows: bool = False) -> Shape:
        """The shape of one feed, when an array of the shape `stored` is a whole number of them."""
        if self.sizes is None:
            return (1, *stored[1:])
        if (shape := _fit(stored, self.sizes, flat_rows)) is not None:
            return shape
        raise QonnxError(
            f'{place}: input "{self.name}" takes {show_shape(self.sizes)}, but the data has the shape '
            f"{show_shape(stored)}. {_advice(stored, self.sizes, flat_rows)}"
        )


def model_inputs(
    proto: onnx.ModelProto, shapes: Mapping[str, Sequence[int]], state: set[str], unused: Collection[str] | None = None
) -> list[Input]:
    """By default, the `unused` inputs are those that no output depends on."""
    weights = {tensor.name for tensor in proto.graph.initializer}
    declared = declared_inputs([value for value in proto.graph.input if value.name not in weights], shapes)
    names = [each.name for each in declared]
    if unknown := {*shapes, *state} - set(names):
        name = min(unknown)
        raise QonnxError(f'the model has no input "{name}". {did_you_mean(name, names)}')
    if unused is None:
        unused = unused_inputs(proto.graph, state)
    tensors = {value.name for value in proto.graph.input if value.type.tensor_type.elem_type}
    empty = empty_inputs(proto.graph)
    missing = recorded_missing(metadata_of(proto))
    inputs = []
    for each in declared:
        name = each.name
        if name not in tensors and name not in unused:
            raise QonnxError(f'input "{name}" is not a tensor. Export the model with tensors as its inputs.')
        is_unused = name in unused or 0 in (each.sizes or ())
        empty_shape = None if name in shapes else empty.get(name)
        marked = replace(each, is_state=name in state, is_unused=is_unused, empty_shape=empty_shape)
        inputs.append(replace(marked, may_be_missing=missing.get(name, ())))
    return inputs


def declared_inputs(values: Iterable[onnx.ValueInfoProto], shapes: Mapping[str, Sequence[int]]) -> list[Input]:
    """With their types and sizes alone. `shapes` override those of the file."""
    inputs = []
    for value in values:
        tensor = value.type.tensor_type
        sizes: Sizes | None = None
        if value.name in shapes:
            sizes = tuple(shapes[value.name])
        elif tensor.HasField("shape"):
            sizes = tuple(size.dim_value if size.dim_value > 0 else None for size in tensor.shape.dim)
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type) if tensor.elem_type else np.dtype(object)
        inputs.append(Input(value.name, dtype, sizes))
    return inputs


def output_sizes(proto: onnx.ModelProto, state_outputs: Collection[str]) -> list[int | None]:
    """How many floats each output has for a sample. None for one that gives integers, or does not state its shape."""
    sizes = []
    for tensor in (value.type.tensor_type for value in proto.graph.output if value.name not in state_outputs):
        is_float = tensor.elem_type in (onnx.TensorProto.FLOAT, *OTHER_FLOATS)
        stated = [size.dim_value for size in tensor.shape.dim]
        is_known = tensor.HasField("shape") and all(size > 0 for size in stated[1:])
        sizes.append(math.prod(max(size, 1) for size in stated) if is_float and is_known else None)
    return sizes


def column_inputs(inputs: Sequence[Input]) -> list[Input]:
    """If the model has an input for each column of a table, those that need data. Else none."""
    columns = [wanted for wanted in inputs if not wanted.is_state]
    fed = [wanted for wanted in columns if wanted.needs_data]
    return fed if len(columns) > 1 and all(wanted.is_one_value for wanted in fed) else []


def only_input(inputs: Sequence[Input], place: str) -> Input:
    first, *others = (wanted for wanted in inputs if wanted.needs_data)
    if others:
        raise QonnxError(f"{place}: can feed one input, but the model has {len(others) + 1}. Use an .npz file.")
    return first


def show_shape(sizes: Sequence[int | None]) -> str:
    return f"[{', '.join('?' if size is None else str(size) for size in sizes)}]"


def _fit(stored: Shape, sizes: Sizes, flat_rows: bool) -> Shape | None:
    """The plain readings come first, as the lenient ones could take them for something else."""
    single = (sizes[0] or 1, *sizes[1:]) if sizes else ()
    # Batches laid end to end.
    if single and _matches(stored[1:], sizes[1:]) and stored and stored[0] % (single[0] or 1) == 0:
        return (sizes[0] or 1, *stored[1:])
    # A stack of whole feeds.
    if _matches(stored[1:], sizes):
        return stored[1:]
    # One sample without its batch axis.
    if single[:1] == (1,) and _matches(stored, sizes[1:]):
        return (1, *stored)
    for sample in (stored[1:], stored):
        if (shape := _with_unit_axes(sample, single)) is not None:
            return shape
    return _unflattened(stored[-1], single) if flat_rows else None


def _matches(shape: Shape, sizes: Sizes) -> bool:
    return len(shape) == len(sizes) and all(size in (None, given) for given, size in zip(shape, sizes, strict=True))


def _with_unit_axes(shape: Shape, sizes: Sizes) -> Shape | None:
    """Axes of size 1 can come, go and move without changing the order of the values."""
    given = tuple(size for size in shape if size != 1)
    if not _matches(given, tuple(size for size in sizes if size != 1)):
        return None
    remaining = iter(given)
    return tuple(1 if size == 1 else next(remaining) for size in sizes)


def _unflattened(width: int, sizes: Sizes) -> Shape | None:
    free, rest = divmod(width, math.prod(size or 1 for size in sizes))
    if rest or sizes.count(None) > 1 or (None not in sizes and free != 1):
        return None
    return tuple(size or free for size in sizes)


def _advice(stored: Shape, sizes: Sizes, flat_rows: bool) -> str:
    if order := _transposition(stored[1:], sizes[1:]):
        return f"The layout looks transposed: save array.transpose{(0, *(axis + 1 for axis in order))} instead."
    if order := _transposition(stored, sizes[1:]):
        return f"The layout looks transposed: save array.transpose{order} instead."
    if _is_long_recording(stored, sizes):
        return 'If it is one long recording, it can be cut into windows with "hop".'
    if flat_rows:
        return 'A row is one sample, or the file is. Name a column with "labels" or "targets", or choose "columns".'
    return "Axis 0 should count samples, and the other axes match the input."


def _is_long_recording(stored: Shape, sizes: Sizes) -> bool:
    """Whether it has the input's axes, and is several times as long along its first."""
    rows, *row = [size for size in stored if size != 1] or [1]
    axes = [size for size in sizes[1:] if size != 1]
    return any(size and rows >= 2 * size and axes[:axis] + axes[axis + 1 :] == row for axis, size in enumerate(axes))


def _transposition(shape: Shape, sizes: Sizes) -> Shape | None:
    """An order of the axes that would fit, trying channels first and last before the rest."""
    axes = tuple(range(len(shape)))
    last_to_front = axes[-1:] + axes[:-1]
    first_to_back = axes[1:] + axes[:1]
    first_two_swapped = axes[1::-1] + axes[2:]
    for order in (last_to_front, first_to_back, axes[::-1], first_two_swapped):
        if _matches(tuple(shape[axis] for axis in order), sizes):
            return order
    return None
