"""What the user has said of a model that is still to be exported."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import onnx

from qonnx_tools.fixedpoint import Array

Feeds = Sequence[Mapping[str, Array]]


@dataclass(frozen=True)
class Usage:
    samples: Callable[[onnx.ModelProto], Feeds] = lambda _: ()
    """The first few of the user's data, for the inputs of an export. Only an export tells how to read the data."""
    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """Those of inputs with dynamic sizes."""
    outputs: Sequence[str] = ()
    """The tensors that the model is to end at."""


UNKNOWN_USAGE = Usage()
