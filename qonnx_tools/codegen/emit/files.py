"""The header and the source file that firmware gets."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any

import numpy as np

from qonnx_tools.codegen.build import Build, state_bytes, state_offsets
from qonnx_tools.codegen.emit.body import Body
from qonnx_tools.codegen.emit.unit import (
    TranslationUnit,
    c_type,
    comment_text,
    float_literal,
    initializer,
    render,
    string_literal,
)
from qonnx_tools.codegen.portable.expressions import ROUND_TO_EVEN, Loops, plus
from qonnx_tools.fixedpoint import Array, Encoding
from qonnx_tools.program import Buffer, Port, all_ops
from qonnx_tools.program.cadence import Cadence
from qonnx_tools.program.scaling import ChannelScales, input_scaling, output_scaling


@dataclass(frozen=True)
class Generated:
    name: str
    header: str
    source: str
    builds: tuple[Build, ...]
    """The core's build, then the portable one that `NAME_PORTABLE` selects, unless they are the same."""
    cadence: Cadence | None = None
    """If the model takes a frame a call."""


def generate(name: str, *builds: Build, cadence: Cadence | None = None, classes: Sequence[str] = ()) -> Generated:
    """`name` is a C identifier. Takes the core's build and, optionally, a portable one of the same program."""
    program = builds[0].program
    conversions = TranslationUnit(name)
    values = {
        "name": name,
        "NAME": name.upper(),
        "core": builds[0].core,
        "cadence": cadence,
        "classes": list(map(string_literal, classes)),
        "variants": [_variant(name, build) for build in builds],
        "inputs": [_port(port, input_scaling(port), conversions) for port in program.inputs],
        "outputs": [_port(port, output_scaling(port), conversions) for port in program.outputs],
        "truncation_output": program.truncation_output,
        "state_bytes": max(state_bytes(build.program) for build in builds),
        "has_floats": any(op.computes_in_float for op, _ in all_ops(program.steps)),
        "rounds_inputs": not all(port.tensor.is_float for port in program.inputs),
        "float_literal": float_literal,
        "initializer": initializer,
        "round_to_even": ROUND_TO_EVEN,
        "conversion_tables": conversions.constants,
    }
    folder = resources.files(__package__) / "templates"
    values["float_arithmetic"] = render((folder / "floats.c.j2").read_text("utf-8"), name=name)
    header, source = (render((folder / file).read_text("utf-8"), **values) + "\n" for file in ("net.h.j2", "net.c.j2"))
    return Generated(name, header, source, builds, cadence)


def _variant(name: str, build: Build) -> dict[str, Any]:
    unit = TranslationUnit(name)
    program = build.program
    body = list(Body(build, unit).lines(program.steps))
    return {
        "arena_bytes": build.arena.size,
        "body": body,
        "layers": [string_literal(op.name) for op, _ in all_ops(program.steps)],
        "resets": [_reset(buffer, offset, unit) for buffer, offset in state_offsets(program).items()],
        "unit": unit,
        "inputs": [build.arena.offsets[port.tensor.buffer] + port.tensor.offset for port in program.inputs],
        "outputs": [build.arena.offsets[port.tensor.buffer] + port.tensor.offset for port in program.outputs],
    }


def _reset(buffer: Buffer, offset: int, unit: TranslationUnit) -> str:
    assert buffer.data is not None
    image = buffer.data.view(np.uint8)
    value = str(image[0])
    if (image != image[0]).any():  # The table has the state's own type, as the order of bytes depends on the core.
        value = f"((const uint8_t *){unit.constant('initial_state', buffer.data)})[i]"
    return f"for (int32_t i = 0; i < {buffer.size}; i++) ((uint8_t *)state)[{offset} + i] = {value};"


def _port(port: Port, scaling: Encoding | ChannelScales | None, unit: TranslationUnit) -> dict[str, Any]:
    tensor = port.tensor
    loops = Loops(tensor.shape, port.gain.shape, port.offset.shape)

    def element(hint: str, array: Array, encoding: Encoding | None) -> str:
        if array.size == 1:
            return float_literal(array.item())
        if encoding:
            code = f"{unit.constant(hint, encoding.quantize(array))}[{loops.index(array.shape)}]"
            return f"((float)({code}{plus(-encoding.zero_point)}) * {float_literal(encoding.scale)})"
        return f"{unit.constant(hint, array.astype(np.float32))}[{loops.index(array.shape)}]"

    return {
        "name": comment_text(port.name),
        "type": c_type(tensor.dtype),
        "tensor": tensor,
        "encoding": scaling if isinstance(scaling, Encoding) else None,
        "channels": scaling if isinstance(scaling, ChannelScales) else None,
        "conversion": None if tensor.is_float else port.conversion,
        "truncates": port.truncates,
        "length": port.length,
        "loops": loops,
        "gain": element("gain", port.gain, port.gain_encoding) if port.is_scaled else None,
        "offset": element("offset", port.offset, port.offset_encoding) if port.is_scaled else None,
        "has_coded_offset": bool(port.offset_encoding),
    }
