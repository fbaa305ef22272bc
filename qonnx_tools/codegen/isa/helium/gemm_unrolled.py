"""The GEMM microkernel for layers with few taps and channels. All the channels of a tile are straight code.

In such a layer, the loops of `LoopedGemm` within a tile would take a fifth of the time.

The table is `UnrolledWeights`. For int8, it is

    for each two channels:  int32 bias[2], and for each of at most two steps int8 weights[2][16]
    int32 multipliers[channels, rounded up to 8]

Registers:

    r0, r2 / r4, r6 / r8, r10   the accumulators of pixels 0 / 1 / 2
    r1    the table
    r3    the patches
    r5    the output
    r7    the output's zero point
    r9    the spilled accumulators on the stack, with a row for each pixel
    r11   the taps of a patch, for tail predication
    r12   the channels after the last whole eight, likewise
    lr    tiles left
    q0-7  temporaries: first the patches, which stay until all panels are done

One panel of one step, with the patches in q0 to q2 and rows of 32 bytes:

    vldrw.u32    w0, [r1, #8]
    vldrw.u32    w1, [r1, #24]
    ldrd         r0, r2, [r1]
    vmladava.s8  r0, q0, w0
    vmladava.s8  r2, q0, w1
    strd         r0, r2, [r9]
    ldrd         r4, r6, [r1]
    vmladava.s8  r4, q1, w0
    vmladava.s8  r6, q1, w1
    strd         r4, r6, [r9, #32]
    ...
"""

from qonnx_tools.codegen.asm.routine import Routine
from qonnx_tools.codegen.asm.thumb import LR, SP, R
from qonnx_tools.codegen.drivers.gemm import GEMM
from qonnx_tools.codegen.isa.helium.assembler import VECTOR_BYTES, WORD_LANES, Helium, Q, predicated, vector_store
from qonnx_tools.codegen.isa.helium.epilogue import EPILOGUE_CHANNELS
from qonnx_tools.codegen.isa.helium.gemm_spec import ACCUMULATOR_PAIRS, GemmSpec, WeightPair
from qonnx_tools.codegen.isa.helium.packing import UnrolledWeights
from qonnx_tools.fixedpoint import round_up
from qonnx_tools.targets.instructions import Instruction, Mem, Value, op, temporary

_TABLE = R[1]
_PATCHES = R[3]
_Y = R[5]
_ZERO_POINT = R[7]
_SPILLED = R[9]
_TAPS = R[11]
_TAIL_CHANNELS = R[12]


class UnrolledGemm(Helium):
    def __init__(self, spec: GemmSpec, weights: UnrolledWeights, mr: int) -> None:
        super().__init__()
        self._spec = spec
        self._weights = weights
        self._panel = weights.panel
        self._mr = mr
        self._row_bytes = 4 * round_up(weights.channels, EPILOGUE_CHANNELS)

    def routine(self) -> Routine:
        weights = self._weights
        self.reserve(_TABLE, _PATCHES, _Y, _ZERO_POINT, _SPILLED, _TAPS, _TAIL_CHANNELS, LR)
        for pair in ACCUMULATOR_PAIRS:
            self.reserve(*pair)
        self._set_registers()

        tile = self._load_patches()
        for number, (channel, _) in enumerate(weights.pairs):
            tile += self._sum_panel(channel, Mem(_TABLE, number * self._panel.nbytes))
        if weights.channels % EPILOGUE_CHANNELS:
            tile.append(op("vctp.32" if weights.short_tail else "vctp.16", _TAIL_CHANNELS))
        for first in range(0, weights.channels, EPILOGUE_CHANNELS):
            tile += self._requantize(first)

        moves = {_PATCHES: self._mr * self._spec.patch_bytes, _Y: self._mr * self._spec.out_bytes, _TABLE: 0}
        with self.low_overhead_loop(LR, trips=1, is_counted=True):
            self.extend_scheduled(tile, Q, moves)
        return self.finish("gemm", GEMM)

    def _set_registers(self) -> None:
        patches, y, table, tiles = R[:4]
        # In this order, each argument is read before its register is written.
        self.emit("mov", LR, tiles)
        self.emit("mov", _PATCHES, patches)
        self.emit("mov", _Y, y)
        self.emit("mov", _TABLE, table)
        self.add(_SPILLED, self.slot(self._mr * self._row_bytes // 4), SP)
        self.set(_ZERO_POINT, self._spec.epilogue.encoding.zero_point)
        self.set(_TAIL_CHANNELS, self._weights.channels % EPILOGUE_CHANNELS)
        self.set(_TAPS, self._panel.kc)

    def _load_patches(self) -> list[Instruction]:
        spec = self._spec
        loads = [
            op(spec.patch_load, _patch(pixel, step), Mem(_PATCHES, pixel * spec.patch_bytes + spec.step_offset(step)))
            for pixel in range(self._mr)
            for step in range(self._panel.steps)
        ]
        if spec.predicates_patches:
            return [op(f"vctp.{self._panel.lane_bits}", _TAPS), *map(predicated, loads)]
        return loads

    def _sum_panel(self, channel: int, start: Mem) -> list[Instruction]:
        """`channel` is the first of its two."""
        panel = self._panel
        code = []
        for step in range(panel.steps):
            weights = WeightPair.temporary((channel, step))
            code += weights.load(panel, start.moved(panel.bias_bytes + step * panel.step_bytes))
            for pixel, accumulators in enumerate(ACCUMULATOR_PAIRS[: self._mr]):
                if step == 0:
                    code.append(op("ldrd", *accumulators, start))
                code += weights.accumulate(panel, accumulators, _patch(pixel, step))
                if step == panel.steps - 1:
                    code.append(op("strd", *accumulators, self._spilled(pixel, self._word_of(channel))))
        return code

    def _word_of(self, channel: int) -> int:
        """Its place in a spilled row, which is in the order that the epilogue takes: `even_then_odd`."""
        if channel >= self._weights.interleaved:
            return channel
        within = channel % EPILOGUE_CHANNELS
        lane, is_odd = divmod(within, 2)
        return channel - within + (WORD_LANES + lane if is_odd else lane)

    def _spilled(self, pixel: int, word: int) -> Mem:
        return Mem(_SPILLED, pixel * self._row_bytes + 4 * word)

    def _requantize(self, first: int) -> list[Instruction]:
        """Eight channels from `first` on, or the short tail, which takes one vector instead of two."""
        weights = self._weights
        epilogue = self._spec.epilogue
        vectors = 2 if first < weights.interleaved else 1
        store_mnemonic = epilogue.store if vectors == 2 else vector_store(epilogue.encoding.bits, 32)
        is_partial = first + vectors * WORD_LANES > weights.channels

        multipliers = [temporary(("multipliers", first, number)) for number in range(vectors)]
        code = _load_vectors(multipliers, Mem(_TABLE, weights.multipliers_offset + 4 * first))
        for pixel in range(self._mr):
            accumulators = [temporary((parity, first, pixel)) for parity in ("even", "odd")]
            code += _load_vectors(accumulators[:vectors], self._spilled(pixel, first))
            code += epilogue.requantize(accumulators, multipliers, _ZERO_POINT)
            output = Mem(_Y, pixel * self._spec.out_bytes + first * epilogue.encoding.dtype.itemsize)
            store = op(store_mnemonic, accumulators[0], output)
            code.append(predicated(store) if is_partial else store)
        return code


def _patch(pixel: int, step: int) -> Value:
    return temporary(("patch", pixel, step))


def _load_vectors(vectors: list[Value], start: Mem) -> list[Instruction]:
    return [op("vldrw.u32", vector, start.moved(number * VECTOR_BYTES)) for number, vector in enumerate(vectors)]
