"""The large tables by which `net_set_input` and `net_get_output` scale and shift, as codes in place of floats."""

from dataclasses import replace

import numpy as np

from qonnx_tools.fixedpoint import Array, Encoding
from qonnx_tools.ops.lowering.constant_tables import LARGE_TABLE, exact_byte_encoding, halfword_encoding
from qonnx_tools.ops.lowering.requantize import table_tolerance
from qonnx_tools.program import Port


def with_coded_tables(port: Port, is_input: bool) -> Port:
    """Rounds each table to 16 bits where that hardly moves a result, unless 8 bits hold it exactly."""
    if max(port.gain.size, port.offset.size) < LARGE_TABLE:
        return port
    encoding = port.tensor.encoding
    gain = np.abs(port.gain.astype(np.float64))
    allowed = np.asarray(encoding.scale * table_tolerance(encoding) / 2)  # Each table has half.
    max_abs = encoding.reach * encoding.scale
    if is_input:  # The gain multiplies values up to those that saturate.
        gain_error = allowed * gain / (max_abs + np.abs(port.offset))
    else:  # The gain also scales a step.
        allowed = allowed * gain
        gain_error = allowed / max_abs
    gains, gain_encoding = _coded(port.gain, gain_error)
    offsets, offset_encoding = _coded(port.offset, allowed)
    return replace(port, gain=gains, offset=offsets, gain_encoding=gain_encoding, offset_encoding=offset_encoding)


def _coded(table: Array, allowed_error: Array) -> tuple[Array, Encoding | None]:
    if table.size < LARGE_TABLE or not np.isfinite(table).all() or not table.any():
        return table, None
    encoding = exact_byte_encoding(table) or halfword_encoding(table)
    rounded = encoding.dequantize(encoding.quantize(table))
    return (rounded, encoding) if (np.abs(rounded - table) <= allowed_error).all() else (table, None)
