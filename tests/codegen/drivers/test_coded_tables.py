"""Scaling and shifting by tables that are stored in bytes or halfwords."""

from itertools import product

import numpy as np
import pytest

from qonnx_tools.codegen.drivers.staging import Staged
from qonnx_tools.ops.lowering.requantize import affine_op
from qonnx_tools.program import Tensor
from qonnx_tools.program.constants import take_constants, with_fields
from tests.codegen.ops import I8, I16, U8, U16
from tests.programs import check_kernels, random_encoding

TYPES = [(I8, I8), (U8, I16), (I16, U8), (I16, I16), (U16, U16)]
SHAPES = [((263,), (263,)), ((3, 257), (257,)), ((258, 3), (258, 1))]


def coded_ops():
    """Each kind of table, between each pair of types, as any floats and as those of an int8 constant."""
    random = np.random.default_rng(0)
    kinds = ("offset", "gain", "both", "slope")
    for number, (kind, types, is_int8) in enumerate(product(kinds, TYPES, (False, True))):
        shape, table_shape = SHAPES[number % len(SHAPES)]
        x, y = (Tensor.new("x", shape, random_encoding(random, each, 2 / np.iinfo(each).max)) for each in types)
        first, second = random.uniform(-0.3, 0.9, (2, *table_shape))
        if is_int8:
            first, second = np.rint([first * 150, second * 150]) / 150
        gain = first if kind in ("gain", "both") else 0.8
        offset = second if kind in ("offset", "both") else 0.1
        yield affine_op(kind, x, y, gain, offset, slope=first if kind == "slope" else 1)


def first_row(op):
    """As row tiles cut it."""
    tile = take_constants(op, op.access.per_position, 0, np.arange(1))
    return with_fields(tile, inputs=(op.inputs[0].rows(0, 1),), output=op.output.rows(0, 1))


@pytest.mark.cross
@pytest.mark.parametrize("target", ["cortex-m4", "cortex-m0plus", "cortex-m55", "rv32", "portable"])
def test_kernels_keep_the_codes_narrow_and_give_the_simulators_bytes(target):
    ops = list(coded_ops())
    ops += map(first_row, ops[::3])
    kernels = check_kernels(ops, target)
    assert len(kernels) >= len(ops)
    for kernel in (each.kernel if isinstance(each, Staged) else each for each in kernels):
        tables = kernel.tables.values() if target == "portable" else kernel.tables
        assert all(table.itemsize <= 2 for table in tables) or kernel.op.is_uniform
