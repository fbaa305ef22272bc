"""Random layers whose sizes lie round the tiles of the scalar microkernels and the offset ranges of their loads."""

from dataclasses import replace

import numpy as np

from tests.codegen.ops import after_relu, shifted
from tests.programs import random_conv

TARGETS = ["cortex-m0plus", "rv32"]
_DTYPES = [np.uint8, np.uint8, np.uint8, np.int8, np.int16, np.uint16]


def random_layer(random, is_depthwise):
    def pick(*options):
        """An option that is repeated is the more likely."""
        return options[random.integers(len(options))]

    def one_in(count):
        return random.integers(count) == 0

    size = (1, 1) if one_in(8) else pick((1, 1), (1, 1), (3, 3), (3, 3), (2, 4), (5, 5), (7, 1), (2, 14))
    stride = pick((1, 1), (1, 1), (2, 2), (1, 3))
    dilation = pick((1, 1), (1, 1), (1, 1), (2, 3))
    height, width = ((taps - 1) * step + 1 for taps, step in zip(size, dilation, strict=True))
    pads = [0, 0, 0, 0] if one_in(3) else [int(random.integers(span)) for span in (height, width, height, width)]

    # The smallest image that holds one window, and then some more.
    top, left, bottom, right = pads
    rows = max(height - top - bottom, 1) + pick(0, 1, 3)
    columns = max(width - left - right, 1)
    if is_depthwise:
        columns += pick(0, 1, 4, 5, 6, 11, 12, 25)
        depth = groups = pick(2, 3, 8, 31, 33, 130, 270, 520)
        channels = depth * pick(1, 1, 1, 2, 5) if depth < 100 else depth
    else:
        columns += pick(0, 1, 2, 3)
        groups = pick(1, 1, 1, 2)
        depth = groups * (pick(1, 3, 4, 15, 16, 17, 32, 50, 300) if size == (1, 1) else pick(1, 3, 4, 6, 16, 35))
        channels = groups * pick(1, 2, 4, 7, 8, 9, 12, 16, 23, 24, 25, 50)

    op = random_conv(
        random,
        (rows, columns, depth),
        channels,
        size=size,
        stride=stride,
        dilation=dilation,
        pads=pads,
        groups=groups,
        dtypes=(pick(*_DTYPES), pick(*_DTYPES)),
        weight_bits=pick(4, 8, 8, 8),
        extreme=one_in(3),
        fill=one_in(6),
        clamp=one_in(5),
        gain=pick(1, 1, 1, 0.05, 8),
    )
    if not op.fill.any() and random.integers(2):
        op = after_relu(op)
    return replace(op, inputs=(shifted(op.inputs[0], pick(0, 0, 1, 2)),), output=shifted(op.output, pick(0, 1)))
