"""The layouts that the formats document, word for word."""

import numpy as np

from qonnx_tools.codegen.isa.helium.packing import ChunkedWeights, Int4Panel, Panel, UnrolledWeights


def test_the_last_step_overlaps_and_gives_repeated_taps_no_weight():
    panel = Panel(nr=2, kc=10, lane_bits=16, weight_bits=8)
    weights = np.array([np.arange(1, 11), -np.arange(1, 11)])
    table = ChunkedWeights(panel, 2, has_multipliers=False).pack(weights, np.array([70, 71]), np.array([5, 5]))
    assert table[:2].tolist() == [70, 71]
    assert table[2:].view(np.int8).reshape(-1, 8).tolist() == [
        [1, 2, 3, 4, 5, 6, 7, 8],
        [-1, -2, -3, -4, -5, -6, -7, -8],
        [0, 0, 0, 0, 0, 0, 9, 10],
        [0, 0, 0, 0, 0, 0, -9, -10],
    ]


def test_two_channels_of_int4_share_each_byte():
    weights = np.array([[1, -8, 7], [2, 3, -1]])
    (row,) = Int4Panel(nr=2, kc=3, lane_bits=16).pack(weights, np.zeros(2, np.int64))
    assert row[2:].astype(np.uint32).view(np.uint8).tolist() == [0x21, 0x38, 0xF7, 0, 0, 0, 0, 0]


def test_each_chunk_ends_with_its_multipliers():
    panel = Panel(nr=2, kc=16, lane_bits=8, weight_bits=8)
    channels = np.arange(35)
    table = ChunkedWeights(panel, 35, has_multipliers=True).pack(np.ones((35, 16), np.int64), channels, channels + 100)
    first_multipliers = 16 * panel.nbytes // 4
    assert table[first_multipliers : first_multipliers + 8].tolist() == [100, 102, 104, 106, 101, 103, 105, 107]
    assert table[first_multipliers + 32 : first_multipliers + 34].tolist() == [32, 33]
    assert table[-8:].tolist() == [132, 134, 0, 0, 133, 0, 0, 0]


def test_unrolled_panels_are_interleaved_up_to_a_short_tail():
    panel = Panel(nr=2, kc=16, lane_bits=8, weight_bits=8)
    channels = np.arange(1, 12)
    table = UnrolledWeights(panel, 11).pack(np.ones((11, 16), np.int64), channels, channels + 100)
    biases = table[:-16].reshape(-1, panel.nbytes // 4)[:, :2]
    assert biases.tolist() == [[1, 3], [2, 4], [5, 7], [6, 8], [9, 10], [11, 0]]
    assert table[-16:-4].tolist() == [101, 103, 105, 107, 102, 104, 106, 108, 109, 110, 111, 0]
