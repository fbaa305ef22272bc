"""What the user has said of a model that is still to be exported."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import NamedTuple

import onnx

from qonnx_tools.fixedpoint import Array

WARNING_KEY = "qonnx_tools.warning"
"""Metadata: what an export had to assume for want of that, for the run to tell the user."""


class Excerpt(NamedTuple):
    """The start of the user's data."""

    feeds: Sequence[Mapping[str, Array]] = ()
    sample_rate: int | None = None
    """In Hz, if it comes from sound files."""
    constants: Mapping[str, Array] = MappingProxyType({})
    """The inputs that the config fixes."""


@dataclass(frozen=True)
class Usage:
    read_data: Callable[[onnx.ModelProto], Excerpt] = lambda _: Excerpt()
    """For the inputs of an export, as only they tell how the data is to be read."""
    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """Those of inputs with dynamic sizes."""
    outputs: Sequence[str] = ()
    """The tensors that the model is to end at."""
    compare_rewrites: bool = True
    """Whether the operators of a TFLite file are run beside their translations."""

    def samples(self, proto: onnx.ModelProto) -> list[Mapping[str, Array]]:
        """The first few of the user's data, each with the inputs that the config fixes."""
        excerpt = self.read_data(proto)
        return [{**excerpt.constants, **feed} for feed in excerpt.feeds]


UNKNOWN_USAGE = Usage()
