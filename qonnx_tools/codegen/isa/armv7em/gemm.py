"""The matrix product: tiles of pixels by groups of channels, in eight accumulators."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from qonnx_tools.codegen.asm.routine import Routine
from qonnx_tools.codegen.asm.thumb import R, added
from qonnx_tools.codegen.drivers.gemm import GEMM
from qonnx_tools.codegen.drivers.packing import Words, packed, words
from qonnx_tools.codegen.drivers.weights import WeightFormat
from qonnx_tools.codegen.isa.armv7em.assembler import Armv7em, word
from qonnx_tools.codegen.isa.armv7em.epilogue import RequantizeEpilogue
from qonnx_tools.codegen.isa.armv7em.packing import SwarPacking, Wide
from qonnx_tools.fixedpoint import Integers
from qonnx_tools.targets.instructions import Instruction, Mem, Reg, Shift, Value, op

_X, _W = R[4:6]
_ACCUMULATORS = R[6:]
_LOOP_CYCLES = 8


@dataclass(frozen=True)
class Group:
    """Channels that are computed together. In flash: each measure's start, the weights by step, the multipliers."""

    channels: int
    words: tuple[SwarPacking, ...]

    @classmethod
    def of(cls, channels: int, lanes: SwarPacking) -> "Group":
        whole, rest = divmod(channels, lanes.count)
        return cls(channels, (lanes,) * whole + {0: (), 1: (Wide(),)}.get(rest, (lanes,)))

    @property
    def measures(self) -> int:
        return sum(lanes.count for lanes in self.words)

    @property
    def results(self) -> list[tuple[int, int]]:
        """As `SwarPacking.results`, for each channel."""
        return [(part.start + at, scale) for lanes, part in self.parts() for at, scale in lanes.results][
            : self.channels
        ]

    @property
    def scales(self) -> list[int]:
        return [scale for _, scale in self.results]

    def parts(self) -> Iterator[tuple[SwarPacking, slice]]:
        first = 0
        for lanes in self.words:
            yield lanes, slice(first, first := first + lanes.count)

    def padded(self, values: Integers) -> Integers:
        return np.concatenate([values, np.zeros_like(values[:1])[[0] * (self.measures - self.channels)]])


@dataclass(frozen=True)
class Product(WeightFormat):
    """All that the code of a product depends on."""

    steps: int
    """The words in a patch."""
    channels: int
    width: int
    """The channels of a full group."""
    lanes: SwarPacking
    output: RequantizeEpilogue
    out_step: int
    stores_words: bool
    is_uniform: bool
    """Whether all channels have one multiplier."""
    unrolled: int
    """About how many instructions a loop's body may have."""

    @cached_property
    def groups(self) -> list[tuple[Group, int]]:
        """Each kind of group, and how many there are."""
        whole, rest = divmod(self.channels, self.width)
        kinds = (self.width, whole), (rest, int(rest > 0))
        return [(Group.of(channels, self.lanes), count) for channels, count in kinds if count]

    def each_group(self) -> Iterator[tuple[Group, slice]]:
        first = 0
        for group, count in self.groups:
            for _ in range(count):
                yield group, slice(first, first := first + group.channels)

    def group_bytes(self, group: Group) -> int:
        multipliers = len(set(self.output.multiplier_slots(group.scales, self.is_uniform)))
        return 4 * (group.measures + self.steps * len(group.words) + multipliers)

    @property
    def title(self) -> str:
        return self.lanes.title

    @property
    def nbytes(self) -> int:
        return sum(count * self.group_bytes(group) for group, count in self.groups)

    def holds(self, weights: Integers, bounds: Integers) -> bool:
        return all(
            lanes.holds(group.padded(weights[channels])[part], group.padded(bounds[channels])[part])
            for group, channels in self.each_group()
            for lanes, part in group.parts()
        )

    def pack(self, weights: Integers, bias: Integers, multipliers: Integers) -> Words:
        """Takes weights shaped (channels, halfwords of a patch), and multipliers as `HighWord.words` gives them."""
        parts = []
        for group, channels in self.each_group():
            filters, offsets = group.padded(weights[channels]), group.padded(bias[channels])
            parts += [lanes.starts(offsets[part]) for lanes, part in group.parts()]
            halfwords = np.stack([lanes.halfwords(filters[part]) for lanes, part in group.parts()])
            parts.append(packed(halfwords.reshape(len(group.words), -1, 2), 16).T)
            parts.append(self.output.multiplier_words(multipliers[channels], group.scales, self.is_uniform))
        return words(parts)


@lru_cache(maxsize=256)
def multiply(product: Product, pixels: int) -> Routine:
    return _Multiply(product, pixels).finish("multiply", GEMM)


def split_steps(steps: int, most: int) -> tuple[int, int, int]:
    """Straight steps, then trips of a loop and the steps of each, for little overhead in about `most` steps of code."""
    if steps <= most:
        return steps, 0, 0
    loops = [(looped // body, body) for body in range(1, most + 1) for looped in (steps, steps - 1)]
    splits = [(steps - trips * body, trips, body) for trips, body in loops]
    fitting = [split for split in splits if split[0] + split[2] <= most * 5 // 4 and split[1] > 1]
    return min(
        fitting or [(steps, 0, 0)],
        key=lambda split: _LOOP_CYCLES * split[1] + 4 * (not split[0]) + (split[0] + split[2]) / 4,
    )


class _Multiply(Armv7em):
    def __init__(self, product: Product, pixels: int) -> None:
        super().__init__()
        self._product, self._pixels = product, pixels
        self._patch_bytes, self._size = 4 * product.steps, product.output.clamp.bits // 8
        self._x, self._y, weights, tiles = (self.local(register) for register in R[:4])
        self._x_end, self._w_end = self.local(), self.local()
        self._sums = {
            (pixel, amount): self.local()
            for pixel in range(pixels)
            for amount in sorted(set(product.lanes.lowered) - {0})
        }
        self._w_at = self._y_at = 0
        """How far the weights and the output are ahead of their pointers."""
        with self.loop(1, is_counted=True) as top:
            if self._sums:
                self._sum_patches()
            self.emit("ldr", _W, weights)
            moved = 0
            for group, count in product.groups:
                moved += self._groups(group, count)
            self.extend(
                op("ldr", register, place) for register, place in zip(R, (self._x, self._y, tiles), strict=False)
            )
            self.add(R[0], pixels * self._patch_bytes)
            self.add(R[1], pixels * product.out_step - moved)
            self.emit("subs", R[2], 1)
            self.extend(
                op("str", register, place) for register, place in zip(R, (self._x, self._y, tiles), strict=False)
            )
            self.emit("bne", top)

    def _sum_patches(self) -> None:
        """Stores each patch's sum times each amount by which weights were lowered."""
        steps, ones, totals = self._product.steps, R[6], R[7 : 7 + self._pixels]
        self.emit("ldr", _X, self._x)
        self.set(ones, 0x10001)
        for total in totals:
            self.set(total, 0)

        def add_up(count: int) -> None:
            code = [
                op("smlad", total, word(_X, pixel * self._patch_bytes + 4 * step), ones, total)
                for step in range(count)
                for pixel, total in enumerate(totals)
            ]
            self.extend_allocated(code, (*R[:4], *R[9:13]))

        if steps >= 8:
            with self.repeat(steps // 8, _W):
                add_up(8)
                self.add(_X, 32)
        add_up(steps % 8)
        for (pixel, amount), place in self._sums.items():
            self.set(R[0], amount)
            self.extend([op("mul", R[0], R[0], totals[pixel]), op("str", R[0], place)])

    def _groups(self, group: Group, count: int) -> int:
        """Returns how far it moved the stored output pointer."""
        product = self._product
        each = product.steps * self._step_length(group) + 5 * self._pixels * group.channels
        together = max(n for n in range(1, count + 1) if count % n == 0 and (n == 1 or n * each <= product.unrolled))
        _, trips, body = self._split(group)
        if trips:
            self.extend([op("ldr", R[0], self._x), *added(R[0], R[0], 4 * trips * body), op("str", R[0], self._x_end)])
        if together == count:
            for _ in range(count):
                self._group(group)
            return 0
        assert self._w_at == self._y_at == 0  # Only the first kind of group comes more than once.
        self.add(R[0], count * product.group_bytes(group), _W)
        self.emit("str", R[0], self._w_end)
        with self.loop(count // together) as top:
            for number in range(together):
                self._group(group, closes_loop=number == together - 1)
            self.emit("bne", top)
        return count * group.channels * self._size

    def _step_length(self, group: Group) -> int:
        return self._pixels * (1 + group.measures) + group.measures

    def _split(self, group: Group) -> tuple[int, int, int]:
        return split_steps(self._product.steps, self._product.unrolled // self._step_length(group))

    def _group(self, group: Group, closes_loop: bool = False) -> None:
        used = self._pixels * group.measures
        sums = [_ACCUMULATORS[pixel : used : self._pixels] for pixel in range(self._pixels)]
        free = (*R[:4], *_ACCUMULATORS[used:])
        head, trips, body = self._split(group)
        self.emit("ldr", _X, self._x)
        self.extend(op("ldr", total, Mem(_W, self._w_at + 4 * number)) for number, total in enumerate(sums[-1]))
        self._w_at += 4 * group.measures
        self.extend_allocated(self._steps(group, sums, range(head)), free)
        if trips:
            if not head:
                self.extend(op("mov", *pair) for totals in sums[:-1] for pair in zip(totals, sums[-1], strict=True))
            with self.loop(trips) as top:
                steps = self._steps(group, sums, range(head, head + body), is_first=False)
                self.extend_allocated(steps, free)
                self.emit("ldr", R[0], self._x_end)
                self.add(_X, 4 * body)
                self.add(_W, 4 * body * len(group.words))
                self.extend([op("cmp", _X, R[0]), op("bne", top)])
        self._w_at += 4 * head * len(group.words)
        self._store(group, sums, free, closes_loop)

    def _steps(
        self, group: Group, sums: Sequence[Sequence[Reg]], steps: range, is_first: bool = True
    ) -> Iterator[Instruction]:
        """In the very first step, every pixel starts from the biases, which are in the last pixel's accumulators."""
        for step in steps:
            for number, (lanes, part) in enumerate(group.parts()):
                weights = word(_W, self._w_at + 4 * (step * len(group.words) + number))
                narrowing = [[], *([line] for line in lanes.narrowing(weights))]
                for measure, lines in enumerate(narrowing, part.start):
                    yield from lines
                    for pixel, totals in enumerate(sums):
                        start = sums[-1 if is_first and not step else pixel][measure]
                        yield op(
                            "smlad", totals[measure], word(_X, pixel * self._patch_bytes + 4 * step), weights, start
                        )

    def _store(self, group: Group, sums: Sequence[Sequence[Reg]], free: Sequence[Reg], closes_loop: bool) -> None:
        product, output = self._product, self._product.output
        self.extend_allocated(self._separated(group, sums), free)
        addend = free[0]
        if output.addend:
            self.set(addend, output.addend)
            free = free[1:]
        slots = output.multiplier_slots(group.scales, product.is_uniform)
        code = output.stored(
            [[totals[measure] for measure, _ in group.results] for totals in sums],
            [word(_W, self._w_at + 4 * slot) for slot in slots],
            group.scales,
            addend,
            [Mem(_X, self._y_at + pixel * product.out_step) for pixel in range(self._pixels)],
            product.stores_words,
        )
        self._w_at += 4 * len(set(slots))
        self._y_at += group.channels * self._size
        self.emit("ldr", _X, self._y)
        if not closes_loop:
            self.extend_allocated(code, free)
            return
        if code[-1].operands[-1] == Mem(_X, 0):
            code[-1] = op(code[-1].name, code[-1].operands[0], Mem(_X, self._y_at, "after"))
            self._y_at = 0
        self.extend_allocated(code, free)
        self.add(_X, self._y_at)
        self.add(_W, self._w_at)
        self._w_at = self._y_at = 0
        self.extend([op("str", _X, self._y), op("ldr", R[0], self._w_end), op("cmp", _W, R[0])])

    def _separated(self, group: Group, sums: Sequence[Sequence[Reg]]) -> Iterator[Instruction]:
        for pixel, totals in enumerate(sums):
            for lanes, part in group.parts():
                yield from lanes.separating(totals[part])
                for (measure, scale), amount in zip(lanes.results, lanes.lowered, strict=True):
                    if amount:
                        total, missing = totals[part][measure], Value("ldr", self._sums[pixel, amount])
                        yield op("add", total, total, missing, Shift("lsl", scale))
