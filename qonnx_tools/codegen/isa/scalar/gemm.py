"""The inner loops of the matrix product, and the table that they read."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from qonnx_tools.codegen.asm.cursor import Cursor
from qonnx_tools.codegen.asm.routine import Routine
from qonnx_tools.codegen.drivers.gemm import GEMM
from qonnx_tools.codegen.drivers.packing import Words, packed, words
from qonnx_tools.codegen.drivers.weights import WeightFormat
from qonnx_tools.codegen.isa.scalar.assembler import Place, Scalar, Type, wrapped
from qonnx_tools.codegen.isa.scalar.epilogue import Form
from qonnx_tools.codegen.isa.scalar.packing import SwarPacking
from qonnx_tools.fixedpoint import Integers, round_up
from qonnx_tools.targets.instructions import Reg


@dataclass(frozen=True)
class Product(WeightFormat):
    """A patch is its codes end to end. Output channels are computed in groups, whose sums stay in registers."""

    assembler: type[Scalar]
    lanes: SwarPacking
    offset: int
    """A weight less this is its digit."""
    taps: int
    channels: int
    width: int
    """The words of weights that a whole group has for each tap."""
    unrolled: int
    """The most taps in the body of the loop."""
    x_type: Type
    patch_bytes: int
    skipped: int | None
    """The code that is zero, if such taps are skipped. The others are then centred."""
    tests_words: bool
    """Whether such activations are loaded four at a time, so that the shifts that part them also test them."""
    presums: bool
    """Whether the activations are summed once for all groups, which frees registers."""
    form: Form
    is_uniform: bool
    """Whether the channels have the same constants, which are then stored once for each pair."""
    y_type: Type
    out_bytes: int

    @property
    def group_channels(self) -> int:
        return self.width * self.lanes.channels

    @property
    def title(self) -> str:
        return f"{self.lanes.bits}-bit weights"

    @property
    def nbytes(self) -> int:
        rows = -(-self.channels // self.lanes.channels)
        initial = self.initial(np.zeros((1, self.lanes.channels), np.int64)).size
        constants = -(-self.channels // 2) if self.is_uniform else self.channels
        return 4 * (rows * (initial + self.taps) + constants * self.form.words)

    def pack(self, weights: Integers, starts: Integers, constants: Integers) -> Words:
        """For each group: what its accumulators start from, its weights tap by tap, and its outputs' constants."""
        size, parts = self.lanes.channels, []
        extra = round_up(self.channels, size) - self.channels
        digits = np.pad(weights, ((0, extra), (0, 0))).reshape(-1, size, self.taps).swapaxes(1, 2) - self.offset
        rows, initial = packed(digits, self.lanes.bits), self.initial(np.pad(starts, (0, extra)).reshape(-1, size))
        for first in range(0, len(rows), self.width):
            last = first + self.width
            parts += [
                initial[first:last],
                rows[first:last].T,
                constants[first * size : last * size : 1 + self.is_uniform],
            ]
        return words(parts)

    def initial(self, starts: Integers) -> Integers:
        """What the table has for the channels of each word, whose sums start from these values."""
        return np.asarray(starts.astype(np.uint32) @ self.lanes.gains(self.assembler).T)

    def routine(self, pixels: int, density: float) -> Routine:
        """Takes GEMM, for tiles of so many pixels. Its estimate is for this share of taps that are not skipped."""
        return _multiply(self, pixels, density)


@lru_cache(maxsize=1024)
def _multiply(product: Product, pixels: int, density: float) -> Routine:
    return ProductWriter(product, pixels, density).asm.finish("multiply", GEMM)


def widest(assembler: type[Scalar], lanes: SwarPacking, pixels: int, presums: bool) -> int:
    """The most words of a group that the core has registers for."""
    # Two pointers, the temporaries, each pixel's activation and perhaps their sum, and any mask for `odd_bytes`.
    others = 2 + _temporaries(assembler) + pixels * (2 - presums) + len(assembler.odd_byte_masks)
    return (len(assembler.working) + len(assembler.upper) - others) // (len(lanes.gains(assembler)) * pixels)


def _temporaries(assembler: type[Scalar]) -> int:
    return 2 if assembler.has_few_registers else 3


class ProductWriter:
    def __init__(self, product: Product, pixels: int, density: float) -> None:
        self.asm = asm = product.assembler()
        self.product, self._density, self._gains = product, density, product.lanes.gains(product.assembler)
        self.x, y, self.table, tiles = asm.arguments
        self._allocate(pixels)
        self._groups, self.y, self.first = asm.keep(), asm.keep(y), asm.keep(self.x)
        table, tiles_left, spare = asm.keep(self.table), asm.keep(tiles), self.spares[0]
        groups, rest = divmod(product.channels, product.group_channels)
        with asm.count_down(tiles_left, spare):
            asm.move(self.table, table)
            if product.presums:
                self._presum()
            if groups:
                with asm.repeat(groups, self._groups, spare):
                    self.group(product.group_channels)
            if rest:
                self.group(rest)
            asm.bump(self.first, pixels * product.patch_bytes, *self.spares)
            asm.bump(self.y, pixels * product.out_bytes - product.channels * product.y_type.itemsize, *self.spares)

    def _allocate(self, pixels: int) -> None:
        asm, product, forms = self.asm, self.product, len(self._gains)
        self._temporaries = [*asm.arguments[1::2], *asm.take(_temporaries(product.assembler) - 2)]
        self._activations, running = asm.take(pixels), asm.take(pixels * (not product.presums))
        sums = asm.accumulators(pixels * product.width * forms)
        by_word = [sums[at : at + forms] for at in range(0, len(sums), forms)]
        self.sums = [by_word[pixel::pixels] for pixel in range(pixels)]
        """For each pixel, word and form."""
        product.lanes.reserve(asm)
        self._temporaries += asm.take(asm.has_few_registers)
        self._end = asm.keep()
        self._totals: Sequence[Place] = running or [asm.keep() for _ in range(pixels)]
        """Of each pixel's activations."""
        idle = [*self._temporaries, *self._activations, *running, self._end]
        self.spares = [register for register in asm.working if register in idle]
        """Free outside the loop over the taps."""

    def _over_taps(self, taps: int, body: Callable[[Cursor, int], None], leaves_x_behind: bool = True) -> None:
        """Has `body` write the code for so many taps at the cursor, in a loop if they are many."""
        asm, product, x = self.asm, self.product, Cursor(self.asm, self.x)
        unit = 4 if product.tests_words else 1
        options = [count for count in range(product.unrolled, product.unrolled // 2, -1) if count % unit == 0]
        unrolled = min(options, key=lambda count: taps % count)
        trips, rest = divmod(taps, unrolled)
        step, spare = unrolled * product.x_type.itemsize, self._temporaries[0]
        if trips > 1:
            with asm.sweep(self.x, step, trips, self._end, spare):
                body(x, unrolled)
                x.restart(step, spare)
        if straight := rest + unrolled * (trips == 1):
            body(x, straight)
        if not leaves_x_behind:
            x.restart(straight * product.x_type.itemsize, spare)

    def _load(self, x: Cursor, result: Reg, pixel: int, tap: int) -> None:
        x.load(result, pixel * self.product.patch_bytes + tap * self.product.x_type.itemsize, self.product.x_type)

    def _presum(self) -> None:
        asm, value = self.asm, self._temporaries[1]

        def add(x: Cursor, count: int) -> None:
            for tap, (pixel, total) in itertools.product(range(count), enumerate(self._activations)):
                self._load(x, value, pixel, tap)
                asm.add(total, total, value)

        for total in self._activations:
            asm.move(total, 0)
        asm.move(self.x, self.first)
        self._over_taps(self.product.taps, add)
        for place, total in zip(self._totals, self._activations, strict=True):
            asm.move(place, total)

    def group(self, channels: int) -> None:
        """Computes and stores so many channels, and moves the table and the output past them."""
        width, table = -(-channels // self.product.lanes.channels), Cursor(self.asm, self.table)
        self._start(table, width)
        self.asm.move(self.x, self.first)
        self.multiply(table, self.product.taps, width)
        self._store(table, channels)

    def multiply(self, table: Cursor, taps: int, width: int, leaves_x_behind: bool = True) -> None:
        """Adds the products of so many taps to the sums."""
        asm, product = self.asm, self.product

        def body(x: Cursor, count: int) -> None:
            for tap in self._fetched(x, count) if product.skipped is None else self._nonzero(x, table, count, width):
                self._tap(table, 4 * width * tap, width)
            table.restart(4 * width * count, self._temporaries[0])

        for total in () if product.presums else self._totals:
            asm.move(total, 0)
        self._over_taps(taps, body, leaves_x_behind)
        self._remove_offset(width)

    def pair_and_spares(self) -> tuple[Sequence[Reg], Sequence[Reg]]:
        """For `SwarPacking.separate`. With few registers, the working ones among the sums serve."""
        return (self.sums[0][0][:2], self.spares) if len(self.spares) < 5 else (self.spares[:2], self.spares[2:])

    def _start(self, table: Cursor, width: int) -> None:
        asm, (sums, *others) = self.asm, ([total for word in pixel[:width] for total in word] for pixel in self.sums)
        carriers = self.spares if asm.has_few_registers else sums
        for first in range(0, len(sums), len(carriers)):
            batch = sums[first : first + len(carriers)]
            asm.load_words(carriers[: len(batch)], table, 4 * first)
            for total, carrier in zip(batch, carriers, strict=False):
                asm.move(total, carrier)
        for pixel in others:
            for total, source in zip(pixel, sums, strict=True):
                asm.move(total, source)
        table.restart(4 * len(sums))

    def _fetched(self, x: Cursor, count: int) -> Iterator[int]:
        """Yields each tap once its activations are loaded."""
        for tap in range(count):
            for pixel, activation in enumerate(self._activations):
                self._load(x, activation, pixel, tap)
            yield tap

    def _nonzero(self, x: Cursor, table: Cursor, count: int, width: int) -> Iterator[int]:
        """The same, but what is written at each tap is skipped if its activation is zero."""
        asm, product, (activation,), (spare, *_, word) = self.asm, self.product, self._activations, self._temporaries
        for tap in range(count):
            table.cover(4 * width * tap, 4 * width * (tap + 1) - 4, spare)
            is_packed, byte = product.tests_words and tap < count - count % 4, tap % 4
            if not is_packed:
                self._load(x, activation, 0, tap)
                asm.add(activation, activation, -(product.skipped or 0), spare)
            else:
                if not byte:
                    x.load(word, tap)
                # The lowest byte is alone at the top already, and need come down only if it is not zero.
                if byte < 3:
                    asm.shift("left", activation, word, 24 - 8 * byte)
                asm.shift("right", activation, activation if byte < 3 else word, 24 * bool(byte))
            asm.branch(activation, "==", 0, f"{(label := asm.label())}f")
            with asm.sometimes(self._density, label):
                asm.shift("right", activation, activation, 24 * (is_packed and not byte))
                yield tap

    def _tap(self, table: Cursor, offset: int, width: int) -> None:
        """Each product is added as late as the registers allow, since many multipliers take a second cycle."""
        asm, product = self.asm, self.product
        temporaries = self._temporaries[: -1 if product.tests_words else None]
        together = len(temporaries) - 1 if asm.has_few_registers and product.skipped is None else 1
        holders, rotation = temporaries[:together], itertools.cycle(temporaries[together:])
        owed: dict[Reg, Reg] = {}

        def cleared(register: Reg) -> Reg:
            if total := owed.pop(register, None):
                asm.add(total, total, register)
            return register

        for number in range(width):
            if number % together == 0:
                asm.load_words(list(map(cleared, holders[: width - number])), table, offset + 4 * number)
            for form in reversed(range(len(self._gains))):
                factor = word = holders[number % together]
                if form:
                    product.lanes.form(asm, form, factor := cleared(next(rotation)), word)
                others = (register for register in rotation if register != factor)
                for pixel, activation in enumerate(self._activations, 1):
                    result = factor if pixel == len(self._activations) else cleared(next(others))
                    asm.combine("mul", result, factor, activation)
                    owed[result] = self.sums[pixel - 1][number][form]
        for total, activation in zip(() if product.presums else self._totals, self._activations, strict=False):
            asm.add(total := asm.fetch(total, None), total, activation)
        for register in list(owed):
            cleared(register)

    def _remove_offset(self, width: int) -> None:
        """Adds the activations' sum times the weights' offset to every channel."""
        asm, (change, spare, *_) = self.asm, self._temporaries
        factors = [wrapped(gain * self.product.offset) for gain in self._gains.sum(axis=1).tolist()]
        for place, sums in zip(self._totals, self.sums, strict=True):
            total = asm.fetch(place, spare)
            for factor in dict.fromkeys(factors):
                asm.combine("mul", change, total, factor)
                for word in sums[:width]:
                    for form in (form for form, each in zip(word, factors, strict=True) if each == factor):
                        asm.add(form, form, change)

    def _store(self, table: Cursor, channels: int) -> None:
        asm, product, size = self.asm, self.product, self.product.form.words
        pixels, (pair, free) = len(self.sums), self.pair_and_spares()
        slots: Sequence[Sequence[Reg]] = [free[:size], free[size : 2 * size] if pixels > 1 else free[:size]]
        spares, loaded = free[size * min(pixels, 2) :], 0
        asm.move(self.x, self.y)
        y = Cursor(asm, self.x, free[-1])
        for first in range(0, channels, 2):
            word, lane = divmod(first, product.lanes.channels)
            for pixel, sums in enumerate(self.sums):
                product.lanes.separate(asm, sums[word], lane, pair, free[-2:])
                for odd, value in enumerate(pair[: channels - first]):
                    is_shared = odd and product.is_uniform
                    if not pixel and not is_shared:
                        asm.load_words(slots[odd], table, loaded)
                        loaded += 4 * size
                    product.form.emit(asm, value, slots[0 if is_shared else odd], spares)
                    y.store(value, pixel * product.out_bytes + (first + odd) * product.y_type.itemsize, product.y_type)
        table.restart(loaded, free[-1])
        y.restart(channels * product.y_type.itemsize)
        asm.move(self.y, self.x)
