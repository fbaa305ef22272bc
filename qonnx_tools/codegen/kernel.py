"""A kernel says when it applies, what it costs and what it emits."""

import importlib
import importlib.util
import pkgutil
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any, Generic, Self, TypeVar

import numpy as np

from qonnx_tools.codegen.emit.unit import TranslationUnit
from qonnx_tools.memory import Needs
from qonnx_tools.program import Op, Window

OpType = TypeVar("OpType", bound=Op)
KernelType = TypeVar("KernelType", bound="type[Kernel[Any]]")


@dataclass(frozen=True)
class Cost:
    """Estimates for one call, apart from `scratch`, which is exact. Sizes are in bytes."""

    cycles: int
    flash: int
    scratch: int = 0
    stack: int = 64
    worst: int | None = None
    """The most cycles for any input, where time depends on the data. `cycles` is then for typical data."""


@dataclass(frozen=True)
class Call:
    """C expressions for the operands: pointers to each tensor's own type, and `void *` to word-aligned scratch."""

    inputs: tuple[str, ...]
    output: str
    scratch: str


@dataclass(frozen=True, eq=False)
class Kernel(ABC, Generic[OpType]):
    """One way to compute one op. It touches no byte outside its operands and scratch."""

    op: OpType

    @classmethod
    def candidates(cls, op: OpType) -> Iterator[Self]:
        """The variants that apply to the op, if any."""
        yield cls(op)

    @property
    @abstractmethod
    def method(self) -> str:
        """A few words for comments and reports."""

    @property
    @abstractmethod
    def cost(self) -> Cost: ...

    def overlap_offset(self, index: int) -> int | None:
        """The output may overlap this input if `output address + lead <= input address`. None forbids overlap."""
        return None

    @abstractmethod
    def emit(self, unit: TranslationUnit, call: Call) -> str:
        """Adds its functions and tables to the unit, and returns the C statement that runs it."""

    @property
    def needs(self) -> Needs:
        return Needs(self.cost.scratch, tuple(map(self.overlap_offset, range(len(self.op.inputs)))))


_EXTENDS = {"helium": "armv7em"}
_kernels: defaultdict[tuple[str, type[Op]], list[type[Kernel[Any]]]] = defaultdict(list)


def implements(op_type: type[Op], *families: str) -> Callable[[KernelType], KernelType]:
    """Class decorator that offers a kernel to some target families. With none named, it is portable."""

    def offer(kernel: KernelType) -> KernelType:
        for family in families or ("portable",):
            _kernels[family, op_type].append(kernel)
        return kernel

    return offer


def kernels_for(op: Op, family: str) -> list[Kernel[Any]]:
    """Every kernel of this family that applies, then those of the family that it extends."""
    _load(family)
    own = [kernel for kind in _kernels[family, type(op)] for kernel in kind.candidates(op)]
    return own + (kernels_for(op, _EXTENDS[family]) if family in _EXTENDS else [])


@cache
def _load(family: str) -> None:
    if spec := importlib.util.find_spec(
        f"{__package__}.{family}" if family == "portable" else f"{__package__}.isa.{family}"
    ):
        for module in pkgutil.iter_modules(spec.submodule_search_locations, f"{spec.name}."):
            importlib.import_module(module.name)


def may_alias(op: Op, index: int) -> bool:
    """Whether the output and this input may share bytes at all: C assumes that unlike wide types do not."""
    return not 8 < op.inputs[index].encoding.bits != op.output.encoding.bits > 8


def elementwise_overlap_offset(op: Op, index: int) -> int | None:
    """For a kernel that reads each element before it writes the same element of the output, in rising order."""
    x, y = op.inputs[index], op.output
    if x.size != y.size or not may_alias(op, index):
        return None
    return max(y.nbytes - x.nbytes, 0)


def window_overlap_offset(op: Op, window: Window, block: int = 1, whole_blocks: bool = False) -> int | None:
    """For a kernel that finishes blocks of output pixels in row-major order, and reads their windows until it has.

    With `whole_blocks`, it has read all that a block needs before it writes any of that block.
    """
    x, y = op.inputs[0], op.output
    if not may_alias(op, 0):
        return None
    rows, columns = (window.positions(axis, y.shape[axis])[:, 0].clip(0, x.shape[axis]) for axis in (0, 1))
    first = (rows[:, None] * x.shape[1] + columns).ravel() * (x.nbytes // (x.shape[0] * x.shape[1]))
    still_needed = np.minimum.accumulate(first[::-1])[::-1][::block]
    if whole_blocks:
        still_needed = np.append(still_needed[1:], x.nbytes + y.nbytes)
    written = (np.arange(1, len(still_needed) + 1) * block).clip(0, len(first)) * (y.nbytes // len(first))
    return int((written - still_needed).max())
