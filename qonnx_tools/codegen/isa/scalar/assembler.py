"""The operations that kernels for scalar cores are written in, and their registers, constants and loops."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, Literal, TypeAlias, TypeVar

import numpy as np

from qonnx_tools.codegen.asm.assembler import Assembler
from qonnx_tools.codegen.asm.cursor import WORD, Cursor
from qonnx_tools.codegen.kernel import declare_isa
from qonnx_tools.errors import QonnxError
from qonnx_tools.targets import Core, Work
from qonnx_tools.targets.instructions import Instruction, Mem, Reg

Place: TypeAlias = Reg | Mem
"""Any register, or a word of the stack."""
Source: TypeAlias = Place | int
Condition = Literal["==", "!=", "<=", ">=", "<= unsigned"]
Type: TypeAlias = np.dtype[Any]

ISA = "scalar"
_STACK = Reg("sp")


def wrapped(value: int) -> int:
    """As a signed 32-bit register holds it."""
    return (value + (1 << 31)) % (1 << 32) - (1 << 31)


class Scalar(Assembler):
    """Results go to working registers, apart from those of `move` and of `add` in place.

    Operands may lie anywhere. An operation that has to fetch one uses its result's register if it can, or else `spare`.
    """

    working: ClassVar[tuple[Reg, ...]]
    """The registers that every instruction takes. Arguments arrive in the first four."""
    upper: ClassVar[tuple[Reg, ...]] = ()
    """Those that can only be moved, added and compared. The last does not survive the turn of a very long loop."""
    has_few_registers: ClassVar[bool]
    """Whether sums have to go to upper registers, and loading several words at once is quicker."""
    branch_reach: ClassVar[int]
    """The most bytes, as `size_of` counts them, of a loop's body that a conditional branch can close."""
    high_product_spares: ClassVar[int]
    """The registers that `high_product` needs."""
    odd_byte_masks: ClassVar[tuple[int, ...]] = ()
    odd_byte_gains: ClassVar[tuple[int, int, int, int]]
    """What each byte of a word is worth in the result of `odd_bytes`."""

    pointer_granule = 1

    def __init__(self) -> None:
        super().__init__()
        self.arguments = self.working[:4]
        self._working, self._upper = list(self.working[4:]), list(self.upper)
        self._constants: dict[int, Place] = {}

    @abstractmethod
    def literal(self, result: Reg, value: int) -> list[Instruction]: ...

    @abstractmethod
    def offset_range(self, dtype: Type) -> range:
        """The offsets of a load or a store."""

    @abstractmethod
    def load(self, result: Reg, address: Mem, dtype: Type = WORD) -> None: ...

    @abstractmethod
    def store(self, value: Reg, address: Mem, dtype: Type = WORD) -> None: ...

    @abstractmethod
    def copy(self, result: Reg, source: Reg) -> None: ...

    @abstractmethod
    def add(self, result: Reg, first: Place, second: Source, spare: Reg | None = None) -> None: ...

    @abstractmethod
    def subtract(self, result: Reg, first: Place, second: Place, spare: Reg | None = None) -> None: ...

    @abstractmethod
    def combine(
        self, name: Literal["mul", "and", "xor"], result: Reg, first: Place, second: Source, spare: Reg | None = None
    ) -> None: ...

    @abstractmethod
    def shift(self, name: Literal["left", "right", "signed"], result: Reg, source: Place, bits: int) -> None: ...

    @abstractmethod
    def invert(self, value: Reg) -> None: ...

    @abstractmethod
    def high_product(self, value: Reg, factor: Reg, spares: Sequence[Reg]) -> None:
        """Replaces the value with the upper half of the signed product."""

    @abstractmethod
    def odd_bytes(self, result: Reg, word: Reg) -> None:
        """A weighted sum of the word's bytes, from which `isolate_odd_bytes` can get the second and the fourth."""

    def isolate_odd_bytes(self, total: Reg, words: Reg, spare: Reg) -> None:
        """Given equal sums over `odd_bytes` and over the words, leaves that over `byte 1 + (byte 3 << 16)`."""

    @abstractmethod
    def branch(self, first: Reg, condition: Condition, second: Source, label: str, spare: Reg | None = None) -> None:
        """To a label nearby."""

    @abstractmethod
    def jump_back(self, label: str, distance: int) -> None: ...

    def _branch_back(self, first: Reg, second: Source, label: str, spare: Reg | None, distance: int) -> None:
        """Unless the two are equal, to a label at most `distance` bytes above."""
        if distance <= self.branch_reach:
            return self.branch(first, "!=", second, label, spare)
        self.branch(first, "==", second, f"{(done := self.label())}f", spare)
        self.jump_back(label, distance)
        return self.place(done)

    def move_pointer(self, pointer: Reg, amount: int, spare: Reg | None) -> None:
        self.add(pointer, pointer, amount, spare)

    def load_indexed(self, result: Reg, base: Reg, offset: Reg, dtype: Type) -> None:
        self.add(result, base, offset)
        self.load(result, Mem(result), dtype)

    def load_words(self, results: Sequence[Reg], cursor: Cursor, offset: int) -> None:
        """Into registers in the order of `working`."""
        for number, result in enumerate(results):
            cursor.load(result, offset + 4 * number)

    def store_words(self, values: Sequence[Reg], cursor: Cursor, offset: int) -> None:
        for number, value in enumerate(values):
            cursor.store(value, offset + 4 * number)

    def take(self, count: int) -> list[Reg]:
        """Working registers, as many of them as are left."""
        taken, self._working = self._working[:count], self._working[count:]
        self.reserve(*taken)
        return taken

    def accumulators(self, count: int) -> list[Reg]:
        """Registers to add to. Any working ones come first."""
        upper, self._upper = self._upper[:count], self._upper[count:]
        self.reserve(*upper)
        return self.take(count - len(upper)) + upper

    def local(self) -> Mem:
        return Mem(_STACK, self.slot())

    def keep(self, source: Source | None = None, spare: Reg | None = None) -> Place:
        """The best place that is left for a value. Call it once the working registers have been taken."""
        lasting = [register for register in self._upper if register != self.upper[-1]]
        place: Place
        if self._working or lasting:
            place = self._working.pop(0) if self._working else self._upper.pop(0)
            self.reserve(place)
        else:
            place = self.local()
        if source is not None:
            self.move(place, source, spare)
        return place

    def constant(self, value: int) -> Source:
        """A place that holds the value from the function's entry on, unless making it anew is as quick."""
        value = wrapped(value)
        has_register = self._working or any(register != self.upper[-1] for register in self._upper)
        if value not in self._constants and (has_register or len(self.literal(self.working[0], value)) > 2):
            self._constants[value] = self.keep()
        return self._constants.get(value, value)

    def set_constants(self, spare: Reg) -> list[Instruction]:
        """For `enclose`."""
        setup = type(self)()
        for value, place in self._constants.items():
            setup.move(place, value, spare)
        return setup._blocks[0].code

    def move(self, place: Place, source: Source, spare: Reg | None = None) -> None:
        if isinstance(place, Mem):
            self.store(self.fetch(source, spare), place)
        elif isinstance(source, Reg):
            if source != place:
                self.copy(place, source)
        elif place not in self.working:
            self.copy(place, self.fetch(source, spare))
        elif isinstance(source, Mem):
            self.load(place, source)
        else:
            self.extend(self.literal(place, wrapped(source)))

    def fetch(self, source: Source, spare: Reg | None) -> Reg:
        """A working register that holds the source: its own, or else the spare one."""
        if isinstance(source, Reg) and source in self.working:
            return source
        assert spare is not None
        self.move(spare, source)
        return spare

    def bump(self, place: Place, amount: int, *spares: Reg) -> None:
        """Adds to any place. A large amount needs a spare register, and a place on the stack one more."""
        if isinstance(place, Reg):
            self.add(place, place, amount, *spares[:1])
        elif amount:
            self.add(spares[0], place, amount, *spares[1:2])
            self.store(spares[0], place)

    def clamp(self, value: Reg, most: Source, spare: Reg | None = None, bits: int = 32) -> None:
        """To the range from zero to `most`, in about the same time either way. Only the low `bits` have to be right."""
        self.branch(value, "<= unsigned", most, f"{(within := self.label())}f", spare)
        with self.sometimes(0.4, within):
            self.invert(value)
            self.shift("signed", value, value, 31)
            if most != (1 << bits) - 1:
                self.combine("and", value, value, most, spare)

    @contextmanager
    def sometimes(self, share: float, label: str) -> Iterator[None]:
        """Code that the branch before it skips, by going to `label`, unless in this share of cases."""
        self.charge(Work(jumps=1 - share))
        with self.weighted(share):
            yield
        self.place(label)

    @contextmanager
    def repeat(self, trips: int, counter: Place, spare: Reg) -> Iterator[None]:
        """Runs the body `trips` times, at least once."""
        if trips == 1:
            yield
            return
        self.move(counter, trips, spare)
        with self.count_down(counter, spare, trips):
            yield

    @contextmanager
    def count_down(self, counter: Place, spare: Reg, trips: int | None = None) -> Iterator[None]:
        """Runs the body until the counter, which is positive, reaches zero. With no `trips`, it is the call's count."""
        start = self._position
        with self.loop(trips or 1, is_counted=trips is None) as top:
            yield
            left = self.fetch(counter, spare)
            self.add(left, left, -1)
            self.move(counter, left)
            self._branch_back(left, 0, top, None, self._position - start)

    @contextmanager
    def sweep(self, pointer: Reg, step: int, trips: int, end: Place, spare: Reg) -> Iterator[None]:
        """Runs a body that moves the pointer by `step`, `trips` times and at least once."""
        if trips == 1:
            yield
            return
        last = end if isinstance(end, Reg) and end in self.working else spare
        self.add(last, pointer, step * trips)
        self.move(end, last)
        start = self._position
        with self.loop(trips) as top:
            yield
            self._branch_back(pointer, end, top, spare, self._position - start)

    @property
    def _position(self) -> int:
        """The bytes so far, as if every loop needed padding to be aligned."""
        return sum(2 * (len(run.directives) > 1) + sum(map(self.size_of, run.code)) for run in self._blocks)


ScalarType = TypeVar("ScalarType", bound=type[Scalar])
_assemblers: dict[str, type[Scalar]] = {}


def scalar_assembler(assembler: ScalarType) -> ScalarType:
    """Class decorator. A core that lists the assembler's instruction set and then "scalar" gets all these kernels."""
    declare_isa(assembler.isa)
    _assemblers[assembler.isa] = assembler
    return assembler


def assembler_for(core: Core) -> type[Scalar]:
    for isa in core.isas:
        if isa in _assemblers:
            return _assemblers[isa]
    raise QonnxError(
        f'the core "{core.name}" lists "{ISA}" but no assembler for it. Add one of: {", ".join(_assemblers)}.'
    )
