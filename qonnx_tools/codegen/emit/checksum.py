"""The CRC-32 of a file's constants, by which firmware finds a damaged image. It is that of zlib and Ethernet."""

import zlib
from collections.abc import Iterable

import numpy as np

from qonnx_tools.fixedpoint import Array

_POLYNOMIAL = 0xEDB88320


def crc32_of(tables: Iterable[Array]) -> int:
    crc = 0
    for table in tables:
        crc = zlib.crc32(table.astype(table.dtype.newbyteorder("<")).tobytes(), crc)
    return crc


def crc_of_nibble() -> Array:
    """The table by which the C takes four bits at a time."""
    crcs = np.arange(16, dtype=np.uint32)
    for _ in range(4):
        crcs = (crcs >> 1) ^ (crcs & 1) * np.uint32(_POLYNOMIAL)
    return crcs
