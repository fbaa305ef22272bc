"""The inputs and outputs of a program."""

from dataclasses import replace
from typing import cast

import numpy as np

from qonnx_tools.errors import QonnxError
from qonnx_tools.fixedpoint import SIGNED_BYTES, Array, Encoding
from qonnx_tools.graph import Value, shape_of
from qonnx_tools.graph.interface import Interface
from qonnx_tools.lower.input_forms import interleaved_axis, with_samples
from qonnx_tools.lower.port_tables import with_coded_tables
from qonnx_tools.lower.rings import use_rings
from qonnx_tools.lower.state import move_to_state, state_values, write_state
from qonnx_tools.ops.embedding import index_encoding
from qonnx_tools.ops.lowering import FloatInput, Lowering, Mapped, RefusalError, Scaled, Stored, View, compress
from qonnx_tools.ops.lowering.floats import mapped
from qonnx_tools.ops.lowering.provenance import Grid
from qonnx_tools.ops.lowering.sources import UNBOUNDED
from qonnx_tools.ops.lowering.whole import FLAG, INT32
from qonnx_tools.ops.operator import is_float
from qonnx_tools.ops.quantizers import integer_encoding
from qonnx_tools.ops.whole_inputs import read_as_whole
from qonnx_tools.program import Buffer, Float, MemorySpace, Port, Program, Tensor
from qonnx_tools.program.formula import equal, where
from qonnx_tools.program.optimize.signs import store_unsigned


def bind_input(value: Value, lowering: Lowering, as_floats: bool) -> None:
    """With `as_floats`, a float input is stored as it is. Else its first quantizer says how."""
    order = _stored_order(value, lowering)
    _bind_stored(value, tuple(shape_of(value)[axis] for axis in order), lowering, as_floats)
    lowering.bind(value, lowering.view(value).untranspose(order))


def _stored_order(value: Value, lowering: Lowering) -> list[int]:
    """The input's axes, from the slowest in memory to the fastest."""
    last = interleaved_axis(lowering.model.metadata, value)
    return sorted(range(len(shape_of(value))), key=lambda axis: axis == last)


def _bind_stored(value: Value, shape: tuple[int, ...], lowering: Lowering, as_floats: bool) -> None:
    if np.dtype(value.dtype).name in ("int8", "uint8", "int16", "uint16"):
        _bind_codes(value, shape, integer_encoding(value), lowering)
    elif read_as_whole(lowering.model, value):
        _bind_codes(value, shape, index_encoding(value) or INT32, lowering)
        lowering.ports[value.name] = replace(lowering.ports[value.name], truncates=True)
    elif is_float(value) and as_floats:
        lowering.ports[value.name] = Port(value.name, Tensor.new(value.name, shape, Float()))
        lowering.bind(value, View.of(Stored(lowering.ports[value.name].tensor)))
    elif is_float(value):
        lowering.bind(value, View.of(FloatInput(value.name, shape, np.ones(()), np.zeros(()))))
    elif np.dtype(value.dtype).kind in "iu":
        _bind_codes(value, shape, index_encoding(value) or integer_encoding(value), lowering)
    elif np.dtype(value.dtype).kind == "b":
        _bind_flags(value, shape, lowering)
    else:
        kind = np.dtype(value.dtype)
        raise QonnxError(f'the input "{value.name}" has the type {kind}. Use float, bool or an integer type.')


def _bind_flags(value: Value, shape: tuple[int, ...], lowering: Lowering) -> None:
    """Firmware may write any byte, and all but zero are true."""
    _bind_codes(value, shape, FLAG, lowering)
    any_byte = replace(lowering.ports[value.name].tensor, type=Encoding.of(1.0, 0, np.uint8))
    lowering.bind(value, View.of(Mapped(any_byte, np.arange(256) != 0)))


def _bind_codes(value: Value, shape: tuple[int, ...], encoding: Encoding, lowering: Lowering) -> None:
    tensor = Tensor.new(value.name, shape, encoding)
    lowering.ports[value.name] = Port(value.name, tensor, is_integer=True)
    lowering.bind(value, View.of(Stored(tensor)))
    lowering.provenance.start(lowering.view(value), value.name)


def program_of(lowering: Lowering) -> Program:
    """Ends the lowering of a model. State is no port, unless the model has no other output."""
    model = lowering.model
    pairs = state_values(model)
    held = {pair.input.name for pair in pairs}
    fed = {pair.output.name for pair in pairs}
    changing = {port.tensor.buffer for name, port in lowering.ports.items() if name in held}
    shown = [value for value in model.outputs if value.name not in fed] or model.outputs
    following = {pair.input.name: lowering.view(pair.output) for pair in pairs}
    outputs = _output_ports(shown, changing, following, lowering)
    outputs = _with_empty_outputs(outputs, model.interface)
    write_state(pairs, lowering)
    inputs = tuple(_input_port(value, following, lowering) for value in model.inputs if value.name not in held)
    if not inputs:
        raise QonnxError(f'the output "{outputs[0].name}" depends on no input, so there is nothing for C to compute.')
    inputs = tuple(with_coded_tables(port, is_input=True) for port in inputs)
    outputs = tuple(with_coded_tables(port, is_input=False) for port in outputs)
    program = Program(inputs, outputs, tuple(lowering.steps))
    return use_rings(move_to_state(program, pairs, lowering))


def with_byte_inputs(program: Program) -> Program:
    """A float input whose int8 codes stand for just 0 to 255 is stored as those numbers."""
    for index, port in enumerate(program.inputs):
        if port.tensor.type == SIGNED_BYTES and not port.is_integer and not port.is_scaled:
            program = store_unsigned(program, program.inputs[index])
    return program


def _with_empty_outputs(ports: tuple[Port, ...], interface: Interface) -> tuple[Port, ...]:
    """They hold nothing, but later outputs keep their numbers."""
    outputs = list(ports)
    for name, kind in interface.empty_outputs.items():
        if name not in interface.empty_state.values():
            port = Port(name, Tensor.new(name, cast(tuple[int, ...], kind.shape), Encoding.of(1.0, 0, np.int8)))
            outputs.insert(interface.place_of(name, [each.name for each in outputs]), port)
    return tuple(outputs)


def _input_port(value: Value, following: dict[str, View], lowering: Lowering) -> Port:
    metadata = lowering.model.metadata
    shape = tuple(shape_of(value)[axis] for axis in _stored_order(value, lowering))
    unread = Port(value.name, Tensor.new(value.name, shape, Encoding.of(1.0, 0, np.int8)))
    port = replace(lowering.ports.get(value.name, unread), interleaved_axis=interleaved_axis(metadata, value))
    return _with_real_scale(with_samples(port, metadata), lowering.provenance.input_grids(value.name, following))


def _output_ports(
    values: list[Value], state: set[Buffer], following: dict[str, View], lowering: Lowering
) -> tuple[Port, ...]:
    ports = []
    for value in values:
        lowering.name = value.name
        grids = lowering.provenance.output_grids(lowering.view(value), following)
        try:
            ports.append(_with_real_scale(_output_port(value, state, lowering), grids))
        except RefusalError as refusal:
            raise QonnxError(f'the output "{value.name}": {refusal}.') from refusal
    return tuple(ports)


def _output_port(value: Value, state: set[Buffer], lowering: Lowering) -> Port:
    view = lowering.view(value)
    gain = np.ones((), np.float32)
    offset = np.zeros((), np.float32)
    line = view.source.as_line() if isinstance(view.source, Mapped) else view.source
    if is_float(value) and isinstance(line, Scaled) and line.limits == UNBOUNDED:
        # The conversion to float takes over a last scale and shift, which then cost no op.
        gain = _as_shown(line.gain, line, view)
        offset = _as_shown(line.offset, line, view)
        view = view.with_source(Stored(line.tensor))
    elif not is_float(value):
        view = View.of(Stored(lowering.held_as(view, integer_encoding(value))))
    if view.has_floats:
        view = _with_one_nan(lowering.held(view), lowering)
    tensor = (
        lowering.floats(view) if is_float(value) and view.is_constant and lowering.in_float else lowering.held(view)
    )
    if tensor.buffer.space is not MemorySpace.ARENA or tensor.buffer in state:
        tensor = Tensor.new(value.name, view.shape, tensor.type)
        lowering.write(view, tensor)
    return Port(value.name, tensor, is_integer=not is_float(value), gain=gain, offset=offset)


def _with_one_nan(floats: Tensor, lowering: Lowering) -> View:
    """Processors differ in the bits of the NaN that they make. The cost goes to the step that gave the floats."""
    lowering.name = floats.buffer.name
    return mapped(lowering, lambda x: where(equal(x, x), x, np.nan), View.of(Stored(floats)))


def _as_shown(array: Array, source: Scaled, view: View) -> Array:
    return compress(np.broadcast_to(array, source.layout).ravel()[view.index]).astype(np.float32)


def _with_real_scale(port: Port, grids: set[Grid]) -> Port:
    """An integer port's codes mean what their quantizer says, and firmware needs that scale and zero point."""
    if not port.is_integer or not grids:
        return port
    if len(grids) > 1:
        return replace(port, has_several_scales=True)
    (grid,) = grids
    encoding = replace(port.tensor.encoding, scale=grid.scale, zero_point=grid.zero_point)
    return replace(port, tensor=replace(port.tensor, type=encoding))
