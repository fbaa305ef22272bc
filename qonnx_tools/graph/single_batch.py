"""Rewriting a model with a fixed batch for one sample."""

from collections.abc import Iterator, Sequence
from itertools import islice, product
from typing import NamedTuple

from qonnx_tools.errors import QonnxError
from qonnx_tools.graph.batch import is_close
from qonnx_tools.graph.model import Model
from qonnx_tools.graph.nodes import Node, Value, constant_of, input_at, is_op, is_recurrent, readers, shape_of
from qonnx_tools.graph.runtime import Session, noise_for
from qonnx_tools.graph.sample_axes import RESHAPES, MapAxis, MixedSamplesError, SampleAxes

KEPT_BATCH_KEY = "qonnx_tools.kept_batch"
"""Metadata of a file whose first axis was kept above 1, so that a later run keeps it too."""
_MOST_GUESSES = 32
"""Of which axes of the other inputs hold the batch."""


class SingleBatch(NamedTuple):
    model: Model
    batch: int
    """What it was."""
    axes: dict[str, int]
    """For each input and output that had the batch as an axis of its own."""
    has_weights: bool
    """Whether the samples go through a layer. Without one, the first axis may well be something else."""


class FixedBatchError(Exception):
    """The batch has to stay. The text says why."""


def with_single_batch(model: Model, map_axis: MapAxis) -> SingleBatch:
    """The model is left as it is."""
    single = model.copy()
    samples = _trace(single, map_axis)
    for scope, node in single.walk():
        _rewrite_sizes(scope, node, samples)
    for node, index, array in samples.repeated:
        node.inputs[index] = single.constant(array, node.inputs[index].name)
    for value in single.inputs:
        value.shape = _single_shape(value, samples)
    try:
        single.refresh()
        _confirm(model, single, samples)
    except QonnxError as error:
        raise FixedBatchError(f"it does not run on one sample: {str(error).rstrip('.')}") from error

    places = {value.name: (samples.of(value), value.shape) for value in (*single.inputs, *single.outputs)}
    axes = {name: place.axis for name, (place, shape) in places.items() if place and shape[place.axis] == 1}
    has_weights = any(_is_layer(node) and samples.of(node.inputs[0]) for _, node in single.walk())
    return SingleBatch(single, samples.batch, axes, has_weights)


def _is_layer(node: Node) -> bool:
    if is_op(node, "MatMul", "Einsum"):
        return len(node.inputs[-1].shape) == 2
    return is_op(node, "Conv", "ConvTranspose", "Gemm") or is_recurrent(node)


def _trace(model: Model, map_axis: MapAxis) -> SampleAxes:
    first = next((value for value in model.inputs if len(value.shape) > 1), None)
    if first is None:
        raise FixedBatchError("no input has a batch axis")
    is_time_first = any(is_recurrent(node) and node.inputs[0] is first for node in readers(first))
    axis = int(is_time_first)
    batch = first.shape[axis]
    if batch == 1:
        raise FixedBatchError("its first axis is no batch")
    faults = []
    for others in islice(_guesses([value for value in model.inputs if value is not first], batch), _MOST_GUESSES):
        try:
            samples = SampleAxes(model.graph, batch, {first.name: axis, **others}, map_axis)
        except MixedSamplesError as error:
            faults.append(str(error))
            continue
        shared = [value.name for value in model.outputs if not samples.of(value)]
        if not shared:
            return samples
        faults.append(f'the output "{shared[0]}" is not one for each sample')
    raise FixedBatchError(faults[0])


def _guesses(inputs: Sequence[Value], batch: int) -> Iterator[dict[str, int]]:
    """Any axis of that size may hold the samples, as the second does in the state of an LSTM, or none."""
    options = [[*(axis for axis, size in enumerate(value.shape) if size == batch), None] for value in inputs]
    for axes in product(*options):
        yield {value.name: axis for value, axis in zip(inputs, axes, strict=True) if axis is not None}


def _single_shape(value: Value, samples: SampleAxes) -> list[int]:
    shape = list(shape_of(value))
    if place := samples.of(value):
        shape[place.axis] //= samples.batch
    return shape


def _rewrite_sizes(model: Model, node: Node, samples: SampleAxes) -> None:
    """Those that hold the batch."""
    if not node.outputs or not samples.of(node.outputs[0]):
        return
    shape = _single_shape(node.outputs[0], samples)
    name = f"{node.name}_sizes"
    squeezes_all = is_op(node, "Squeeze") and input_at(node, 1) is None
    if is_op(node, "Expand", "Reshape") or squeezes_all:
        if is_op(node, *RESHAPES):
            node.op = "Reshape"
            node.attrs = {}
        node.inputs = [node.inputs[0], model.integers(shape, name)]
    elif is_op(node, "Resize") and constant_of(input_at(node, 3)) is not None:
        node.inputs[3] = model.integers([shape[axis] for axis in node.attrs.get("axes", range(len(shape)))], name)


def _confirm(whole: Model, single: Model, samples: SampleAxes) -> None:
    """The first and the last sample of a random batch must come out alike on their own."""
    feed = noise_for(whole.inputs, seed=0)
    together = Session(whole.to_proto()).run(feed)
    session = Session(single.to_proto())
    for sample in (0, samples.batch - 1):
        own = {
            x.name: place.take(feed[x.name], samples.batch, sample) for x in single.inputs if (place := samples.of(x))
        }
        alone = session.run(feed | own)
        for value in single.outputs:
            place = samples.of(value)
            wanted = place.take(together[value.name], samples.batch, sample) if place else together[value.name]
            if not is_close(alone[value.name], wanted, whole.is_quantized):
                raise FixedBatchError(f'one sample alone gives another "{value.name}"')
