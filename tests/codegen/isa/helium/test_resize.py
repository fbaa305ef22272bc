import numpy as np
import pytest

from qonnx_tools.ops.lowering.requantize import multipliers_into
from qonnx_tools.program.ops import Resize, Taps
from tests.codegen.isa.helium.layers import check, cycled
from tests.codegen.ops import I8, I16, U8
from tests.programs import random_tensor

pytestmark = pytest.mark.cross


def test_linear_resizing():
    random = np.random.default_rng(5)

    def taps(inputs, outputs, count):
        first = random.integers(0, 2049, (outputs, 1))
        weights = np.hstack([first, 2048 - first]) if count == 2 else np.full((outputs, 1), 2048)
        return Taps(random.integers(0, inputs, (outputs, count)), weights)

    ops = []
    for number, channels in enumerate((1, 3, 4, 5, 22)):
        x = random_tensor(random, (3, 4, channels), cycled((I8, U8), number))
        y = random_tensor(random, (5, 7, channels), cycled((I8, U8, I16), number))
        multipliers = multipliers_into(y.encoding, x.encoding.scale / 2**23, x.encoding.reach << 22)
        column_taps = 1 if number == 2 else 2
        ops.append(Resize("resize", (x,), y, taps(3, 5, 2), taps(4, 7, column_taps), multipliers))
    check(ops)
