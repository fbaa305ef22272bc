"""Running an export beside its source. Exporters can write a wrong model and raise nothing."""

import re
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import onnx

from qonnx_tools.errors import QonnxError
from qonnx_tools.fixedpoint import Array
from qonnx_tools.frontends.exported import describe_exported
from qonnx_tools.frontends.frameworks import NO_LAYERS, REPLACE_LAYER, Layers, explained
from qonnx_tools.frontends.rewriter import Rewriter
from qonnx_tools.frontends.usage import Usage
from qonnx_tools.graph import Session
from qonnx_tools.graph.reader import all_graphs, declared_dtype
from qonnx_tools.graph.state import recorded_state

Step = list[Array]
"""The inputs, or the outputs, of one call, in graph order and without state."""
Source = Callable[[Sequence[Step]], list[Step]]
"""Runs the user's model on consecutive calls, from the state that it starts in."""

_RANGES = ((-2, 2), (0, 1), (0, 255))
"""The range that a model was trained on is unknown, and far from it many models give a constant."""
_INDEX_RANGES = ((0, 2), (1, 2), (0, 1))
_PARTIAL_FUNCTIONS = ("Acos", "Acosh", "Asin", "Atanh", "Log", "Pow", "Sqrt")

_FLOAT_TOLERANCE = 2e-3
"""Of an output's largest value."""
_QUANTIZED_TOLERANCE = 5e-2
"""After quantization-aware training, a value that lies between two steps may be rounded either way."""
_SHAKE = 2e-6
"""Of an input's largest value."""
_SHAKE_MARGIN = 4
_ABSOLUTE_TOLERANCE = 1e-6
"""For an output that is zero throughout."""
_DYNAMIC_SIZE = 128
"""For a dynamic axis other than the batch."""
_DYNAMIC_SIGNAL_SIZE = 16000
"""Likewise for a model that cuts a signal into frames, of which the other size would hold none."""
_TRANSFORMS = ("DFT", "STFT")
NO_NOISE = (
    "If it is meant for training, call it with training=False, as the export of a .keras file does for each layer."
    " If an input such as keep_prob turns it off, fix that under `constants:`. Otherwise make the numbers an input."
)


def _dynamic_size_for(proto: onnx.ModelProto) -> int:
    nodes = proto.graph.node
    kernels = [size for node in nodes for each in node.attribute if each.name == "kernel_shape" for size in each.ints]
    has_frames = max(kernels, default=0) > _DYNAMIC_SIZE or any(node.op_type in _TRANSFORMS for node in nodes)
    has_one_axis = all(
        sum(not size.dim_value for size in each.type.tensor_type.shape.dim[1:]) <= 1 for each in proto.graph.input
    )
    return _DYNAMIC_SIGNAL_SIZE if has_frames and has_one_axis else _DYNAMIC_SIZE


def probes(
    shapes: Sequence[Sequence[int | None]],
    dtypes: Sequence[np.typing.DTypeLike],
    dynamic_size: int = _DYNAMIC_SIZE,
    may_be_indices: bool = False,
) -> list[Step]:
    """Seeded inputs. Integers that may be indices into a table stay 0 or 1, and so do floats that may be."""
    random = np.random.default_rng(0)

    def probe(shape: Sequence[int | None], dtype: np.dtype[np.generic], low: int, high: int) -> Array:
        batch = [size or 1 for size in shape[:1]]
        sizes = batch + [size or dynamic_size for size in shape[1:]]
        if may_be_indices:
            return random.integers(low, high, sizes).astype(dtype)
        if dtype.kind == "f":
            return random.uniform(low, high, sizes).astype(dtype)
        levels = 256 if dtype.name in ("int8", "uint8", "int16") else 2
        return random.integers(0, levels, sizes).astype(dtype)

    return [
        [probe(shape, np.dtype(dtype), low, high) for shape, dtype in zip(shapes, dtypes, strict=True)]
        for low, high in (_INDEX_RANGES if may_be_indices else _RANGES)
    ]


def probe_sets(
    shapes: Sequence[Sequence[int | None]], dtypes: Sequence[np.typing.DTypeLike], dynamic_size: int = _DYNAMIC_SIZE
) -> list[list[Step]]:
    """Probes for a model that takes any values, and then for one that takes indices."""
    return [probes(shapes, dtypes, dynamic_size, may_be_indices) for may_be_indices in (False, True)]


def probes_for(proto: onnx.ModelProto, usage: Usage) -> list[list[Step]]:
    """In the shapes and types that an export declares."""
    names = _fed_inputs(proto)
    inputs = [value for value in proto.graph.input if value.name in names]
    shapes = []
    for value in inputs:
        declared = [size.dim_value for size in value.type.tensor_type.shape.dim]
        stated = usage.shapes.get(value.name, declared)
        fits = len(stated) == len(declared)  # If not, that is refused when the model is loaded.
        shapes.append([size or other for size, other in zip(declared, stated, strict=True)] if fits else declared)
    return probe_sets(shapes, [declared_dtype(value) for value in inputs], _dynamic_size_for(proto))


def check_export(
    proto: onnx.ModelProto,
    source: Source,
    made_up: Sequence[Sequence[Step]],
    usage: Usage,
    place: str,
    layers: Layers = NO_LAYERS,
) -> None:
    """On the user's data. Without any, on those of the `made_up` steps that the model can take."""
    names = _fed_inputs(proto)
    feeds, _, constants = usage.read_data(proto)

    def overridden(step: Step, given: Mapping[str, Array]) -> Step:
        return [given.get(name, array) for name, array in zip(names, step, strict=True)]

    made_up = [[overridden(step, constants) for step in steps] for steps in made_up]
    # The data has nothing for inputs that no output depends on, nor for those that the config calls state.
    steps = [overridden(made_up[-1][-1], feed) for feed in feeds]
    is_varied = any(not all(map(np.array_equal, step, steps[0])) for step in steps)
    if not is_varied:
        steps += _possible(proto, source, made_up)
    remedy = "Check that the data is what the model was trained on."
    if not feeds:
        remedy = "Give calibration data, so that the export is checked on that."
    with explained(place, f"cannot be run on {'the calibration data' if feeds else 'made-up inputs'}", remedy, layers):
        steps = steps or list(made_up[0])
        wanted = source(steps)
    try:
        confirm_export(proto, steps, wanted, place)
    except QonnxError as error:
        if drawn := _random_nodes(proto):
            raise QonnxError(f"{place}: {describe_exported(drawn[0])} draws random numbers. {NO_NOISE}") from error
        shaken = _shaken(steps)
        if not _takes(source, *shaken):
            raise
        confirm_export(proto, steps, wanted, place, source(shaken))


def _takes(source: Source, *steps: Step) -> bool:
    try:
        source(steps)
    except Exception:  # Each framework has its own errors for an index that is out of range.
        return False
    return True


def _possible(proto: onnx.ModelProto, source: Source, made_up: Sequence[Sequence[Step]]) -> list[Step]:
    """Later sets of steps come in where the source refuses some of an earlier one."""
    steps: list[Step] = []
    for candidates in made_up:
        taken = [step for step in candidates if _takes(source, step)]
        steps += taken
        if len(taken) == len(candidates):
            break
    return _within_domains(proto, steps) or steps


def _within_domains(proto: onnx.ModelProto, steps: Sequence[Step]) -> list[Step]:
    """Less those that lead to the logarithm of a negative number, or the like. Runtimes differ in where NaN goes."""
    results = [node.output[0] for node in proto.graph.node if node.op_type in _PARTIAL_FUNCTIONS]
    if not results:
        return list(steps)
    names = _fed_inputs(proto)
    try:
        session = Session(proto, results)
        values = [session.run(dict(zip(names, step, strict=True)) | _zero_state(proto)) for step in steps]
    except QonnxError:  # The comparison reports it.
        return list(steps)
    return [step for step, got in zip(steps, values, strict=True) if not any(np.isnan(x).any() for x in got.values())]


def _shaken(steps: Sequence[Step]) -> list[Step]:
    """Moved by a few roundings. Whole numbers stay, as they may be indices."""
    random = np.random.default_rng(0)

    def shake(array: Array) -> Array:
        if array.dtype.kind != "f" or (array == np.rint(array)).all():
            return array
        return np.asarray(array + random.normal(size=array.shape) * np.abs(array).max() * _SHAKE, array.dtype)

    return [[shake(array) for array in step] for step in steps]


def run_export(proto: onnx.ModelProto, steps: Sequence[Step], place: str) -> list[Step]:
    """The outputs of consecutive calls, with state carried from zero."""
    pairs = recorded_state(proto)
    state = _zero_state(proto)
    names = _fed_inputs(proto)
    results = []
    try:
        session = Session(_with_exact_transforms(proto))
        for step in steps:
            outputs = session.run(dict(zip(names, step, strict=True)) | state)
            state = {name: outputs[output] for name, output in pairs.items()}
            results.append([outputs[value.name] for value in proto.graph.output if value.name not in pairs.values()])
    except QonnxError as error:
        raise QonnxError(f"{place}: {_faulty_part(proto, str(error))}. {REPLACE_LAYER}") from error
    return results


def _faulty_part(proto: onnx.ModelProto, complaint: str) -> str:
    """onnxruntime's complaint is about nodes that the user never saw, so only the name in it is of use."""
    words = set(re.findall(r"[\w./-]+", complaint))
    nodes = [node for graph in all_graphs(proto.graph) for node in graph.node if node.name in words]
    if not nodes:
        return "the exporter writes invalid ONNX for one of its layers"
    return f"the exporter writes invalid ONNX for {describe_exported(max(nodes, key=lambda node: len(node.name)))}"


def _fed_inputs(proto: onnx.ModelProto) -> list[str]:
    state = recorded_state(proto)
    return [value.name for value in proto.graph.input if value.name not in state]


def _zero_state(proto: onnx.ModelProto) -> dict[str, Array]:
    state = recorded_state(proto)
    return {value.name: _zeros(value) for value in proto.graph.input if value.name in state}


def confirm_export(
    proto: onnx.ModelProto, steps: Sequence[Step], wanted: Sequence[Step], place: str, nearby: Sequence[Step] = ()
) -> None:
    """Stop unless an export gives the source's outputs, to rounding.

    `nearby` are the source's outputs for almost the same inputs. Where they differ, rounding explains a difference.
    """
    got = run_export(proto, steps, place)
    is_quantized = any(node.op_type == "QuantizeLinear" for node in proto.graph.node)
    tolerance = _QUANTIZED_TOLERANCE if is_quantized else _FLOAT_TOLERANCE
    for index, value in enumerate(proto.graph.output[: len(wanted[0])]):
        if not any(np.isfinite(step[index]).any() for step in wanted):
            raise QonnxError(f'{place}: the output "{value.name}" is NaN for every input tried. Check the weights.')
        for source, export, near in (
            [each[index] for each in steps] for steps in zip(wanted, got, nearby or wanted, strict=True)
        ):
            if source.shape != export.shape:
                raise mismatch(place, value.name, f"has the shape {list(export.shape)}, not {list(source.shape)}")
            defined = np.isfinite(source)
            expected = source[defined].astype(np.float64)
            error = np.abs(export[defined] - expected).max(initial=0)
            peak = np.abs(expected).max(initial=0)
            moved = np.abs(near[defined] - expected) if near.shape == source.shape else np.zeros(0)
            rounding = _SHAKE_MARGIN * moved[np.isfinite(moved)].max(initial=0)
            if not error <= tolerance * peak + rounding + _ABSOLUTE_TOLERANCE:
                raise mismatch(place, value.name, f"is off by {error:.3g}, where values reach {peak:.3g}")


def _random_nodes(proto: onnx.ModelProto) -> list[onnx.NodeProto]:
    nodes = [node for graph in all_graphs(proto.graph) for node in graph.node]
    return [node for node in nodes if node.op_type.startswith(("Random", "Multinomial", "Bernoulli"))]


def mismatch(place: str, output: str, difference: str) -> QonnxError:
    return QonnxError(
        f'{place}: its ONNX export does not compute the same: the output "{output}" {difference}. '
        "Look for layers that are random or keep state of their own, and for custom ones."
    )


def _with_exact_transforms(proto: onnx.ModelProto) -> onnx.ModelProto:
    """In float32, onnxruntime's transforms of sizes such as 400 keep five digits: too few for the log of a weak bin."""
    if not any(node.op_type in _TRANSFORMS for node in proto.graph.node):
        return proto
    exact = onnx.ModelProto()
    exact.CopyFrom(proto)
    graph = Rewriter(exact)
    for node in graph.nodes():
        if node.op_type in _TRANSFORMS:
            floats = (0, 2) if node.op_type == "STFT" else (0,)  # The signal, and STFT's window.
            operands = [
                graph.add("Cast", name, to=onnx.TensorProto.DOUBLE) if name and index in floats else name
                for index, name in enumerate(node.input)
            ]
            graph.replace(graph.add("CastLike", graph.add_like(*operands)[0], node.input[0]))
    graph.finish()
    return exact


def _zeros(value: onnx.ValueInfoProto) -> Array:
    tensor = value.type.tensor_type
    shape = [size.dim_value for size in tensor.shape.dim]
    return np.zeros(shape, onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type))
