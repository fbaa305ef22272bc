import numpy as np
import pytest

from qonnx_tools.codegen.isa.armv6m.assembler import Armv6m
from qonnx_tools.codegen.isa.scalar.packing import FoldedPacking, LongSwarWeights, ShiftedPacking, SwarWeights

PACKINGS = [ShiftedPacking(4), ShiftedPacking(8), ShiftedPacking(16), FoldedPacking(Armv6m.odd_byte_coefficients)]


@pytest.mark.parametrize("weight_format", [SwarWeights, LongSwarWeights])
@pytest.mark.parametrize("swar", PACKINGS)
@pytest.mark.parametrize("pairs_share_constants", [False, True])
def test_unpacking_gives_the_weights_back_whatever_the_last_panel(weight_format, swar, pairs_share_constants):
    random = np.random.default_rng(0)
    half = 1 << (swar.bits - 1)
    for channels in range(1, 4 * swar.fields + 2):
        layout = weight_format(
            swar=swar,
            offset=-half,
            channels=channels,
            kc=5,
            panel_words=2,
            epilogue_words=3,
            pairs_share_constants=pairs_share_constants,
        )
        weights = random.integers(-half, half, (channels, layout.kc))
        table = layout.pack(weights, random.integers(-1000, 1000, channels), np.full((channels, 3), 7))
        assert table.nbytes == layout.nbytes
        np.testing.assert_array_equal(layout.unpack(table), weights)


def test_a_panel_is_its_bias_then_its_weights_by_tap_then_its_constants():
    layout = SwarWeights(
        swar=ShiftedPacking(16),
        offset=-0x8000,
        channels=2,
        kc=2,
        panel_words=1,
        epilogue_words=1,
        pairs_share_constants=False,
    )
    table = layout.pack(np.array([[1, 2], [-1, -2]]), bias=np.array([5, 6]), constants=np.array([[70], [80]]))
    assert table.tolist() == [0x0006_0005, 6, 0x7FFF_8001, 0x7FFE_8002, 70, 80]
