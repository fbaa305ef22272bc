"""Bits go where they remove most noise for their bytes."""

from itertools import product

import numpy as np
import pytest

from qonnx_tools.quantizer.allocation import WIDTHS, LayerOptions, StoredWeights, allocate

DEPTH = 100
FREE = 1e9
"""Cycles for a byte, at which unpacking costs nothing."""


def layer(loudness, unpacking=1, live=None, widest=8, shares_a_scale=False):
    """Each bit takes 6 dB off a channel's noise."""
    noise = np.outer(loudness, 4.0 ** -np.array(WIDTHS))
    channels = live or len(noise)
    stored = StoredWeights(channels * DEPTH, channels, panel=4, unpacking=unpacking, has_nibbles=True)
    return LayerOptions(np.where(np.array(WIDTHS) > widest, np.inf, noise), stored, shares_a_scale)


@pytest.mark.parametrize("seed", range(5))
def test_it_is_as_good_as_the_best_of_all_choices(seed):
    loudness = 10 ** np.random.default_rng(seed).uniform(0, 3, 4)
    layers = {"first": layer(np.repeat(loudness[:3], 4)), "second": layer(np.repeat(loudness[3], 4))}
    found = allocate(layers, budget=19 * 4 * DEPTH / 8, cycles_a_byte=FREE)
    choices = (np.array(bits) for bits in product(range(2, 9), repeat=4) if sum(bits) <= 19)
    assert found.noise == pytest.approx(min(4 * loudness @ 4.0**-bits for bits in choices))
    assert found.bits == 19 / 4


def test_a_panel_has_one_width_and_so_has_a_layer_with_one_scale():
    loudness = [1, 1, 1, 256, 1, 1, 1, 1]
    assert allocate({"a": layer(loudness)}, 550, FREE).channel_bits["a"] == (7, 7, 7, 7, 4, 4, 4, 4)
    assert allocate({"a": layer(loudness, shares_a_scale=True)}, 550, FREE).channel_bits["a"] == (5,) * 8


def test_dead_channels_take_no_place_in_a_panel():
    found = allocate({"a": layer([64, 0, 64, 64, 0, 64, 1, 1, 1, 1], live=8)}, 550, FREE)
    assert found.channel_bits["a"] == (7, 4, 7, 7, 4, 7, 4, 4, 4, 4)


@pytest.mark.parametrize("unpacking", [None, 10**6])
def test_a_layer_that_is_not_worth_unpacking_has_a_width_that_kernels_read(unpacking):
    layers = {"dense": layer([1] * 4, unpacking), "conv": layer([1] * 4)}
    widths = [allocate(layers, budget, 10).channel_bits for budget in (500, 750)]
    assert [(each["dense"][0], each["conv"][0]) for each in widths] == [(4, 6), (8, 7)]


def test_with_room_each_layer_keeps_its_width_and_with_none_it_gets_the_least():
    layers = {"narrow": layer([1] * 4), "wide": layer([1] * 4, widest=16)}
    assert allocate(layers, 10**6, FREE).channel_bits == {"narrow": (8,) * 4, "wide": (16,) * 4}
    assert allocate(layers, 0, FREE).channel_bits == {"narrow": (2,) * 4, "wide": (2,) * 4}
