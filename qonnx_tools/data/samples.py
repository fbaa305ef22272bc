"""What the rest of the package knows about data."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping

from qonnx_tools.fixedpoint import Array

Feed = dict[str, Array]
"""One sample: for each input of the model, a finite array of its shape and type. State inputs may be absent."""

Shape = tuple[int, ...]


class Samples(ABC):
    """Samples in a fixed order. They can be read any number of times, and need not fit in memory."""

    source: str
    """Where they come from, for messages."""

    class_names: tuple[str, ...] = ()
    """What the labels stand for, where the data says so."""

    warnings: tuple[str, ...] = ()
    """What was left out while reading, for the user."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __iter__(self) -> Iterator[Feed]: ...

    @property
    def shapes(self) -> dict[str, Shape]:
        """The shape of each input in a feed, batch axis included."""
        return {name: array.shape for name, array in next(iter(self)).items()}

    @property
    def labels(self) -> Array | None:
        """The class index of each sample."""
        return None

    @property
    def recordings(self) -> Array | None:
        """For each sample, the recording that it is a frame of. State is reset where this changes."""
        return None


class ArraySamples(Samples):
    """Arrays in memory whose axis 0 counts samples."""

    def __init__(self, arrays: Mapping[str, Array], source: str = "the data") -> None:
        self._arrays = dict(arrays)
        self.source = source

    def __len__(self) -> int:
        first, *_ = self._arrays.values()
        return len(first)

    def __iter__(self) -> Iterator[Feed]:
        for index in range(len(self)):
            yield {name: array[index : index + 1] for name, array in self._arrays.items()}
