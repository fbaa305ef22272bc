"""Labelled samples as a board takes them."""

import numpy as np

from qonnx_tools.data import Samples
from qonnx_tools.errors import QonnxError
from qonnx_tools.fixedpoint import Array
from qonnx_tools.program import Program
from qonnx_tools.program.cadence import Cadence

BLOCK = 128
ARRAY_BYTES = 256 * 1024


def require_byte_labels(samples: Samples | None) -> None:
    if samples is None or samples.labels is None:
        raise QonnxError("firmware: test_data needs labelled samples. Name them with `evaluation:`.")
    if (highest := samples.labels.max()) > 255:
        raise QonnxError(f"firmware: test_data stores a label in one byte, but the labels reach {highest}.")


def encoded_rows(program: Program, cadence: Cadence | None, samples: Samples) -> Array:
    """A row of bytes for each sample: its quantized inputs one after another, for each frame if the model streams."""
    content = bytearray()
    for feed in cadence.frames(samples) if cadence else samples:
        for port in program.inputs:
            content += port.encode(feed[port.name].reshape(port.tensor.shape)).tobytes()
    return np.frombuffer(content, np.uint8).reshape(len(samples), -1)


def array_samples(rows: Array) -> int:
    """How many go into the C array, which has to fit in flash."""
    return min(max(ARRAY_BYTES // int(rows.shape[1]), 1), len(rows))


def label_stream(rows: Array, labels: Array) -> bytes:
    """Blocks of 128 label bytes, the last padded with zeros, each followed by its samples."""
    return b"".join(
        labels[start : start + BLOCK].tobytes().ljust(BLOCK, b"\0") + rows[start : start + BLOCK].tobytes()
        for start in range(0, len(rows), BLOCK)
    )
