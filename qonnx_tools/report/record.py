"""The integers inside a build, for comparing with a board layer by layer."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from qonnx_tools.fixedpoint import Array, signed_bits
from qonnx_tools.program import Op, Program, Simulator, Tensor, all_ops
from qonnx_tools.program.scaling import ChannelScales


@dataclass(frozen=True)
class Format:
    shape: tuple[int, ...]
    type: str
    scale: float
    zero_point: int
    fractional_bits: int | None
    """None unless the scale is a power of two."""

    @classmethod
    def of(cls, tensor: Tensor) -> "Format":
        if tensor.is_float:
            return cls(tensor.shape, tensor.dtype.name, scale=1.0, zero_point=0, fractional_bits=None)
        encoding = tensor.encoding
        mantissa, exponent = math.frexp(encoding.scale)
        is_power_of_two = mantissa == 0.5
        return cls(
            tensor.shape,
            encoding.dtype.name,
            scale=encoding.scale,
            zero_point=encoding.zero_point,
            fractional_bits=1 - exponent if is_power_of_two else None,
        )


@dataclass(frozen=True)
class LayerRecord:
    number: int
    """As the layer hooks of the C give it."""
    name: str
    op: str
    runs: int
    inputs: list[Format]
    output: Format
    multipliers: list[int] | None
    shift: int | None
    """The result is `(accumulator * multiplier + half) >> shift`, plus the zero point."""
    accumulator_bits: int | None


@dataclass(frozen=True)
class OutputRecord:
    """Element `i` is `scales[c] * code + offsets[c]`, where `c` is `i // channel_stride % len(scales)`."""

    number: int
    name: str
    scales: list[float]
    offsets: list[float]
    channel_stride: int


def record_scaled_outputs(program: Program) -> list[OutputRecord]:
    """The outputs that `net_get_output` scales further, so that their last layer's format is not the whole story."""
    records = []
    for number, port in enumerate(program.outputs):
        if port.is_scaled:
            found = ChannelScales.of(port)
            records.append(OutputRecord(number, port.name, found.scales.tolist(), found.offsets.tolist(), found.stride))
    return records


def record_layers(program: Program) -> list[LayerRecord]:
    return [_record(number, op, runs) for number, (op, runs) in enumerate(all_ops(program.steps))]


def _record(number: int, op: Op, runs: int) -> LayerRecord:
    # Ops share these names by convention, and users' own ops may too.
    multipliers = getattr(op, "multipliers", None)
    bound = getattr(op, "bound", None)
    return LayerRecord(
        number=number,
        name=op.name,
        op=type(op).__name__,
        runs=runs,
        inputs=[Format.of(tensor) for tensor in op.inputs],
        output=Format.of(op.output),
        multipliers=multipliers.values.ravel().tolist() if multipliers else None,
        shift=multipliers.shift if multipliers else None,
        accumulator_bits=None if bound is None else signed_bits(bound),
    )


def record_tensors(program: Program, inputs: Sequence[Array]) -> dict[str, bytes]:
    """Files of bytes. That of a layer that runs several times has each result, one after another."""
    written = defaultdict[Op, list[bytes]](list)

    def observe(op: Op, codes: Array) -> None:
        written[op].append(codes.tobytes())

    outputs = Simulator(program).run(inputs, observe)
    files = {}
    for number, codes in enumerate(inputs):
        files[f"input_{number}.bin"] = codes.tobytes()
    for number, (op, _) in enumerate(all_ops(program.steps)):
        files[f"layer_{number:03}.bin"] = b"".join(written[op])
    for number, codes in enumerate(outputs):
        files[f"output_{number}.bin"] = codes.tobytes()
    return files
