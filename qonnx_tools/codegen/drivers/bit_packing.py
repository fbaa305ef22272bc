"""Bit packing: a kernel's table in the bits that its values need. `unpacking` has the C that restores it.

A table is taken as it is, so any weight format can be packed. It is cut into *records* of one layout, which for a GEMM
are its panels. A record is a few *runs* of words:

- `Fields` are constants, such as biases. A word is `(field << shift) + base`, and the fields lie end to end.
- `Lanes` are weights, in the nibbles, bytes or halfwords of each word. They stay in their lanes, so a shift and a mask
  unpack all of a word's at once. Each record has a width of its own for them.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple, Self

import numpy as np

from qonnx_tools.codegen.drivers.packing import Words
from qonnx_tools.fixedpoint import Array, Integers, divide_up

WIDTH_BITS = 4
"""Of the field that gives the width of a record's lanes, less one."""
LANES_MARK = 32
"""In a run's description, a shift of this much and more stands for lanes of the further bits."""
_FIELDS_DESCRIPTION_BITS = 64
_MOST_EDGE_WORDS = 48
"""Of constants, before a record's weights and after them."""
_SAMPLED_WORDS = 1024
"""That tell how the lanes hold their weights."""
_LONGEST_GUESSED_RECORD = 40
_TABLES_KEPT = 256

Shape = tuple[int, int]
"""A count of records, and the words of each."""


class LaneForm(NamedTuple):
    """A word with the weights `w` is `(centre + sum(w[k] << k * bits)) ^ flip`."""

    bits: int
    centre: int
    flip: int

    @property
    def ones(self) -> int:
        """The lowest bit of each lane."""
        return 0xFFFFFFFF // ((1 << self.bits) - 1)

    def widths(self, words: Words) -> Integers:
        """For each word, the bits that hold all of its weights."""
        signs = np.uint32(self.ones << (self.bits - 1))
        weights = ((words ^ np.uint32(self.flip)) - np.uint32(self.centre) + signs) ^ signs
        negative = ((weights & signs) >> (self.bits - 1)) * np.uint32((1 << self.bits) - 1)
        magnitudes = weights ^ negative
        for half in (16, 8, 4):
            if half >= self.bits:
                magnitudes |= magnitudes >> half
        return _bit_length(magnitudes & np.uint32((1 << self.bits) - 1)) + 1


_FORMS = (
    LaneForm(8, centre=0x80808080, flip=0x80808080),  # Signed bytes.
    LaneForm(8, centre=0x80808080, flip=0),  # Bytes with an offset of 128.
    LaneForm(8, centre=0x80008000, flip=0x80008000),  # Halfwords of `low + 256 * high`.
    LaneForm(8, centre=0x80808080, flip=0x80008000),  # The same, with that offset in the low byte.
    LaneForm(16, centre=0x80008000, flip=0x80008000),  # Halfwords, likewise.
    LaneForm(16, centre=0x80008000, flip=0),
    LaneForm(4, centre=0x88888888, flip=0x88888888),  # Nibbles, likewise.
    LaneForm(4, centre=0x88888888, flip=0),
    LaneForm(4, centre=0x80008000, flip=0x80008000),
)


class Fields(NamedTuple):
    words: int
    bits: int
    shift: int
    base: int

    @classmethod
    def holding(cls, words: int, least: int, greatest: int, differing: int) -> Self:
        """For signed values, of which only the bits in `differing` vary."""
        shift = max((differing & -differing).bit_length() - 1, 0)
        return cls(words, max(((greatest - least) >> shift).bit_length(), 1), shift, least & 0xFFFFFFFF)

    @property
    def description(self) -> list[int]:
        return [self.words << 12 | self.shift << 6 | self.bits, self.base]


class Lanes(NamedTuple):
    words: int
    form: LaneForm
    widths: Integers
    """For each record."""

    @property
    def description(self) -> list[int]:
        return [self.words << 12 | (LANES_MARK + self.form.bits) << 6 | WIDTH_BITS, self.form.centre, self.form.flip]

    @property
    def packed_words(self) -> Integers:
        """For each record."""
        return np.asarray(-(-self.words * self.widths // self.form.bits))

    def pack(self, words: Words, width: int) -> Words:
        """Each lane is a stream of bits that goes on in the same lane of the next word.

        Where a weight straddles two words, the unpacker joins them by an exclusive or, and masks only the result. That
        lets in bits of the neighbouring lanes. They are known here, so the stream is corrected until they cancel.
        """
        form = self.form
        wanted = (words ^ np.uint32(form.flip)) - np.uint32(form.centre) + np.uint32(form.ones << (width - 1))
        places, offsets = np.divmod(np.arange(self.words, dtype=np.uint32) * width, np.uint32(form.bits))
        in_first = np.minimum(form.bits - offsets, width)
        ones = np.uint32(form.ones)
        packed = np.zeros(divide_up(self.words * width, form.bits) + 1, np.uint32)
        while True:
            straddled = np.where(in_first < width, packed[places + 1] << in_first, np.uint32(0))
            errors = ((packed[places] >> offsets) ^ straddled ^ wanted) & (ones * np.uint32(2**width - 1))
            if not errors.any():
                return packed[:-1]
            first_part = errors & ((ones << in_first) - ones)
            np.bitwise_xor.at(packed, places, first_part << offsets)
            np.bitwise_xor.at(packed, places + 1, (errors ^ first_part) >> in_first)


@dataclass(frozen=True, eq=False)
class Records:
    """Records of one layout, as [record, word]."""

    table: Words
    runs: Sequence[Fields | Lanes]

    @classmethod
    def of(cls, table: Words) -> Self:
        span = _best_lanes(table)
        if span is None:
            return cls(table, _fields_of(table))
        first, run, _ = span
        return cls(table, [*_fields_of(table[:, :first]), run, *_fields_of(table[:, first + run.words :])])

    @classmethod
    def guessed(cls, table: Words) -> Self:
        """For a flat table, with whichever size of record packs it best."""
        sizes = [size for size in range(1, min(_LONGEST_GUESSED_RECORD, table.size - 1) + 1) if not table.size % size]
        choices = (cls.of(table.reshape(-1, size)) for size in (table.size, *sizes))
        return min(choices, key=lambda records: Packing((Part(records, len(records.table)),)).nbytes)

    @property
    def lanes(self) -> list[Lanes]:
        return [run for run in self.runs if isinstance(run, Lanes)]

    @property
    def field_bits(self) -> int:
        """In one record."""
        return sum(WIDTH_BITS if isinstance(run, Lanes) else run.words * run.bits for run in self.runs)

    @cached_property
    def fields(self) -> Array:
        """[record, bit], with the lowest bit of each field first."""
        columns = []
        for run, words in self._pieces:
            if isinstance(run, Lanes):
                values, bits = run.widths[:, None] - 1, WIDTH_BITS
            else:
                values, bits = (words - np.uint32(run.base)).astype(np.int64) >> run.shift, run.bits
            columns.append((values[..., None] >> np.arange(bits) & 1).reshape(len(words), -1))
        return np.hstack(columns).astype(np.uint8)

    def packed_lanes(self, number: int) -> list[Words]:
        """Those of one record."""
        return [
            run.pack(words[number], int(run.widths[number])) for run, words in self._pieces if isinstance(run, Lanes)
        ]

    @cached_property
    def _pieces(self) -> list[tuple[Fields | Lanes, Words]]:
        ends = np.cumsum([run.words for run in self.runs])
        return list(zip(self.runs, np.hsplit(self.table, ends[:-1]), strict=True))


class Part(NamedTuple):
    records: Records
    share: int
    """How many of them one call of the unpacker restores."""


@dataclass(frozen=True)
class Packing:
    """Tables that are unpacked end to end. That takes `calls` calls, each of which restores a share of every part.

    In flash there is the layout, then for each call its fields and its lanes, and last a word that may be read ahead.
    """

    parts: tuple[Part, ...]

    @property
    def calls(self) -> int:
        return len(self.parts[0].records.table) // self.parts[0].share

    @cached_property
    def layout(self) -> Words:
        """The words of a call's fields. For each part its count of records, its runs and a zero. Another zero."""
        words = [divide_up(sum(share * records.field_bits for records, share in self.parts), 32)]
        for records, share in self.parts:
            words += [share, *(word for run in records.runs for word in run.description), 0]
        return np.array([*words, 0], np.uint32)

    @property
    def lanes(self) -> list[Lanes]:
        return [run for part in self.parts for run in part.records.lanes]

    @cached_property
    def nbytes(self) -> int:
        lane_words = sum(int(run.packed_words.sum()) for run in self.lanes)
        return 4 * (len(self.layout) + self.calls * int(self.layout[0]) + lane_words + 1)

    @cached_property
    def words(self) -> Words:
        pieces = [self.layout]
        for call in range(self.calls):
            shares = [(records, range(call * share, (call + 1) * share)) for records, share in self.parts]
            bits = np.concatenate([records.fields[numbers] for records, numbers in shares], axis=None)
            pieces.append(np.packbits(np.pad(bits, (0, -len(bits) % 32)), bitorder="little").view("<u4"))
            pieces += [
                words for records, numbers in shares for number in numbers for words in records.packed_lanes(number)
            ]
        return np.concatenate([*pieces, np.zeros(1, np.uint32)])


def parts_of(table: Words, shapes: Sequence[Shape], calls: int = 1) -> tuple[Part, ...]:
    """For a table that is unpacked in so many calls, each of which gives records of these shapes in turn.

    With no shapes, the size of a record is guessed.
    """
    return _parts_of(table.tobytes(), tuple(shapes), calls)


@lru_cache(_TABLES_KEPT)
def _parts_of(content: bytes, shapes: tuple[Shape, ...], calls: int) -> tuple[Part, ...]:
    table = np.frombuffer(content, np.uint32).reshape(calls, -1)
    if not shapes:
        records = Records.guessed(table[0]) if calls == 1 else Records.of(table)
        return (Part(records, len(records.table) // calls),)
    pieces = np.hsplit(table, np.cumsum([count * size for count, size in shapes])[:-1])
    pairs = zip(pieces, shapes, strict=True)
    return tuple(Part(Records.of(piece.reshape(-1, size)), count) for piece, (count, size) in pairs if count * size)


class _Span(NamedTuple):
    first: int
    lanes: Lanes
    saved_bits: int


def _bit_length(values: Integers | Words) -> Integers:
    return np.frexp(values)[1].astype(np.int64)


def _bits_as_fields(table: Words) -> Integers:
    """About what each word of a record would take, with a few bits more for the time that a field takes."""
    magnitudes = np.abs(table.view(np.int32).astype(np.int64))
    used = np.bitwise_or.reduce(magnitudes, axis=0)
    return _bit_length(used) - _bit_length(used & -used) + 4


def _best_lanes(table: Words) -> _Span | None:
    """The one run of each record that saves most as lanes. Two forms can look alike, so both are tried."""
    sample = table.ravel()[:_SAMPLED_WORDS]
    as_fields = _bits_as_fields(sample[None])
    forms = sorted(_FORMS, key=lambda form: int(np.minimum(form.widths(sample) * (32 // form.bits), as_fields).sum()))
    field_bits = len(table) * _bits_as_fields(table)
    best = max((_best_span(table, form, field_bits) for form in forms[:2]), key=lambda span: span.saved_bits)
    return best if best.saved_bits > len(table) * (WIDTH_BITS + 16) else None  # Half a word is left over, on average.


def _best_span(table: Words, form: LaneForm, field_bits: Integers) -> _Span:
    widths = form.widths(table)
    # The run grows to both sides from a word that surely holds weights. One constant in it would widen them all.
    seed = int(np.argmax(field_bits - widths.sum(0) * (32 // form.bits)))
    size = table.shape[1]
    firsts = np.arange(min(seed, _MOST_EDGE_WORDS) + 1)
    ends = np.arange(max(seed + 1, size - _MOST_EDGE_WORDS), size + 1)
    to_the_left = np.maximum.accumulate(widths[:, seed::-1], axis=1)[:, seed - firsts]
    to_the_right = np.maximum.accumulate(widths[:, seed:], axis=1)[:, ends - 1 - seed]
    run_widths = np.maximum(to_the_left.astype(np.uint8)[:, :, None], to_the_right.astype(np.uint8)[:, None, :])
    lane_bits = run_widths.sum(0, dtype=np.int64) * (ends - firsts[:, None]) * (32 // form.bits)
    before = np.concatenate([[0], np.cumsum(field_bits)])
    saved = before[ends] - before[firsts, None] - lane_bits
    left, right = np.unravel_index(np.argmax(saved), saved.shape)
    first = int(firsts[left])
    lanes = Lanes(int(ends[right]) - first, form, run_widths[:, left, right].astype(np.int64))
    return _Span(first, lanes, int(saved[left, right]))


def _fields_of(table: Words) -> list[Fields]:
    """Neighbouring words share a run, unless that wastes more than the description of another takes."""
    runs: list[Fields] = []
    extent = (0, 0, 0)
    for own in _column_extents(table):
        alone = Fields.holding(1, *own)
        if runs:
            joint = min(extent[0], own[0]), max(extent[1], own[1]), extent[2] | own[2] | (extent[0] ^ own[0])
            joined = Fields.holding(runs[-1].words + 1, *joint)
            wasted = joined.words * joined.bits - runs[-1].words * runs[-1].bits - alone.bits
            if joined.bits <= 32 and wasted * len(table) <= _FIELDS_DESCRIPTION_BITS:
                runs[-1] = joined
                extent = joint
                continue
        runs.append(alone)
        extent = own
    return runs


def _column_extents(table: Words) -> Iterator[tuple[int, int, int]]:
    """The arguments of `Fields.holding` for each word of a record."""
    values = table[0].view(np.int32) + (table - table[0]).view(np.int32).astype(np.int64)  # They may wrap round.
    differing = np.bitwise_or.reduce(table ^ table[0], axis=0)
    return zip(values.min(0).tolist(), values.max(0).tolist(), differing.tolist(), strict=True)
