"""The GEMM microkernel with loops, for any depth and any number of channels. A tile is up to 3 x 2, or 1 x 4.

VMLADAV adds the dot product of two vectors to a core register. So each output is summed in a core register, spilled to
the stack, and loaded again as a lane of a vector for the epilogue:

    for each tile of mr pixels:
        for each chunk of channels:
            for each panel of nr channels:  sum over the steps, and spill
            for each eight channels:        requantize, and store

The table is `ChunkedWeights`, read once from start to end for each tile. For a 3 x 2 tile of int8, a chunk is

    16 times:  int32 bias[2], and for each step int8 weights[2][16]
    int32 multipliers[32]

Registers:

                    while summing                          in the epilogue
    r1              the table                              the same
    r3, r5, r7      the patches; often r3 serves all       the same
    r11             the chunk's first output               the same
    r0, r2, r4      accumulators                           the output of each pixel; often r0 serves all
    r6              accumulator                            the zero point
    r8, r10         accumulators                           the spilled rows of pixels 0 and 1
    r9              where this panel spills                the channels that are left, for tail predication
    r12             panels left, if lr counts steps        the spilled row of pixel 2
    lr              panels left, or iterations over steps  eights of channels left
    q0 up to q5     the patches' first vectors             q0, q1: multipliers
    the other q     temporaries                            q2 to q7: even and odd channels of each pixel

One step of a 3 x 2 tile, whose patches are 48 bytes apart:

    vldrw.u32    x, [r3, #16]
    vldrw.u32    w0, [r1, #40]
    vldrw.u32    w1, [r1, #56]
    vmladava.s8  r0, x, w0
    vmladava.s8  r2, x, w1
    vldrw.u32    x, [r3, #64]
    vmladava.s8  r4, x, w0
    vmladava.s8  r6, x, w1
    vldrw.u32    x, [r3, #112]
    vmladava.s8  r8, x, w0
    vmladava.s8  r10, x, w1
"""

from itertools import product
from typing import NamedTuple

from qonnx_tools.codegen.asm.routine import Routine
from qonnx_tools.codegen.asm.thumb import LR, SP, R
from qonnx_tools.codegen.drivers.gemm import GEMM
from qonnx_tools.codegen.isa.helium.assembler import VECTOR_BYTES, Helium, Q, predicated
from qonnx_tools.codegen.isa.helium.assembler_offsets import max_offset
from qonnx_tools.codegen.isa.helium.epilogue import EPILOGUE_CHANNELS
from qonnx_tools.codegen.isa.helium.gemm_spec import ACCUMULATOR_PAIRS, GemmSpec, WeightPair
from qonnx_tools.codegen.isa.helium.packing import ChunkedWeights
from qonnx_tools.fixedpoint import divide_up, round_up
from qonnx_tools.targets import Work
from qonnx_tools.targets.instructions import Instruction, Mem, Operand, Reg, op, temporary

_TABLE = R[1]
_PATCHES = R[3], R[5], R[7]
_ADDEND = _PATCHES[1]
"""In a tile of one pixel."""
_Y = R[11]
_SPARE = R[0]
"""Between the loops."""

# While summing.
_SPILL = R[9]
_PANELS_LEFT = R[12]

# In the epilogue.
_OUTPUTS = R[0], R[2], R[4]
_ZERO_POINT = R[6]
_SPILLED_ROWS = R[8], R[10], R[12]
_CHANNELS_LEFT = R[9]

_PATCH_VECTORS = 6
"""The q registers that two vectors of weights leave for patches."""
_PAIR_BYTES = 8
"""Of two biases or two accumulators."""
_UNALIGNED_LOADS = ("vldrb.u8", "vldrh.u16")
"""A patch is loaded with these only where its vectors may lie across words."""


class _Pair(NamedTuple):
    """Two channels of one pixel of a tile."""

    pixel: int
    number: int
    """Among the pairs of channels in a panel."""
    accumulators: tuple[Reg, Reg]


class _PatchVector(NamedTuple):
    step: int
    pixel: int


class LoopedGemm(Helium):
    def __init__(self, spec: GemmSpec, weights: ChunkedWeights, mr: int) -> None:
        super().__init__()
        self._spec = spec
        self._weights = weights
        self._panel = weights.panel
        self._mr = mr
        self._pairs = [
            _Pair(pixel, number, ACCUMULATOR_PAIRS[at])
            for at, (pixel, number) in enumerate(product(range(mr), range(weights.panel.nr // 2)))
        ]
        self._resident = _resident_vectors(weights.panel.steps, mr)
        self._patches = _patch_addresses(spec, mr)
        self._patch_pointers = list(dict.fromkeys(address.base for address in self._patches))

        self._table_start = self.local()
        self._tiles_left = self.local()
        self._channels_left = self.local()
        # The spilled accumulators have a row for each pixel. The first panel's deferred spill may fall before them.
        self._row_bytes = 4 * min(round_up(weights.channels, EPILOGUE_CHANNELS), weights.chunk)
        self.slot(_PAIR_BYTES // 4)
        self._spilled = self.slot(mr * self._row_bytes // 4)

    def routine(self) -> Routine:
        spec = self._spec
        self.reserve(_TABLE, _Y, *self._patch_pointers)
        self._take_arguments()
        if spec.patch_addend:
            self.reserve(_ADDEND)
            self.set(_ADDEND, spec.patch_addend)
        with self.count_down(self._tiles_left, _SPARE):
            self.emit("ldr", _TABLE, self._table_start)
            y_moved = self._all_chunks()
            for pointer in self._patch_pointers:
                self.add(pointer, self._mr * spec.patch_bytes)
            self.add(_Y, self._mr * spec.out_bytes - y_moved)
        return self.finish("gemm", GEMM)

    def _take_arguments(self) -> None:
        patches, y, table, tiles = R[:4]
        self.emit("str", table, self._table_start)
        self.emit("str", tiles, self._tiles_left)
        self.emit("mov", _Y, y)
        for pixel, pointer in enumerate(self._patch_pointers):
            offset = self._patches[pixel].offset
            assert isinstance(offset, int)
            self.add(pointer, pixel * self._spec.patch_bytes - offset, patches)

    def _all_chunks(self) -> int:
        """Returns the bytes by which it moves _Y."""
        weights = self._weights
        if weights.chunks == 1:
            self._sum_chunk()
            self._requantize_chunk()
            return 0
        chunk_bytes = weights.chunk * self._spec.epilogue.encoding.dtype.itemsize
        self.set(_SPARE, weights.channels)
        self.emit("str", _SPARE, self._channels_left)
        with self.loop(weights.chunks) as top:
            self._sum_chunk()
            self._requantize_chunk()
            self.add(_Y, chunk_bytes)
            self.emit("ldr", _SPARE, self._channels_left)
            self.emit("subs", _SPARE, weights.chunk)
            self.emit("str", _SPARE, self._channels_left)
            self.emit("bgt", top)
        return weights.chunks * chunk_bytes

    def _set_trips(self, counter: Reg, channels: int) -> float:
        """For a loop through this chunk, a power of two of channels at a time. Returns their mean over the chunks."""
        weights = self._weights
        total = divide_up(weights.channels, channels)
        most = weights.chunk // channels
        if weights.chunks == 1 or total % most == 0:
            self.set(counter, min(total, most))
        else:  # The last chunk has fewer: counter = min(divide_up(channels left, channels), most).
            self.emit("ldr", counter, self._channels_left)
            self.emit("add", counter, counter, channels - 1)
            self.emit("lsr", counter, counter, channels.bit_length() - 1)
            self.emit("cmp", counter, most)
            self.emit("it", "gt")
            self.emit("movgt", counter, most)
        return total / weights.chunks

    def _sum_chunk(self) -> None:
        """Leaves the accumulators of all its channels on the stack.

        The last pair of a panel is not ready when the panel ends, so its spill is deferred to the next panel. The first
        panel therefore spills rubbish, where no row has anything yet.
        """
        panel = self._panel
        self._start_chunk()
        if panel.steps <= self._spec.unroll:
            with self.low_overhead_loop(LR, self._set_trips(LR, panel.nr)):
                self._straight_steps(range(panel.steps))
        else:
            with self.loop(self._set_trips(_PANELS_LEFT, panel.nr)) as top:
                self._looped_steps()
                self.emit("subs", _PANELS_LEFT, 1)
                self.emit("bne", top)
        self.extend([self._deferred_spill()])

    def _start_chunk(self) -> None:
        """The resident vectors are loaded for each chunk, since the epilogue takes their registers."""
        code = [self._load_patch(register, vector) for vector, register in self._resident.items()]
        if self._spec.predicates_patches:  # Such a patch is one vector, and so it is resident.
            self.set_tail_predicate(self._panel.kc, self._panel.lane_bits, _SPARE)
            code = [predicated(load) for load in code]
        code += [line for register in self._resident.values() for line in self._made_signed(register)]
        code.append(op("add", _SPILL, SP, self._spilled))
        self.extend_scheduled(code, moves=dict.fromkeys(self._patch_pointers, 0))

    def _looped_steps(self) -> None:
        """One panel, with a loop over the steps that are all alike.

        Those with resident vectors come before it. The last step, which overlaps and spills, comes after it.
        """
        steps = self._panel.steps
        head = max(vector.step for vector in self._resident) + 1
        alike = max(steps - head - 1, 0)
        body = _best_body(alike, self._spec.unroll)
        trips = alike // body
        self._straight_steps(range(head))
        if trips:
            with self.low_overhead_repeat(trips):
                self._straight_steps(range(head, head + body), is_loop_body=True)
        self._straight_steps(range(head + trips * body, steps), looped=trips * body)

    def _straight_steps(self, steps: range, is_loop_body: bool = False, looped: int = 0) -> None:
        """A loop's body moves the patch pointers on. The code after `looped` such steps moves them back."""
        panel = self._panel
        vector_bytes = panel.kr * self._spec.element_bytes
        patches_moved = looped * vector_bytes
        table_offset = panel.bias_bytes if 0 in steps else 0
        code = []
        for step in steps:
            code += self._step(step, table_offset, patches_moved)
            table_offset += panel.step_bytes

        if self._spec.patch_load in _UNALIGNED_LOADS:
            self.charge(Work(unaligned=sum(line.name == self._spec.patch_load for line in code)))
        moves = dict.fromkeys(self._patch_pointers, len(steps) * vector_bytes if is_loop_body else -patches_moved)
        moves[_TABLE] = table_offset
        moves[_SPILL] = 4 * panel.nr if panel.steps - 1 in steps else 0
        self.extend_scheduled(code, Q[len(self._resident) :], moves)

    def _step(self, step: int, table_offset: int, patches_moved: int) -> list[Instruction]:
        """Each vector is loaded where it is first needed, so that few are live at once."""
        panel = self._panel
        code = []
        for pair in self._pairs:
            is_deferred = pair == self._pairs[-1]
            if step == 0:
                if is_deferred:
                    code.append(self._deferred_spill())
                code.append(op("ldrd", *pair.accumulators, Mem(_TABLE, pair.number * _PAIR_BYTES)))

            vector = _PatchVector(step, pair.pixel)
            patch = self._resident.get(vector) or temporary(vector)
            if pair.number == 0 and vector not in self._resident:
                code += [self._load_patch(patch, vector, patches_moved), *self._made_signed(patch)]
            weights = WeightPair.temporary((step, pair.number))
            if pair.pixel == 0:
                pair_bytes = 2 * panel.step_bytes // panel.nr
                code += weights.load(panel, Mem(_TABLE, table_offset + pair.number * pair_bytes))

            code += weights.accumulate(panel, pair.accumulators, patch)
            if step == panel.steps - 1 and not is_deferred:
                code.append(op("strd", *pair.accumulators, self._spill_address(pair)))
        return code

    def _load_patch(self, result: Operand, vector: _PatchVector, patches_moved: int = 0) -> Instruction:
        address = self._patches[vector.pixel].moved(self._spec.step_offset(vector.step) - patches_moved)
        return op(self._spec.patch_load, result, address)

    def _made_signed(self, patch: Operand) -> list[Instruction]:
        return [op("vadd.i8", patch, patch, _ADDEND)] if self._spec.patch_addend else []

    def _spill_address(self, pair: _Pair) -> Mem:
        return Mem(_SPILL, pair.pixel * self._row_bytes + pair.number * _PAIR_BYTES)

    def _deferred_spill(self) -> Instruction:
        """Of the last pair of the panel before this one."""
        pair = self._pairs[-1]
        return op("strd", *pair.accumulators, self._spill_address(pair).moved(-4 * self._panel.nr))

    def _requantize_chunk(self) -> None:
        """The table is at the chunk's multipliers, and ends at the next chunk."""
        spec = self._spec
        channels = self._weights.channels
        has_tail = channels % EPILOGUE_CHANNELS > 0
        outputs = self._point_at_rows()

        body = []
        if spec.shared_multiplier is not None:
            multipliers = Q[0], Q[0]
            self.set(_CHANNELS_LEFT, spec.shared_multiplier)
            self.emit("vdup.32", Q[0], _CHANNELS_LEFT)
        else:
            multipliers = Q[0], Q[1]
            body += [op("vldrw.u32", vector, Mem(_TABLE, VECTOR_BYTES, "after")) for vector in multipliers]
        if has_tail:
            if self._weights.chunks > 1:
                self.emit("ldr", _CHANNELS_LEFT, self._channels_left)
            else:
                self.set(_CHANNELS_LEFT, channels)
            body.append(op("vctp.16", _CHANNELS_LEFT))
            body.append(op("sub", _CHANNELS_LEFT, _CHANNELS_LEFT, EPILOGUE_CHANNELS))
        self.set(_ZERO_POINT, spec.epilogue.encoding.zero_point)
        for pixel, output in enumerate(outputs):
            body += self._requantize_pixel(pixel, multipliers, output, has_tail)

        if channels <= EPILOGUE_CHANNELS:
            self.extend_scheduled(body)
            return
        stored_bytes = EPILOGUE_CHANNELS * spec.epilogue.encoding.dtype.itemsize
        with self.low_overhead_loop(LR, self._set_trips(LR, EPILOGUE_CHANNELS)):
            self.extend_scheduled(body, moves={output.base: stored_bytes for output in outputs})

    def _point_at_rows(self) -> list[Mem]:
        """At each pixel's spilled row, and at its output, whose address it returns."""
        out_bytes = self._spec.out_bytes
        shares_pointer = (self._mr - 1) * out_bytes <= max_offset(self._spec.epilogue.store)
        outputs = []
        for pixel in range(self._mr):
            self.add(_SPILLED_ROWS[pixel], self._spilled + pixel * self._row_bytes, SP)
            if pixel and shares_pointer:
                outputs.append(Mem(_OUTPUTS[0], pixel * out_bytes))
            else:
                self.add(_OUTPUTS[pixel], pixel * out_bytes, _Y)
                outputs.append(Mem(_OUTPUTS[pixel]))
        return outputs

    def _requantize_pixel(
        self, pixel: int, multipliers: tuple[Reg, Reg], output: Mem, has_tail: bool
    ) -> list[Instruction]:
        """Eight channels. VLD2 parts them into the even and the odd ones."""
        epilogue = self._spec.epilogue
        even = Q[2 + 2 * pixel]
        odd = Q[3 + 2 * pixel]
        row = _SPILLED_ROWS[pixel]
        store = op(epilogue.store, even, output)
        return [
            op("vld20.32", even, odd, Mem(row)),
            op("vld21.32", even, odd, Mem(row, 2 * VECTOR_BYTES, "after")),
            *epilogue.requantize((even, odd), multipliers, _ZERO_POINT),
            predicated(store) if has_tail else store,
        ]


def _resident_vectors(steps: int, mr: int) -> dict[_PatchVector, Reg]:
    """As many of the patches' first vectors stay in registers, for all panels, as leave room to load the others."""
    vectors = [_PatchVector(step, pixel) for step in range(steps) for pixel in range(mr)]
    resident = len(vectors) if len(vectors) <= _PATCH_VECTORS else _PATCH_VECTORS - mr
    return dict(zip(vectors[:resident], Q, strict=False))


def _patch_addresses(spec: GemmSpec, mr: int) -> list[Mem]:
    """Of the start of each pixel's patch. One pointer serves all, if its offsets cover them and no loop moves it."""
    steps = spec.weights.panel.steps
    limit = max_offset(spec.patch_load) // 4 * 4
    patch_extent = spec.step_offset(steps - 1)
    tile_extent = (mr - 1) * spec.patch_bytes + patch_extent
    shares_pointer = tile_extent <= 2 * limit and steps <= spec.unroll
    extent = tile_extent if shares_pointer else patch_extent
    # A pointer that is ahead of its patch can use the negative offsets too.
    ahead = limit if extent > limit else 0
    if shares_pointer:
        return [Mem(_PATCHES[0], pixel * spec.patch_bytes - ahead) for pixel in range(mr)]
    return [Mem(pointer, -ahead) for pointer in _PATCHES[:mr]]


def _best_body(steps: int, most: int) -> int:
    """How many of them a loop's body should have: few iterations, few steps left over, and least of all, short code."""

    def penalty(body: int) -> float:
        trips, left_over = divmod(steps, body)
        return 2 * trips + left_over + body / 4

    return min(range(1, most + 1), key=penalty)
