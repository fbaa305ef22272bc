"""The C that restores bit-packed tables in scratch. `bit_packing` describes the format."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache

from qonnx_tools.codegen.asm.routine import Routine
from qonnx_tools.codegen.drivers.bit_packing import LANES_MARK, Fields, Packing
from qonnx_tools.codegen.emit.unit import TranslationUnit, render
from qonnx_tools.codegen.portable.function import Function
from qonnx_tools.targets import Work
from qonnx_tools.targets.work import Listing

_GROUP = 8
"""So many words of weights take a whole number of packed ones, whatever their width."""
_UNROLLED_WIDTHS = range(3, 9)

_WEIGHTS = """
    const uint32_t *NAME(const uint32_t *QONNX_RESTRICT packed, uint32_t *QONNX_RESTRICT out,
                         const uint32_t *run, uint32_t bits) {
        const uint32_t lane = run[0] >> 6 & 31, ones = lane == 8 ? 0x01010101 : lane == 4 ? 0x11111111 : 0x00010001;
        const uint32_t mask = (ones << bits) - ones, base = run[1] - (ones << (bits - 1)), flip = run[2];
        const uint32_t *const end = out + (run[0] >> 12);
        uint32_t at = 0;
    % if groups
        const uint32_t *const last = out + (run[0] >> 12 & ~{{group - 1}}u);
        switch (lane == 8 && out != last ? bits : 0) {
    % for width, words in groups.items()
        case {{width}}:
            do {
    % for word in words
                out[{{loop.index0}}] = ({{word}} + base) ^ flip;
    % endfor
                packed += {{width}}, out += {{group}};
            } while (out != last);
            break;
    % endfor
        default:
            break;
        }
    % endif
        while (out != end) {
            uint32_t lanes = *packed >> at;
            at += bits;
            if (at >= lane) {
                at -= lane, packed++;
                if (at) lanes ^= *packed << (bits - at);
            }
            *out++ = ((lanes & mask) + base) ^ flip;
        }
        return packed + (at != 0);
    }
"""

_UNPACK = """
    const uint32_t *NAME(const uint32_t *fields, const uint32_t *layout, void *scratch) {
        const uint32_t *packed = fields + *layout++, *run = layout + 1;
        uint32_t *out = (uint32_t *)scratch, at = 0;
        for (uint32_t records = *layout; records;) {
            const uint32_t head = *run, shift = head >> 6 & 63, bits = head & 63;
            if (!head) { /* The next record, or the next part. */
                if (!--records) layout = run + 1, records = *layout;
                run = layout + 1;
                continue;
            }
            uint32_t *const end = out + (head >> 12);
            do {
                const uint32_t *const word = fields + at / 32;
                const uint32_t field = (word[0] >> at % 32 | word[1] << 1 << ~at % 32) & ((2u << (bits - 1)) - 1);
                at += bits;
                if (shift < {{mark}}) *out++ = (field << shift) + run[1];
                else packed = WEIGHTS(packed, out, run++, field + 1), out = end;
            } while (out != end);
            run += 2;
        }
        return packed;
    }
"""

# What gcc 12.2 makes of those, counted on the Cortex-M4, the Cortex-M0+ and RV32.
_CODE_BYTES = 400
_UNROLLED_CODE_BYTES = 1550
_EACH_CALL = Work(operations=24, jumps=3)
_EACH_RUN = Work(operations=14, loads=2, jumps=2, spills=8)
_EACH_LANES = Work(operations=40, loads=6, jumps=4, spills=20)
_EACH_FIELD = Work(operations=14, loads=3, stores=1, jumps=1, spills=8)
_EACH_WORD = Work(operations=13, loads=1.5, stores=1, jumps=1.7, spills=2.5)
_EACH_GROUP = Work(operations=36, loads=5, stores=2, iterations=1, spills=18)
_LOOP_BYTES = 56
_GROUP_BYTES = 180
_WORKS_KEPT = 256


def _group_words(width: int) -> list[str]:
    """C for each word of a group, from the packed words."""
    words = []
    for number in range(_GROUP):
        place, offset = divmod(number * width, 8)
        lanes = f"packed[{place}] >> {offset}" if offset else f"packed[{place}]"
        if offset + width > 8:
            lanes = f"({lanes} ^ packed[{place + 1}] << {8 - offset})"
        words.append(f"({lanes} & mask)" if width < 8 else lanes)
    return words


@cache
def _routine(is_unrolled: bool) -> Routine:
    groups = {width: _group_words(width) for width in _UNROLLED_WIDTHS if is_unrolled}
    weights = Routine(
        hint="unpack_weights", text=render(_WEIGHTS, group=_GROUP, groups=groups), size=0, per_call=Work()
    )
    return Function(
        hint="unpack",
        text=render(_UNPACK, mark=LANES_MARK),
        callees=(("WEIGHTS", weights),),
        size=_UNROLLED_CODE_BYTES if is_unrolled else _CODE_BYTES,
        per_call=_EACH_CALL,
        stack=112,
    )


@dataclass(frozen=True)
class Unpacker:
    packing: Packing
    is_unrolled: bool
    """Whether it has straight code for each width, which is three times as fast and four times as long."""

    @property
    def routine(self) -> Routine:
        """All layers share it."""
        return _routine(self.is_unrolled)

    @cached_property
    def work(self) -> Work:
        """Of one call."""
        runs = fields = lanes = groups = words = 0
        for records, share in self.packing.parts:
            runs += share * len(records.runs)
            fields += share * sum(run.words if isinstance(run, Fields) else 1 for run in records.runs)
            for run in records.lanes:
                own_groups = run.words // _GROUP if self.is_unrolled and run.form.bits == 8 else 0
                lanes += share
                groups += share * own_groups
                words += share * (run.words - own_groups * _GROUP)
        return _work(self.is_unrolled, runs, fields, lanes, groups, words)

    def call(self, unit: TranslationUnit, packed: str, layout: str, scratch: str) -> str:
        """A C expression, whose value is where the next call goes on. `packed` and `layout` point to words."""
        return f"{self.routine.add_to(unit)}({packed}, {layout}, {scratch})"


def title_of(unpackers: Sequence[Unpacker]) -> str:
    widths = sorted({int(width) for each in unpackers for run in each.packing.lanes for width in run.widths})
    if not widths:
        return "packed constants"
    return f"packed in {widths[0]} bits" if len(widths) == 1 else f"packed in {widths[0]} to {widths[-1]} bits"


def may_unroll(packing: Packing) -> tuple[bool, ...]:
    """The values of `is_unrolled` that are worth pricing."""
    has_groups = any(run.words >= _GROUP and run.form.bits == 8 for run in packing.lanes)
    return (False, True) if has_groups else (False,)


@lru_cache(_WORKS_KEPT)
def _work(is_unrolled: bool, runs: int, fields: int, lanes: int, groups: int, words: int) -> Work:
    work = _routine(is_unrolled).work() + runs * _EACH_RUN + lanes * _EACH_LANES
    loops = (_EACH_FIELD, fields, _LOOP_BYTES), (_EACH_WORD, words, _LOOP_BYTES), (_EACH_GROUP, groups, _GROUP_BYTES)
    for trip, trips, size in loops:  # With the code that each fetches, for a chip with no cache.
        work += trips * (trip + Work(listings=((Listing(fetches={size: trip.compiled_bytes}), 1),)))
    return work
