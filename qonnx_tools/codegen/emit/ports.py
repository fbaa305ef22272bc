"""What the templates say of each input and output, and the functions that convert them."""

from typing import Any

import numpy as np

from qonnx_tools.codegen.emit.setters import Walk, integer_setters
from qonnx_tools.codegen.emit.unit import TranslationUnit, c_type, comment_text, float_literal
from qonnx_tools.codegen.portable.expressions import plus
from qonnx_tools.fixedpoint import Array, Encoding
from qonnx_tools.program import Port, Program
from qonnx_tools.program.scaling import ChannelScales, input_scaling, output_scaling


def port_values(name: str, program: Program) -> dict[str, Any]:
    conversions = TranslationUnit(name)
    setters = {port: integer_setters(port) for port in program.inputs}
    return {
        "inputs": [_port(port, input_scaling(port), conversions) | {"setters": setters[port]} for port in setters],
        "outputs": [_port(port, output_scaling(port), conversions) for port in program.outputs],
        "truncation_output": program.truncation_output,
        "rounds_inputs": not all(port.tensor.is_float for port in program.inputs),
        "has_lines": any(setter.kind == "Lines" for own in setters.values() for setter in own),
        "conversion_tables": conversions.constants,
    }


def _port(port: Port, scaling: Encoding | ChannelScales | None, unit: TranslationUnit) -> dict[str, Any]:
    tensor = port.tensor
    walk = Walk.of(port, False, port.gain.shape, port.offset.shape)
    loops = walk.loops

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
        "walk": walk,
        "is_interleaved": port.interleaved_axis is not None,
        "onnx_shape": port.shape,
        "gain": element("gain", port.gain, port.gain_encoding) if port.is_scaled else None,
        "offset": element("offset", port.offset, port.offset_encoding) if port.is_scaled else None,
        "has_coded_offset": bool(port.offset_encoding),
    }
