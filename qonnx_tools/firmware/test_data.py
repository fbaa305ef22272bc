"""Labelled samples as a board takes them."""

import numpy as np

from qonnx_tools.data import Samples
from qonnx_tools.errors import QonnxError
from qonnx_tools.fixedpoint import Array
from qonnx_tools.program import Program
from qonnx_tools.program.cadence import Cadence

BLOCK_SAMPLES = 128
"""In each block of the binary file."""
ARRAY_BYTES = 256 * 1024
"""The flash that the C array of samples may take, unless the first alone takes more."""


def require_byte_labels(samples: Samples | None) -> None:
    if samples is None or samples.labels is None:
        raise QonnxError("firmware: test_data needs labelled samples. Name them with `evaluation:`.")
    highest = samples.labels.max()
    if highest > np.iinfo(np.uint8).max:
        raise QonnxError(f"firmware: test_data stores a label in one byte, but the labels reach {highest}.")


def encoded_rows(program: Program, cadence: Cadence | None, samples: Samples) -> Array:
    """A row of bytes for each sample: its quantized inputs one after another, for each frame if the model streams."""
    feeds = cadence.frames(samples) if cadence else samples
    content = bytearray()
    for feed in feeds:
        for port in program.inputs:
            content += port.encode(feed[port.name].reshape(port.shape)).tobytes()
    return np.frombuffer(content, np.uint8).reshape(len(samples), -1)


def array_samples(rows: Array) -> int:
    """How many go into the C array, which has to fit in flash."""
    fitting = max(ARRAY_BYTES // int(rows.shape[1]), 1)
    return min(fitting, len(rows))


def label_stream(rows: Array, labels: Array) -> bytes:
    """Blocks of 128 label bytes, the last padded with zeros, each followed by its samples."""
    content = bytearray()
    for start in range(0, len(rows), BLOCK_SAMPLES):
        block = slice(start, start + BLOCK_SAMPLES)
        content += labels[block].tobytes().ljust(BLOCK_SAMPLES, b"\0")
        content += rows[block].tobytes()
    return bytes(content)
