import numpy as np
import pytest

from qonnx_tools.errors import QonnxError
from qonnx_tools.passes.base import Cost
from tests.builder import random_data
from tests.quantized import run
from tests.quantizer.support import activation_encodings, constants, level, output_encoding, small_cnn

MODEL = small_cnn(imbalance=64)
DATA = random_data(MODEL, 32)


def measure(model):
    """A stand-in for the back end: the bytes of the weights and of all activations."""
    weights = [array for array in constants(model.to_proto()).values() if array.ndim > 1]
    codes = [node.outputs[0] for node in model.nodes if node.op == "QuantizeLinear"]
    ram = sum(int(np.prod(value.shape)) * np.dtype(value.dtype).itemsize for value in codes)
    return Cost(sum(array.size // (2 if array.dtype.name == "int4" else 1) for array in weights), ram, ram)


def chosen(**options):
    return run(MODEL, DATA, ["calibrate", {"choose_widths": options}, "insert_qdq"], measure=measure)[0]


def wide_count(model):
    return sum(zero_point.dtype == np.int16 for _, zero_point in activation_encodings(model))


def test_the_tensor_that_makes_the_noise_gets_16_bits_within_the_growth_allowed():
    result = chosen(cycles_growth=1.35)
    assert output_encoding(result, "first")[1].dtype == np.int16
    assert output_encoding(result, "depthwise")[1].dtype == np.int8
    assert level(MODEL, result, DATA) > level(MODEL, chosen(cycles_growth=1), DATA) + 10


def test_a_floor_is_reached_with_no_more_wide_tensors_than_it_takes():
    assert wide_count(chosen(sqnr=5)) == 0
    floor = level(MODEL, chosen(cycles_growth=1), DATA) + 6
    result = chosen(sqnr=floor)
    assert wide_count(result) == 1
    assert level(MODEL, result, DATA) > floor


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ram": "0.5 KiB"}, r"over the budget of 512. The largest tensors are .*288 values"),
        ({"sqnr": 90}, r"misses 90 dB by \d+\.\d at its widest: the rest is the weights' noise"),
        ({"sqnr": 30, "ram": 1000}, r'misses 30 dB by .* the budgets leave "value1_0" narrow'),
    ],
)
def test_a_missed_budget_says_by_how_much_and_where(options, message):
    with pytest.raises(QonnxError, match=message):
        chosen(**options)


def test_budgets_in_bytes_need_a_back_end():
    with pytest.raises(QonnxError, match="need a target that compiles to C"):
        run(MODEL, DATA, [{"choose_widths": {"flash": 1000}}])
