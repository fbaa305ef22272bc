"""A kernel says when it applies, what it costs and what it emits."""

import importlib
import pkgutil
import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

from qonnx_tools.codegen.asm.routine import Routine
from qonnx_tools.codegen.emit.unit import TranslationUnit
from qonnx_tools.errors import QonnxError, did_you_mean
from qonnx_tools.fixedpoint import Encoding
from qonnx_tools.memory import Needs
from qonnx_tools.program import Op, TensorType
from qonnx_tools.targets import Core, Traffic, Work

OpType = TypeVar("OpType", bound=Op)
KernelType = TypeVar("KernelType", bound="type[Kernel[Any]]")


@dataclass(frozen=True)
class Method:
    """Which kernel it is. As text, it is what comments and reports show."""

    algorithm: str
    isa: str | None = None
    """Of its assembly, or None if it is all C."""
    variant: str = ""
    weights: str = ""
    """The title of the weight format."""
    tile: tuple[int, int] | None = None
    """The pixels and the channels of a GEMM microkernel: `mr` and `nr`."""
    stage: int | None = None
    """The output channels that it takes through many pixels at a time, if not all."""
    is_staged: bool = False
    """Whether it copies its constants from flash to scratch."""
    packing: str = ""
    """If it unpacks them as it does so: how they are packed."""

    def __str__(self) -> str:
        tile = f"{self.tile[0]}x{self.tile[1]} tile" if self.tile else ""
        language = f"{self.isa} assembly" if self.isa else "portable C"
        staged = "staged in RAM" if self.is_staged else ""
        if self.packing:
            staged = f"{self.packing}, {staged}"
        if self.stage:
            staged = f"{staged or 'cached'} by {self.stage} channels"
        return ", ".join(filter(None, (self.algorithm, self.variant, tile, self.weights, staged, language)))


def c_hint(algorithm: str) -> str:
    """The part of a C function's name that tells what it does."""
    return re.sub(r"[^a-z0-9]+", "_", algorithm.lower())


@dataclass(frozen=True)
class Cost:
    """Estimates for one call on the kernel's core, apart from `scratch`, which is exact. Sizes are in bytes."""

    cycles: int
    """With those spent waiting for flash."""
    flash: int
    scratch: int = 0
    stack: int = 64
    worst: int | None = None
    """The most cycles for any input, where time depends on the data. `cycles` is then for typical data."""
    stalls: int = 0
    """The part of `cycles` that is spent waiting for flash, if the caches hold nothing of the kernel at first."""
    unpacking: int = 0
    """The part of `cycles` that goes to unpacking its constants."""

    @classmethod
    def of(cls, core: Core, work: Work, traffic: Traffic, *, flash: int, scratch: int = 0, stack: int = 64) -> Self:
        stalls = round(core.memory.stall_cycles(traffic))
        return cls(round(core.timing.cycles(work)) + stalls, flash, scratch, stack, stalls=stalls)

    @property
    def worst_cycles(self) -> int:
        return self.worst or self.cycles


@dataclass(frozen=True)
class Call:
    """C expressions for the operands: pointers to each tensor's own type, and `void *` to word-aligned scratch."""

    inputs: tuple[str, ...]
    output: str
    scratch: str
    phase: str = "phase"
    """Only for a kernel that has `phases`: a variable that is 0 before its first call, and again after its last."""


class Phases(NamedTuple):
    """Of a kernel that does its work in several calls, between which its scratch is left alone."""

    most_calls: int
    most_cycles: int
    """Of one call."""


@dataclass(frozen=True, eq=False)
class Kernel(ABC, Generic[OpType]):
    """One way to compute one op on one core. It touches no byte outside its operands and scratch."""

    op: OpType
    core: Core

    tensor_types: ClassVar[tuple[type[TensorType], ...]] = (Encoding,)
    """It is offered only ops whose tensors all have one of these types."""

    @classmethod
    def candidates(cls, op: OpType, core: Core) -> Iterator[Self]:
        """The variants that apply to the op, if any."""
        yield cls(op, core)

    @property
    @abstractmethod
    def method(self) -> Method: ...

    @property
    @abstractmethod
    def cost(self) -> Cost:
        """Selection asks for it often, so keep it in a `cached_property`."""

    def overlap_offset(self, index: int) -> int | None:
        """The output may overlap this input if it starts at least so many bytes below it. None forbids overlap."""
        return None

    @abstractmethod
    def emit(self, unit: TranslationUnit, call: Call) -> str:
        """Adds its functions and constants to the unit, and returns the C statement that runs it."""

    def staged(self) -> Iterator["Kernel[OpType]"]:
        """The variants of it that copy constants from flash to scratch, where the core's memory may make that pay."""
        yield from ()

    def packed(self) -> Iterator["Kernel[OpType]"]:
        """The variants of it whose constants are bit-packed in flash. Only builds that are short of flash ask."""
        yield from ()

    @property
    def phases(self) -> Phases | None:
        """None if one call does it all."""
        return None

    @property
    def routines(self) -> Sequence[Routine]:
        """Those that it calls, as far as they are known without emitting it. Layers with equal ones share them."""
        return ()

    @property
    def common_routines(self) -> Sequence[Routine]:
        """Those that are the same for layers of any shape, and so cost a build their flash only once."""
        return ()

    @cached_property
    def needs(self) -> Needs:
        return Needs(self.cost.scratch, tuple(map(self.overlap_offset, range(len(self.op.inputs)))))


_kernels: defaultdict[tuple[str | None, type[Op]], list[type[Kernel[Any]]]] = defaultdict(list)
"""By instruction set, which is None for kernels that any core may get."""
_isas = {module.name for module in pkgutil.iter_modules([str(Path(__file__).parent / "isa")])}
"""Each folder is an instruction set. So is each name that a plugin registers something for."""


def declare_isa(isa: str) -> None:
    _isas.add(isa)


def implements(op_type: type[Op], *isas: str) -> Callable[[KernelType], KernelType]:
    """Class decorator that offers a kernel to cores with one of these instruction sets. With none named, all get it."""

    def offer(kernel: KernelType) -> KernelType:
        for isa in isas:
            declare_isa(isa)
        for key in isas or (None,):
            _kernels[key, op_type].append(kernel)
        return kernel

    return offer


def kernels_for(op: Op, core: Core) -> list[Kernel[Any]]:
    """Every kernel that applies: those of the core's instruction sets in their order, then those for all cores."""
    return [*isa_kernels_for(op, core), *_candidates(op, core, None)]


def kernel_classes(core: Core) -> set[type[Kernel[Any]]]:
    """All that the core is offered, for any op."""
    load_kernels(core.isas)
    return {kind for (isa, _), kinds in _kernels.items() if isa is None or isa in core.isas for kind in kinds}


def isa_kernels_for(op: Op, core: Core) -> Iterator[Kernel[Any]]:
    load_kernels(core.isas)
    for isa in core.isas:
        yield from _candidates(op, core, isa)


def _candidates(op: Op, core: Core, isa: str | None) -> Iterator[Kernel[Any]]:
    for kind in _kernels[isa, type(op)]:
        if all(isinstance(tensor.type, kind.tensor_types) for tensor in op.operands):
            for kernel in kind.candidates(op, core):
                yield kernel
                yield from kernel.staged()


@cache
def load_kernels(isas: tuple[str, ...]) -> None:
    """Imports the modules that register kernels for a core with these instruction sets."""
    for isa in isas:
        if isa not in _isas:
            raise QonnxError(f'the core has the unknown instruction set "{isa}". {did_you_mean(isa, sorted(_isas))}')
    for folder in (*(f"isa/{isa}" for isa in isas), "drivers", "portable"):
        package = f"{__package__}.{folder.replace('/', '.')}"
        for module in pkgutil.iter_modules([str(Path(__file__).parent / folder)], f"{package}."):
            importlib.import_module(module.name)
