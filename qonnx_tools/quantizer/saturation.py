"""Where the readers of a tensor stop telling its values apart, so that its range may end there."""

from collections.abc import Callable, Sequence

import numpy as np

from qonnx_tools.calibrate.grid import UNLIMITED, Range
from qonnx_tools.calibrate.network import Network, only_moves
from qonnx_tools.calibrate.ranges import observed_range
from qonnx_tools.calibrate.statistics import Statistics, TensorStatistics
from qonnx_tools.ops import Layer, Role, traits
from qonnx_tools.ops.masks import MASK_THRESHOLD
from qonnx_tools.quantizer import tuning


def saturation_limits(
    network: Network, statistics: Statistics, group: Sequence[str], seen: Range, bits_of: Callable[[Layer], int]
) -> Range:
    """Where tables have stopped changing, as a sigmoid has far from zero, and no other reader has values.

    The tensors of `group` share one encoding. `bits_of` says how finely the output of a table is resolved.
    """
    needed = Range(0, 0)
    is_limited = False
    for name in group:
        if name not in statistics.tensors:
            continue
        own = observed_range(statistics.of([name]))
        # What a loop or a movement reads turns up again as another tensor of the group.
        readers = [each for each in network.readers[name] if not only_moves(each) and each.role is not Role.LOOP]
        scores = statistics.of(value.name for reader in readers for value in reader.inputs if value.name != name)
        if scores and all(map(_adds_mask, readers)) and _is_mask(statistics.tensors[name]):
            # A mask need only take a score far enough below the others to vanish in the Softmax.
            depth = observed_range(scores).width + own.high + tuning.MASK_DEPTH
            needed = needed.union(Range(-depth, own.high))
            is_limited = True
        elif network.is_output(name) or any(reader.role is not Role.TABLE for reader in readers):
            needed = needed.union(_with_margin(own))
        else:
            for table in readers:
                needed = needed.union(_unsaturated(table, seen, bits_of(table)))
                is_limited = True
    return needed if is_limited and needed.low < needed.high else UNLIMITED


def clamp_limits(network: Network, names: Sequence[str]) -> Range:
    """What the Relu and Clip nodes that make these tensors let through, and zero."""
    limits = Range(0, 0)
    waiting = set(names)
    followed = set()
    while waiting:
        name = waiting.pop()
        followed.add(name)
        maker = network.makers.get(name)
        if maker and maker.role is Role.MOVE:
            waiting |= {value.name for value in maker.inputs} - followed
        else:
            limits = limits.union(Range(*maker.clamp) if maker else UNLIMITED)
    return limits


def _adds_mask(layer: Layer) -> bool:
    return layer.mask is not None and traits.signs_of_sum(layer.mask) is not None


def _is_mask(added: TensorStatistics) -> bool:
    """Low scores, such as log-likelihoods, pass the threshold too. Unlike a mask's, their extremes never repeat."""
    lows = added.extremes.lows
    highs = added.extremes.highs
    masked = lows[lows <= MASK_THRESHOLD]
    unmasked = highs[highs > MASK_THRESHOLD]
    has_two_levels = len(masked) > 1 and len(np.unique(masked)) == len(np.unique(unmasked)) == 1
    return has_two_levels or added.low < tuning.UNEVEN_MASK_MARGIN * MASK_THRESHOLD


def _with_margin(seen: Range) -> Range:
    return Range(tuning.SATURATION_MARGIN * seen.low, tuning.SATURATION_MARGIN * seen.high)


def _unsaturated(table: Layer, seen: Range, bits: int) -> Range:
    points = np.linspace(*_with_margin(seen), tuning.SATURATION_POINTS, dtype=np.float32)
    values = np.asarray(table.function(points), np.float64)
    if not np.isfinite(values).all():
        return UNLIMITED
    inside = values[(points >= seen.low) & (points <= seen.high)]
    tolerance = np.ptp(inside) / 2 ** (bits + tuning.SATURATION_GUARD_BITS)
    first = np.argmax(np.abs(values - values[0]) > tolerance) - 1
    last = len(points) - np.argmax(np.abs(values[::-1] - values[-1]) > tolerance)
    return UNLIMITED if first < 0 else Range(float(points[first]), float(points[last]))
