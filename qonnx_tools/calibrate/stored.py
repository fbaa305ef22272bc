"""Arrays as fields of dataclasses that pydantic writes to JSON and reads back."""

import base64
import io
from typing import Annotated

import numpy as np
from pydantic import PlainSerializer, PlainValidator

from qonnx_tools.fixedpoint import Array


def _to_text(array: Array) -> str:
    stream = io.BytesIO()
    np.save(stream, array, allow_pickle=False)
    return base64.b64encode(stream.getvalue()).decode("ascii")


def _from_text(text: str) -> Array:
    # A damaged file may hold any JSON here. As text it fails with a ValueError, which pydantic reports.
    content = base64.b64decode(str(text))
    return np.lib.format.read_array(io.BytesIO(content), allow_pickle=False)


StoredArray = Annotated[Array, PlainValidator(_from_text), PlainSerializer(_to_text)]
"""In JSON, the bytes of a `.npy` file in base64, which keep the type, the shape and every bit."""
