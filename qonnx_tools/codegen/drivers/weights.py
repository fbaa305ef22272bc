"""Weight formats: how a GEMM microkernel wants a layer's constants laid out in flash."""

from abc import ABC, abstractmethod

from qonnx_tools.codegen.drivers.packing import Words
from qonnx_tools.fixedpoint import Integers


class WeightFormat(ABC):
    """The layout for one group of a layer, whose channels and depth it knows."""

    @property
    @abstractmethod
    def title(self) -> str:
        """A few words for comments and reports, such as "4-bit weights"."""

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """Of what `pack` gives. Kernels are priced without packing anything."""

    @abstractmethod
    def pack(self, weights: Integers, bias: Integers, constants: Integers) -> Words:
        """Takes weights shaped (channels, depth), a bias for each channel, and `Epilogue.constants` for each."""

    @abstractmethod
    def unpack(self, table: Words) -> Integers:
        """The weights that `pack` was given. This states the layout a second way, for tests to hold it against."""
