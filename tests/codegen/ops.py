"""What the tests of every instruction set do to their ops."""

from dataclasses import replace

import numpy as np

from tests.programs import check_kernels

I8, U8, I16, U16 = np.int8, np.uint8, np.int16, np.uint16
SAME = {"size": (3, 3), "pads": (1, 1, 1, 1)}


def check(target, ops, machine=None):
    """Every op has a tuned kernel, and all kernels are right. Returns them."""
    ops = [replace(op, name=str(number)) for number, op in enumerate(ops)]
    kernels = check_kernels(ops, target, machine)
    assert {kernel.op.name for kernel in kernels} == {op.name for op in ops}
    return kernels


def after_relu(op):
    (x,) = op.inputs
    encoding = replace(x.encoding, zero_point=x.encoding.low)
    moved = op.weights.sum((1, 2, 3)) * (encoding.zero_point - x.encoding.zero_point)
    return replace(op, inputs=(replace(x, type=encoding),), bias=op.bias + moved)


def shifted(tensor, elements):
    """The same tensor, further into its buffer."""
    offset = elements * tensor.encoding.dtype.itemsize
    return replace(tensor, buffer=replace(tensor.buffer, size=tensor.buffer.size + offset), offset=offset)


def unaligned(op):
    """With the first input and the output one element off a word boundary."""
    return replace(op, inputs=(shifted(op.inputs[0], 1), *op.inputs[1:]), output=shifted(op.output, 1))
