"""Random layers whose sizes lie round the tiles of the scalar kernels and the reach of their loads."""

from dataclasses import replace

import numpy as np

from tests.codegen.ops import after_relu, shifted
from tests.programs import random_conv

TARGETS = ["cortex-m0plus", "rv32"]
_INPUTS = [np.uint8, np.uint8, np.uint8, np.int8, np.int16, np.uint16]


def random_layer(random, is_depthwise):
    def pick(*options):
        return options[random.integers(len(options))]

    size = pick((1, 1), (1, 1), (3, 3), (3, 3), (2, 4), (5, 5), (7, 1), (2, 14)) if random.integers(8) else (1, 1)
    stride, dilation = pick((1, 1), (1, 1), (2, 2), (1, 3)), pick((1, 1), (1, 1), (1, 1), (2, 3))
    spans = [(taps - 1) * step + 1 for taps, step in zip(size, dilation, strict=True)]
    pads = [int(random.integers(span)) for span in spans * 2] if random.integers(3) else [0] * 4
    extra = pick(0, 1, 3), pick(0, 1, 4, 5, 6, 11, 12, 25) if is_depthwise else pick(0, 1, 2, 3)
    rows, columns = (max(spans[axis] - pads[axis] - pads[2 + axis], 1) + extra[axis] for axis in (0, 1))
    if is_depthwise:
        depth = groups = pick(2, 3, 8, 31, 33, 130, 270, 520)
        channels = depth * pick(1, 1, 1, 2, 5) if depth < 100 else depth
    else:
        groups = pick(1, 1, 1, 2)
        depth = groups * (pick(1, 3, 4, 15, 16, 17, 32, 50, 300) if size == (1, 1) else pick(1, 3, 4, 6, 16, 35))
        channels = groups * pick(1, 2, 4, 7, 8, 9, 12, 16, 23, 24, 25, 50)
    op = random_conv(
        random, (rows, columns, depth), channels, size, stride, dilation, pads, groups,
        (pick(*_INPUTS), pick(*_INPUTS)), pick(4, 8, 8, 8), extreme=not random.integers(3),
        fill=not random.integers(6), clamp=not random.integers(5), gain=pick(1, 1, 1, 0.05, 8),
    )  # fmt: skip
    op = after_relu(op) if not op.fill.any() and random.integers(2) else op
    return replace(op, inputs=(shifted(op.inputs[0], pick(0, 0, 1, 2)),), output=shifted(op.output, pick(0, 1)))
