"""When the outputs of a streamed model are due."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Self

from qonnx_tools.fixedpoint import Array

STREAM_KEY = "qonnx_tools.stream"
"""Metadata of a streamed model: its `Cadence`, as a JSON object."""


@dataclass(frozen=True)
class Cadence:
    """After `window` calls, and every `period` calls from then on, the outputs are those of the windowed model."""

    axis: int
    window: int
    period: int

    @classmethod
    def of(cls, metadata: Mapping[str, str]) -> Self | None:
        return cls(**json.loads(metadata[STREAM_KEY])) if STREAM_KEY in metadata else None

    def record(self, metadata: dict[str, str]) -> None:
        metadata[STREAM_KEY] = json.dumps(asdict(self))

    def frames(self, feeds: Iterable[Mapping[str, Array]]) -> Iterator[dict[str, Array]]:
        for feed in feeds:
            lengths = [array.shape[self.axis] for array in feed.values()]
            for frame in range(lengths[0]):
                yield {name: array.take([frame], self.axis) for name, array in feed.items()}
