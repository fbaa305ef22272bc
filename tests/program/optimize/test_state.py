"""State is updated in place, with every aliasing of old values, new values and the places that they take."""

import numpy as np
import pytest

from qonnx_tools.codegen import Options, build, generate
from qonnx_tools.fixedpoint import Encoding
from qonnx_tools.program import Loop, MemorySpace, Port, Program, Simulator, Tensor, all_ops, verify
from qonnx_tools.program.ops import Affine, Rearrange, Update
from qonnx_tools.program.ops.rearrange import rearranging
from qonnx_tools.program.optimize import optimize
from qonnx_tools.program.optimize.state import update_state_in_place
from qonnx_tools.targets import CORES
from qonnx_tools.verify import compare, random_inputs
from tests.programs import check_kernels, machine_for

CALLS = 24


class Stateful:
    """A program in the form that lowering gives it. Values are arrays of positions in `tensors`, laid end to end."""

    def __init__(self, seed, dtype=np.int8):
        self.random = np.random.default_rng(seed)
        self.codes = Encoding.of(1.0, 0, dtype)
        self.tensors, self.steps, self.inputs, self.outputs = [], [], [], []

    def _values(self, tensor):
        self.tensors.append(tensor)
        return sum(x.size for x in self.tensors[:-1]) + np.arange(tensor.size).reshape(tensor.shape)

    def input(self, *shape):
        self.inputs.append(Port("x", Tensor.new("x", shape, self.codes)))
        return self._values(self.inputs[-1].tensor)

    def state(self, *shape):
        initial = self.random.integers(-100, 100, shape)
        return self._values(Tensor.holding("state", initial, self.codes, MemorySpace.STATE))

    def _owners(self, values):
        return np.searchsorted(np.cumsum([x.size for x in self.tensors]), values, side="right")

    def tensor(self, values, may_alias=True):
        starts = np.cumsum([0, *(x.size for x in self.tensors)])
        owners = self._owners(values)
        used = np.unique(owners)
        if may_alias and len(used) == 1 and (np.diff(values.ravel()) == 1).all():
            return self.tensors[used[0]].part(int(values.flat[0] - starts[used[0]]), values.shape)
        inputs = tuple(self.tensors[owner] for owner in used)
        offsets = np.cumsum([0, *(x.size for x in inputs)])
        copy = Tensor.new("copy", values.shape, self.codes)
        self.steps += rearranging(
            "copy", inputs, values - starts[owners] + offsets[np.searchsorted(used, owners)], copy
        )
        return copy

    def read(self, values, in_loop=False):
        """A layer, whose result is an output."""
        x = self.tensor(values)
        y = Tensor.new("y", x.shape, self.codes)
        one = np.ones((1,) * len(x.shape), np.int64)
        if in_loop:
            rows = (each.rows(0, 1) for each in (x, y))
            first, result = (Tensor(row.buffer, row.shape, row.type, row.offset, row.nbytes) for row in rows)
            self.steps.append(Loop("loop", x.shape[0], (Affine("layer", (first,), result, -one, -one, one, 0),)))
        else:
            self.steps.append(Affine("layer", (x,), y, -one, -one, one, 0))
        self.outputs.append(Port("y", y))
        return self._values(y)

    def program(self, *updates):
        """Each update is a state and its next values."""
        copies = [self.tensor(following, may_alias=False) for _, following in updates]
        for (state, _), copy in zip(updates, copies, strict=True):
            self.steps.append(Rearrange.copy("state", copy, self.tensors[self._owners(state.flat[0])]))
        return Program(tuple(self.inputs), tuple(self.outputs), tuple(self.steps))


def random_program(seed):
    net = Stateful(seed, np.int16 if seed % 3 == 0 else np.int8)
    random = net.random

    def pick(*options):
        return options[random.integers(len(options))]

    def box(shape):
        ends = [sorted(random.choice(size + 1, 2, replace=False)) if pick(0, 1) else (0, size) for size in shape]
        return tuple(slice(*each) for each in ends)

    shape = tuple(random.integers(1, 7, 3).tolist())
    olds = [net.state(*shape) for _ in range(pick(1, 1, 2))]
    news = [old.copy() for old in olds]
    fresh = net.input(*shape)
    for _ in range(random.integers(1, 5)):
        new, place, axis = pick(*news), box(shape), int(random.integers(3))
        before = new[place].copy()
        size = before.shape[axis]
        chunk = pick(fresh, fresh, *olds)[place].take(range(random.integers(1, size + 1)), axis)
        rising, falling = np.concatenate([before, chunk], axis), np.concatenate([chunk, before], axis)
        window, new[place] = pick(
            (rising, rising.take(range(-size, 0), axis)),
            (rising, rising.take(range(-size, 0), axis)),
            (falling, falling.take(range(size), axis)),
            (before, np.roll(before, pick(1, -1, 2), axis)),
            (before, np.flip(before, axis)),
            (before, random.choice(rising.ravel(), before.shape)),
            (before, fresh[place]),
            (before, before),
        )
        for _ in range(random.integers(1, 4)):
            seen = pick(window, window, before, new[place], pick(*olds)[box(shape)], pick(*news)[box(shape)])
            order = pick((0, 1, 2), random.permutation(3))
            result = net.read(seen.transpose(order), in_loop=pick(False, False, True))
            fresh = np.resize(result, shape) if pick(0, 1) else fresh
    return net.program(*zip(olds, news, strict=True))


def assert_same_calls(program, rewritten):
    verify(rewritten)
    inputs = random_inputs(program, CALLS)
    for wanted, got in zip(Simulator(program).run(inputs), Simulator(rewritten).run(inputs), strict=True):
        np.testing.assert_array_equal(got, wanted, strict=True)


@pytest.mark.parametrize("first_seed", range(0, 200, 100))
def test_random_updates_keep_every_byte(first_seed):
    updated = 0
    for seed in range(first_seed, first_seed + 100):
        program = random_program(seed)
        assert_same_calls(program, update_state_in_place(program))
        optimized = optimize(program, signed=bool(seed % 2))
        assert_same_calls(program, optimized)
        updated += any(isinstance(op, Update) for op, _ in all_ops(optimized.steps))
    assert updated > 30


@pytest.mark.parametrize("seed", range(6))
def test_random_updates_keep_every_byte_in_c(seed):
    program = random_program(seed)
    built = build(program, CORES["portable"], Options(optimize="ram"))
    compare(program, generate("net", built), machine_for("portable"), random_inputs(program, CALLS))


def arena_bytes(program):
    """Besides the ports."""
    ports = {port.tensor.buffer for port in (*program.inputs, *program.outputs)}
    return sum(buffer.size for buffer in program.buffers(MemorySpace.ARENA) if buffer not in ports)


def test_a_rotation_sets_aside_only_the_row_that_wraps_round():
    net = Stateful(0)
    net.input(1)
    rows = net.state(10, 8)
    net.read(rows)
    program = net.program((rows, np.roll(rows, 1, axis=0)))
    assert arena_bytes(optimize(program)) == 8
    assert_same_calls(program, optimize(program))


def test_a_frame_that_is_read_after_it_left_the_window_is_set_aside():
    net = Stateful(0)
    rows = net.state(10, 8)
    following = np.concatenate([rows[1:], net.input(1, 8)])
    net.read(following.T)
    net.read(rows[0])
    program = net.program((rows, following))
    assert arena_bytes(optimize(program)) == 8
    assert_same_calls(program, optimize(program))


def test_many_short_windows_take_turns_in_the_arena():
    net = Stateful(0)
    stack = net.state(12, 2, 8)
    frame = net.input(1, 8)
    windows = []
    for rows in stack:
        windows.append(np.concatenate([rows, frame]))
        frame = net.read(windows[-1])[:1]
    optimized = optimize(net.program((stack, np.stack(windows)[:, 1:])))
    assert sum(buffer.size for buffer in optimized.buffers(MemorySpace.STATE)) == stack.size


def updates(dtype):
    """Shifts both ways along each axis, by less and more than a word or a vector, and writes of slices."""
    codes = Encoding.of(1.0, 0, dtype)
    for shape, distance in [((3, 7, 5), 1), ((4, 3, 16), 2), ((2, 9, 68), 1), ((6, 40, 4), 5), ((20, 2, 150), 17)]:
        positions = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
        for axis in (axis for axis, size in enumerate(shape) if size > distance):
            low, high = ((slice(None),) * axis + (part,) for part in (slice(-distance), slice(distance, None)))
            x, y = (Tensor.new(name, (positions.size,), codes) for name in "xy")
            for target, source in ((low, high), (high, low)):
                index = positions.copy()
                index[target] = positions[source]
                yield Update("shift", (x,), y, index.ravel())
            fresh = Tensor.new("fresh", (positions[low].size,), codes)
            index = positions.copy()
            index[low] = positions.size + np.arange(fresh.size).reshape(index[low].shape)
            yield Update("write", (x, fresh), y, index.ravel())


@pytest.mark.parametrize(
    "target",
    [
        "portable",
        *(pytest.param(name, marks=pytest.mark.cross) for name in ("cortex-m0plus", "cortex-m4", "cortex-m55", "rv32")),
    ],
)
def test_kernels_move_elements_within_a_tensor(target):
    for dtype in (np.int8, np.int16):
        ops = [op for op in updates(dtype) if op.output.nbytes < 8000]
        assert len(check_kernels(ops, target)) >= len(ops)
