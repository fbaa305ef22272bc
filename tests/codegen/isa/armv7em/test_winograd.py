import numpy as np
import pytest

from tests.codegen.isa.armv7em.variants import check_variants
from tests.programs import random_conv

pytestmark = pytest.mark.cross


def test_winograd_is_exact_for_odd_sizes_and_extreme_weights():
    random = np.random.default_rng(0)
    layers = [
        ((6, 8, 16), 8, (1, 1, 1, 1), (np.uint8, np.uint8)),
        ((5, 7, 10), 9, (1, 1, 1, 1), (np.int8, np.int8)),
        ((4, 4, 75), 8, (0, 0, 0, 0), (np.uint8, np.int16)),
        ((3, 70, 64), 66, (2, 0, 0, 1), (np.int8, np.uint8)),
    ]
    ops = [
        random_conv(random, shape, channels, (3, 3), pads=pads, dtypes=dtypes, extreme=shape[2] < 64, fill=True)
        for shape, channels, pads, dtypes in layers
    ]
    check_variants(ops, "weights transformed offline", "weights transformed at run time")
