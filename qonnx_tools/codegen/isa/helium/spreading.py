"""Copying a row of small pixels to places that lie apart, a vector of them at a time. That serves column strips.

Registers:

    r0, r1, r2  the source, the result and the rows
    r3          the addend
    r12         spare
    q0          as many pixels as a vector holds
    q1          the offset of each of their bytes in the result

Its loop, for five pixels of three bytes that go nine bytes apart:

    vpst
    vldrbt.u8  q0, [r0], #15
    vadd.i8    q0, q0, r3
    vpst
    vstrbt.8   q0, [r1, q1]
    add        r1, r1, #45
"""

from functools import lru_cache

from qonnx_tools.codegen.asm.routine import Routine
from qonnx_tools.codegen.asm.thumb import R
from qonnx_tools.codegen.drivers.copy import COPY
from qonnx_tools.codegen.drivers.strips import StripCopy
from qonnx_tools.codegen.isa.helium.assembler import VECTOR_BYTES, Helium, Q, predicated
from qonnx_tools.fixedpoint import BYTE_MAX, divide_up
from qonnx_tools.targets import Work
from qonnx_tools.targets.instructions import Mem, op

_SOURCE, _RESULT, _ROWS, _ADDEND = R[:4]
_SPARE = R[12]
_DATA, _OFFSETS = Q[:2]
_LARGEST_PIXEL = 3
"""In bytes. A scatter takes as long as copying two pixels one by one, so it must hold several."""


def can_spread(copy: StripCopy) -> bool:
    """For a copy that does not widen its codes."""
    if copy.dtype.itemsize > 1 or copy.length > _LARGEST_PIXEL or copy.row.source != copy.length:
        return False
    pixels = VECTOR_BYTES // copy.length
    return copy.row.trips >= pixels and (pixels - 1) * copy.row.result + copy.length - 1 <= BYTE_MAX


@lru_cache(maxsize=256)
def spread_routine(hint: str, copy: StripCopy, addend: int) -> Routine:
    """Takes COPY."""
    asm = Helium()
    asm.reserve(_SOURCE, _RESULT, _ROWS, _ADDEND, _DATA, _OFFSETS)
    pixels = VECTOR_BYTES // copy.length
    vectors, rest = divmod(copy.row.trips, pixels)

    def choose_lanes(count: int) -> None:
        if count * copy.length < VECTOR_BYTES:
            asm.set_tail_predicate(count * copy.length, 8, _SPARE)

    def spread(count: int) -> None:
        load = op("vldrb.u8", _DATA, Mem(_SOURCE))
        store = op("vstrb.8", _DATA, Mem(_RESULT), _OFFSETS)
        if count * copy.length < VECTOR_BYTES:
            load = predicated(load)
            store = predicated(store)
        code = [load, op("vadd.i8", _DATA, _DATA, _ADDEND), store] if addend else [load, store]
        asm.extend_scheduled(code, moves={_SOURCE: count * copy.length, _RESULT: count * copy.row.result})
        asm.charge(Work(unaligned=1))

    # Lane i holds a byte of pixel i / length, and goes to i + pixel * (step - length).
    asm.set(_SPARE, 0)
    asm.emit("vidup.u8", _OFFSETS, _SPARE, 1)
    if copy.length > 1:
        asm.emit("vmov.i8", _DATA, divide_up(BYTE_MAX + 1, copy.length))
        asm.emit("vmulh.u8", _DATA, _DATA, _OFFSETS)
    asm.set(_SPARE, copy.row.result - copy.length)
    asm.emit("vmla.s8", _OFFSETS, _DATA if copy.length > 1 else _OFFSETS, _SPARE)
    if addend:
        asm.set(_ADDEND, addend)
    with asm.count_down(_ROWS):
        choose_lanes(pixels)
        with asm.low_overhead_repeat(vectors):
            spread(pixels)
        if rest:
            choose_lanes(rest)
            spread(rest)
        asm.add(_SOURCE, copy.source_step - copy.row.trips * copy.length)
        asm.add(_RESULT, copy.strip_step - copy.row.trips * copy.row.result)
    return asm.finish(hint, COPY)
