"""Large element-wise constants take the flash that they need, and stay within a step of onnxruntime."""

import numpy as np
import pytest

from qonnx_tools.lower import lower
from qonnx_tools.program import MemorySpace
from qonnx_tools.program.ops import Affine
from tests.builder import Builder, random_data
from tests.detectors import assert_as_onnxruntime, candidates, plain, selecting
from tests.quantized import steps_from_onnxruntime

SHAPE = (1, 300, 4)
SIZE = 1200
USES = {
    "add": lambda b, x, table: b.Add(x, table),
    "subtract from": lambda b, x, table: b.Sub(table, x),
    "multiply": lambda b, x, table: b.Mul(x, table),
    "slopes": lambda b, x, table: b.PRelu(x, table),
    "maximum": lambda b, x, table: b.Max(x, table),
}


def table_of(low=-1.0, high=1.0, shape=SHAPE, seed=0):
    return np.random.default_rng(seed).uniform(low, high, shape).astype(np.float32)


def constant_bytes(program):
    buffers = {x.buffer for op in program.steps for x in op.inputs if x.buffer.space is MemorySpace.FLASH}
    total = sum(buffer.size for buffer in buffers)
    for op in program.steps:
        if isinstance(op, Affine):
            coded = sum(table.codes.nbytes for table in op.coded_tables.values())
            total += coded or sum(4 * table.size for table in (op.negative_gains, op.offsets) if table.size > 1)
    return total


def lowered_bytes(build, dtype=np.int8):
    """Of the constants of a layer between two quantizers, which must be within a step of onnxruntime."""
    b = Builder()
    step = 1 / np.iinfo(dtype).max
    x = b.qdq(b.input(*SHAPE), 2.9 * step, 3, dtype)
    model = b.model(b.qdq(build(b, x), 3.7 * step, -5, dtype))
    program = lower(model)
    assert steps_from_onnxruntime(model, random_data(model, 4), program) <= 1.01
    return constant_bytes(program)


@pytest.mark.parametrize("dtype", [np.int8, np.int16])
@pytest.mark.parametrize("use", USES)
def test_a_float_takes_two_bytes_and_an_int8_one(use, dtype):
    assert lowered_bytes(lambda b, x: USES[use](b, x, table_of()), dtype) <= 2 * SIZE
    assert lowered_bytes(lambda b, x: USES[use](b, x, b.qdq(table_of(), 0.0083, 7)), dtype) == SIZE


@pytest.mark.parametrize("dtype", [np.int8, np.int16])
def test_normalizing_each_element_takes_two_bytes_for_each_constant(dtype):
    assert lowered_bytes(lambda b, x: b.Div(b.Sub(x, table_of()), table_of(0.7, 2, seed=1)), dtype) <= 4 * SIZE


@pytest.mark.parametrize("dtype", [np.int8, np.int16])
def test_masks_take_a_byte(dtype):
    kept = np.float32(table_of() > 0)
    assert lowered_bytes(lambda b, x: b.Mul(x, kept), dtype) == SIZE
    assert lowered_bytes(lambda b, x: b.Add(x, (kept - 1) * np.float32(1e9)), dtype) == SIZE


def test_a_table_that_spans_few_steps_takes_a_byte():
    assert lowered_bytes(lambda b, x: b.Add(x, table_of(-0.3, 0.3))) == SIZE


def test_gains_that_16_bits_cannot_hold_keep_their_words():
    gains = table_of(0.1, 1)
    gains[0, 0, 0] = 5000
    assert lowered_bytes(lambda b, x: b.Mul(x, gains), np.int16) == 4 * SIZE


@pytest.mark.parametrize("repeat", [np.tile, lambda rows, counts: rows.repeat(counts[1], axis=1)])
def test_what_repeats_along_an_axis_is_stored_once(repeat):
    table = repeat(table_of(shape=(1, 75, 4)), (1, 4, 1))
    assert lowered_bytes(lambda b, x: b.Add(x, table)) <= 2 * SIZE // 4


def test_limits_that_are_equal_along_an_axis_are_stored_once():
    assert lowered_bytes(lambda b, x: b.Max(x, table_of(shape=(1, 300, 1)).repeat(4, axis=2))) == 2 * SIZE // 4


@pytest.mark.parametrize("is_int8", [False, True])
def test_anchors_in_post_processing_take_a_byte_and_stay_exact(is_int8):
    centres = (np.indices((10, 10)).reshape(2, -1).T.repeat(3, axis=0) + 0.5) / 10
    sizes = np.tile([[0.21, 0.21], [0.3, 0.15], [0.15, 0.3]], (100, 1))
    anchors = np.float32(np.hstack([centres, centres + sizes]))

    def decoded(b, boxes, scores):
        table = b.qdq(table_of(0, 1, anchors.shape), 0.0041, -128) if is_int8 else anchors
        return plain(b, b.Add(boxes, table), scores)

    model = selecting(decoded, anchors=len(anchors))
    program = lower(model)
    assert constant_bytes(program) <= SIZE + (0 if is_int8 else 4 * len(np.unique(anchors)))
    assert_as_onnxruntime(model, program, candidates(3, len(anchors)))
