"""What the rest of the package knows about data."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import NamedTuple

from qonnx_tools.fixedpoint import Array

Feed = dict[str, Array]
"""One sample: for each input of the model, a finite array of its shape and type. State inputs may be absent."""

Shape = tuple[int, ...]


class Columns(NamedTuple):
    """The names of the CSV columns that feed the model, in order, and the file that has them."""

    names: tuple[str, ...]
    place: str


class SampleRate(NamedTuple):
    hertz: int
    origin: str
    """How messages say where it is known from: the words before the number."""


class Samples(ABC):
    """Samples in a fixed order. They can be read any number of times, and need not fit in memory."""

    source: str
    """Where they come from, for messages."""

    class_names: tuple[str, ...] = ()
    """What the labels stand for, where the data says so."""

    class_count: int | None = None
    """How many classes the data has, where the labels are right only if the model has no others."""

    target_names: tuple[str, ...] = ()
    """Those of the columns of the targets, where the data has any."""

    columns: Columns | None = None

    is_recorded: bool = False
    """Whether they are pictures or sound, as a sensor gave them."""

    sample_rate: int | None = None
    """In Hz, if they come from sound files."""

    overlap: int = 0
    """For windows of `recordings`, how many later ones each shares rows with."""

    unscaled_pixels: Mapping[str, str] = MappingProxyType({})
    """The float inputs that get pixels of no stated scale, each with a sentence on how to state it."""

    scalings: Mapping[str, tuple[Array, Array]] = MappingProxyType({})
    """For the inputs whose stored values are rescaled, the gain and the offset. They broadcast to a feed."""

    unscaled_sound: str | None = None
    """The float input that gets sound of no stated scale."""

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
    def targets(self) -> Array | None:
        """A row of real values for each sample, which a regression should give. NaN is a value that is not known."""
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
