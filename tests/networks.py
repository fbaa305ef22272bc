"""Whole integer programs for tests: built layer by layer, or grown at random from a seed."""

from dataclasses import dataclass, replace

import numpy as np

from qonnx_tools.codegen.kernel import implements
from qonnx_tools.codegen.portable.base import PortableElementwise
from qonnx_tools.codegen.portable.expressions import Loops
from qonnx_tools.fixedpoint import Encoding, Multipliers, divide_up
from qonnx_tools.memory import Needs, check_plan, plan_arena
from qonnx_tools.memory.fusion import Group
from qonnx_tools.program import (
    Elementwise,
    Float,
    If,
    Loop,
    MemorySpace,
    Op,
    Port,
    Program,
    Simulator,
    Tensor,
    Window,
    all_ops,
    verify,
)
from qonnx_tools.program.ops import (
    Add,
    Affine,
    FromFloat,
    Lookup,
    Maximum,
    MaxPool,
    Multiply,
    Rearrange,
    Resize,
    SumPool,
    Taps,
    ToFloat,
)
from qonnx_tools.program.optimize import optimize
from qonnx_tools.program.optimize.channels import prune_channels
from qonnx_tools.targets import Work
from tests.programs import random_codes, random_conv, random_encoding


@dataclass(frozen=True, eq=False)
class FloatSum(Op):
    """`gains * x + y` in float32."""

    gains: np.ndarray

    access = Elementwise(per_position=("gains",))

    def evaluate(self, x, y):
        return self.gains * x + y


@implements(FloatSum)
class PortableFloatSum(PortableElementwise):
    tensor_types = (Float,)
    title = "float sum"
    template = """
        {{loops.header}} {
            *y++ = {{float_product("gains[%s]" % loops.index(op.gains.shape), "*x0++")}} + *x1++;
        }
    """
    element_work = Work(loads=3, float_operations=2, stores=1)

    @property
    def tables(self):
        return {"gains": self.op.gains}

    def values(self):
        return {"loops": Loops(self.op.output.shape, self.op.gains.shape)}


class Network:
    """Each method adds a layer and returns its result. Images are (rows, columns, channels)."""

    def __init__(self, seed=0):
        self.random = np.random.default_rng(seed)
        self.inputs = []
        self.steps = []

    def program(self, *outputs):
        program = Program(_ports(self.inputs), _ports(outputs), tuple(self.steps))
        verify(program)
        return program

    def input(self, *shape):
        self.inputs.append(self._tensor(shape))
        return self.inputs[-1]

    def conv(self, x, channels=None, size=1, stride=1, padded=True, dilation=1, dead=(), fill=False):
        """Depthwise unless `channels` is given. The `dead` output channels are constant."""
        if padded:
            sizes = (size, size)
            padding = (size - 1) * dilation
        else:
            sizes = tuple(min(size, (side - 1) // dilation + 1) for side in x.shape[:2])
            padding = 0
        before = padding // 2
        pads = (before, before, padding - before, padding - before)
        groups = 1 if channels else x.shape[2]
        op = random_conv(
            self.random,
            x.shape,
            channels or groups,
            size=sizes,
            stride=(stride, stride),
            dilation=(dilation, dilation),
            pads=pads,
            groups=groups,
        )
        moved = x.encoding.zero_point - op.inputs[0].encoding.zero_point
        bias = op.bias + moved * op.weights.sum((1, 2, 3))
        weights = op.weights.copy()
        weights[list(dead)] = 0
        border = self.random.integers(*x.encoding.span, x.shape[2], endpoint=True)
        if not fill:
            border[:] = 0
        output = self._tensor(op.output.shape, op.output.encoding)
        return self._add(
            replace(op, name=output.buffer.name, inputs=(x,), output=output, weights=weights, bias=bias, fill=border)
        )

    def dense(self, x, channels):
        return self.conv(x.part(0, (1, 1, x.size)), channels)

    def add(self, x, y, kind=Add):
        factors = Multipliers.at_shift(self.random.uniform(0.3, 0.7, 2), 14)
        return self.op(kind, (x, y), np.broadcast_shapes(x.shape, y.shape), factors)

    def multiply(self, x, y):
        return self.op(Multiply, (x, y), np.broadcast_shapes(x.shape, y.shape), Multipliers.at_shift(1 / 200, 24))

    def table(self, x):
        encoding = random_encoding(self.random)
        values = self.random.integers(*encoding.span, x.encoding.high - x.encoding.low + 1, endpoint=True)
        return self.op(Lookup, (x,), x.shape, values, output_type=encoding)

    def affine(self, x, shape=None):
        gains, slopes, offsets = self.random.integers(-300, 300, (3, *(shape or (1, 1, x.shape[2]))))
        return self.op(Affine, (x,), x.shape, gains, slopes, offsets * 40, 8)

    def pool(self, x, size=None, stride=2, mean=False):
        """Over the whole image unless `size` is given."""
        if size:
            before = (size - 1) // 2
            window = Window((size, size), (stride, stride), padding=(before, before))
            shape = (divide_up(x.shape[0], stride), divide_up(x.shape[1], stride), x.shape[2])
        else:
            window = Window(x.shape[:2])
            shape = (1, 1, x.shape[2])
        if not mean:
            return self.op(MaxPool, (x,), shape, window, output_type=x.encoding)
        factors = self.random.uniform(0.8, 1, (shape[0], 1, 1)) / np.prod(window.size)
        return self.op(SumPool, (x,), shape, window, Multipliers.at_shift(factors, 24), output_type=x.encoding)

    def blend(self, x):
        """Twice the rows."""
        rows = np.arange(2 * x.shape[0])
        columns = np.arange(x.shape[1])[:, None]
        positions = np.stack([rows // 2, np.minimum(rows // 2 + 1, x.shape[0] - 1)], axis=1)
        taps = Taps(positions, np.stack([2 - rows % 2, rows % 2], axis=1)), Taps(columns, np.ones_like(columns))
        shape = (len(rows), *x.shape[1:])
        return self.op(Resize, (x,), shape, *taps, Multipliers.at_shift(0.5, 24), output_type=x.encoding)

    def move(self, x, arrange):
        """`arrange` moves the elements of a numpy array. Where it gives -1, there is a constant."""
        index = arrange(np.arange(x.size, dtype=np.int32).reshape(x.shape))
        inputs = (x,)
        if index.min() < 0:
            inputs += (Tensor.holding("border", np.array([x.encoding.high]), x.encoding),)
        index = np.ascontiguousarray(np.where(index < 0, x.size, index))
        return self.op(Rearrange, inputs, index.shape, index, output_type=x.type)

    def stack(self, *parts):
        """One below the other, as plain copies."""
        result = self._tensor((sum(x.shape[0] for x in parts), *parts[0].shape[1:]), parts[0].type)
        start = 0
        for x in parts:
            self.copy(x, result.part(start, x.shape))
            start += x.size
        return result

    def copy(self, source, destination):
        return self._add(Rearrange.copy("copy", source, destination))

    def like(self, x, model):
        """`x`, which the last layer has just made, in the encoding of `model`."""
        self.steps[-1] = replace(self.steps[-1], output=Tensor.new(x.buffer.name, x.shape, model.encoding))
        return self.steps[-1].output

    def recur(self, x):
        """A loop down the rows that carries a row from one iteration to the next."""
        row = (1, *x.shape[1:])
        carried = self.table(x.part(0, row))
        result = self._tensor(x.shape, carried.encoding)
        outer = self.steps
        self.steps = []
        mixed = self.add(replace(x.part(0, row), step=x.nbytes // x.shape[0]), self.conv(carried, x.shape[2]))
        new = self.like(self.add(carried, mixed), carried)
        self.copy(new, carried)
        self.copy(new, replace(result.part(0, row), step=new.nbytes))
        self.steps = [*outer, Loop("loop", x.shape[0], tuple(self.steps))]
        return result

    def sometimes(self, x):
        """A function of `x` that is replaced by another in about half of the runs."""
        parity = np.arange(x.encoding.high - x.encoding.low + 1) % 2
        flag = self.op(Lookup, (x.part(0, (1,)),), (1,), parity, output_type=Encoding.of(1, 0, np.int8))
        result = self.table(x)
        outer = self.steps
        self.steps = []
        self.copy(self.like(self.table(self.conv(x, size=3)), result), result)
        self.steps = [*outer, If("sometimes", flag, tuple(self.steps))]
        return result

    def remember(self, x):
        """The sum of `x` and of what this layer gave in the run before."""
        encoding = random_encoding(self.random)
        state = Tensor.holding("state", self.random.integers(-128, 128, x.shape), encoding, MemorySpace.STATE)
        result = self.like(self.add(state, x), state)
        self.copy(result, state)
        return result

    def to_float(self, x):
        return self.op(ToFloat, (x,), x.shape, output_type=Float())

    def from_float(self, x):
        return self.op(FromFloat, (x,), x.shape, output_type=Encoding.of(0.1, 3, np.int8))

    def float_sum(self, x, y, gains_shape=()):
        gains = self.random.uniform(-0.9, 0.9, gains_shape).astype(np.float32)
        return self.op(FloatSum, (x, y), x.shape, gains, output_type=Float())

    def remember_floats(self, x):
        """Like `remember`, with floats in the state."""
        state = Tensor.holding("state", self.random.normal(size=x.shape), Float(), MemorySpace.STATE)
        result = self.float_sum(state, x)
        self.copy(result, state)
        return result

    def _tensor(self, shape, tensor_type=None):
        return Tensor.new(f"t{self.random.integers(10**6)}", shape, tensor_type or random_encoding(self.random))

    def op(self, kind, inputs, shape, *fields, output_type=None):
        """Any op, given its own fields. Without a type, its output gets a random encoding."""
        output = self._tensor(shape, output_type)
        return self._add(kind(output.buffer.name, inputs, output, *fields))

    def _add(self, op):
        self.steps.append(op)
        return op.output


def _ports(tensors):
    return tuple(Port(f"p{number}", x) for number, x in enumerate(tensors))


def random_program(seed, layers=9, floats=False):
    """With `floats`, some layers are followed by float ops."""
    net = Network(seed)
    random = net.random
    tensors = [net.input(*random.integers((6, 1, 1), (26, 9, 9)).tolist()) for _ in range(random.choice([1, 1, 2]))]
    for _ in range(layers):
        x = tensors[-1] if random.random() < 0.8 else tensors[random.integers(len(tensors))]
        tensors.append(_random_layer(net, x, [y for y in tensors if y.shape == x.shape]))
        if floats and random.random() < 0.4:
            tensors[-1] = _random_float_layers(net, tensors[-1])
    read = {x.buffer for op, _ in all_ops(net.steps) for x in op.inputs}
    outputs = []
    for x in tensors[:-1]:
        chance = 0.05 if x.buffer in read else 0.7
        if random.random() < chance:
            outputs.append(x)
    return net.program(*outputs, tensors[-1])


def _random_float_layers(net, x):
    floats = net.to_float(x)
    choices = [
        lambda y: net.float_sum(y, floats, gains_shape=x.shape[2:]),
        lambda y: net.float_sum(y, y, gains_shape=(x.shape[0], 1, 1)),
        lambda y: net.move(y, lambda a: a[::-1]),
        lambda y: net.stack(y),
        net.remember_floats,
    ]
    result = floats
    for choice in net.random.integers(len(choices), size=3):
        result = choices[choice](result)
    return net.from_float(result)


def _random_layer(net, x, alike):
    def pick(*choices):
        return choices[net.random.integers(len(choices))]

    def window():
        return {"size": pick(1, 2, 3, 3, 5), "stride": pick(1, 1, 1, 2), "padded": pick(True, True, False),
                "dilation": pick(1, 1, 1, 2), "fill": pick(False, False, True)}  # fmt: skip

    def some(count):
        return np.flatnonzero(net.random.random(count) < pick(0, 0, 0.6))

    def conv():
        channels = pick(3, 4, 8, 13, 24)
        return net.conv(x, channels, dead=some(channels), **window())

    def bottleneck():
        wide = net.conv(net.conv(x, 20, dead=some(20)), size=3, dead=some(20))
        return net.add(x, net.conv(wide, x.shape[2], dead=some(x.shape[2])), pick(Add, Add, Maximum))

    small = x.size < 2000
    return pick(
        *[conv] * 5,
        *[bottleneck] * 2,
        *[lambda: net.conv(x, dead=some(x.shape[2]), **window())] * 3,
        lambda: net.add(x, pick(*alike)),
        lambda: net.multiply(x, net.table(net.pool(x, mean=True))),
        lambda: net.table(net.table(x)),
        lambda: net.affine(x, pick(None, (x.shape[0], 1, 1), (1,))),
        lambda: net.pool(x, pick(2, 3), pick(1, 2), mean=pick(True, False)),
        lambda: net.add(x, net.dense(net.pool(conv(), mean=pick(True, False)), x.shape[2])),
        lambda: net.add(x, net.dense(net.pool(conv(), 3), x.shape[2])),
        lambda: net.move(x, lambda a: np.pad(a, ((2, 1), (1, 0), (0, 0)), constant_values=-1)),
        lambda: net.move(x, pick(lambda a: a[::-1], lambda a: a.transpose(1, 0, 2), lambda a: a[..., ::2])),
        lambda: net.move(x, lambda a: a.repeat(2 if small else 1, axis=0)),
        lambda: net.blend(x) if small else net.pool(x, 2),
        lambda: net.stack(x, net.like(net.conv(x, size=3), x)) if small else net.table(x),
        lambda: net.table(x.part(x.size // x.shape[0] * (x.shape[0] // 2), (divide_up(x.shape[0], 2), *x.shape[1:]))),
        lambda: net.recur(x),
        lambda: net.sometimes(x),
        lambda: net.remember(x),
    )()


def hard_inputs(program):
    """Random codes, and the extreme ones."""
    random = np.random.default_rng(0)
    return [random_codes(random, port.tensor, 5) for port in program.inputs]


def assert_same_outputs(program, rewritten):
    verify(rewritten)
    inputs = hard_inputs(program)
    for wanted, got in zip(Simulator(program).run(inputs), Simulator(rewritten).run(inputs), strict=True):
        np.testing.assert_array_equal(got, wanted, strict=True)


def fused(program, height):
    """All its steps as one group of row tiles, checked against the program as it is."""
    dead_after = frozenset(x.buffer for op in program.steps for x in op.inputs)
    group = Group([op.row_tiling() for op in program.steps], dead_after, height)
    result = replace(program, steps=tuple(group.steps()))
    assert_same_outputs(program, result)
    return result


def needs_of(program, overlap_offset=None, scratch=0):
    return {op: Needs(scratch, (overlap_offset,) * len(op.inputs)) for op, _ in all_ops(program.steps)}


def planned(program, **needs):
    """A checked arena, for kernels that all have the same needs."""
    arena = plan_arena(program, needs_of(program, **needs))
    check_plan(program, needs_of(program, **needs), arena)
    return arena


def ignore_inputs(net, channels):
    """Zeroes the weights with which the last layer reads these channels."""
    weights = net.steps[-1].weights.copy()
    weights[..., channels] = 0
    net.steps[-1] = replace(net.steps[-1], weights=weights)


def pruned_widths(program, multiple=1):
    """The channels of each op's output after pruning, which is checked."""
    pruned = prune_channels(program, multiple)
    assert_same_outputs(program, pruned)
    return [op.output.channels for op in pruned.steps]


def optimized(program, **options):
    result = optimize(program, **options)
    assert_same_outputs(program, result)
    return result


def optimized_kinds(program):
    return [type(op).__name__ for op, _ in all_ops(optimized(program).steps)]
