"""What the figures make of errors that are put in by hand."""

import numpy as np
import pytest

from qonnx_tools.graph import Model
from qonnx_tools.quality.decisions import Decisions
from qonnx_tools.quality.meaning import Choice, meanings_of
from qonnx_tools.quality.tally import Tally
from tests.builder import Builder

RANDOM = np.random.default_rng(0)


def meaning(ending=lambda b, x: x, width=4):
    b = Builder()
    model = b.model(ending(b, b.Gemm(b.input(1, 8), b.weights(width, 8), transB=1)))
    (found,) = meanings_of(Model.from_proto(model))
    return found


def error(of, wanted, got):
    tally = Tally(of)
    for part in np.array_split(np.arange(len(wanted)), 3):
        tally.add(wanted[part], got[part], np.zeros(len(part), bool))
    return tally.error()


def normal(*shape):
    return RANDOM.normal(size=shape)


def test_the_mean_is_no_signal():
    wanted = 1e5 + 100 * normal(500, 4)
    assert error(meaning(), wanted, wanted + 10 * normal(500, 4)).sqnr_db == pytest.approx(20, abs=1)


def test_a_small_column_cannot_hide_behind_large_ones():
    wanted = normal(500, 4) * [1000, 1000, 0.1, 1000]
    found = error(meaning(), wanted, wanted + normal(500, 4))
    assert found.pooled_db > 55
    assert found.sqnr_db == pytest.approx(-20, abs=1)
    assert found.subject.endswith("[0, 2]")


def test_one_large_sample_cannot_cover_for_the_rest():
    wanted = normal(100, 4)
    wanted[7] = 1e4
    found = error(meaning(), wanted, wanted + normal(100, 4))
    assert found.pooled_db > 55
    assert found.sqnr_db == pytest.approx(0, abs=2)
    assert "median sample" in found.subject


def test_the_logit_of_a_class_that_never_occurs_is_not_ruined():
    wanted = normal(100, 1000) - 6
    wanted[:, 3] = normal(100) / 50 - 6
    assert error(meaning(width=1000), wanted, wanted + normal(100, 1000) / 50).sqnr_db > 25


def test_the_gains_of_a_normalization_are_no_units():
    def normalized(b, x):
        return b.Mul(b.Div(x, b.ReduceL2(x, [1])), np.geomspace(1e-3, 1, 40, dtype=np.float32))

    wanted = normal(100, 40) * np.geomspace(1e-3, 1, 40)
    assert error(meaning(normalized, 40), wanted, wanted + normal(100, 40) / 500).sqnr_db > 30


def test_silence_need_not_be_as_clean_as_sound():
    wanted = normal(100, 4)
    wanted[:70] *= 1e-3
    assert error(meaning(), wanted, wanted + normal(100, 4) / 200).sqnr_db > 20


def test_channels_are_followed_through_joins_and_transposes():
    def detector(b, x):
        boxes = b.Reshape(b.Mul(x, 640.0), [1, 4, 5])
        return b.Transpose(b.Concat(boxes, b.Reshape(b.Sigmoid(x), [1, 4, 5]), axis=1), perm=[0, 2, 1])

    found = meaning(detector, width=20)
    assert found.choice is Choice.THRESHOLD
    assert found.probabilities.reshape(5, 8).tolist() == [[False] * 4 + [True] * 4] * 5
    wanted = np.concatenate([640 * normal(50, 5, 4), RANDOM.random((50, 5, 4))], axis=2).reshape(50, -1)
    assert error(found, wanted, np.round(wanted / 2) * 2).sqnr_db < 0


@pytest.mark.parametrize(
    ("ending", "width", "quiet"),
    [
        (lambda b, x: x, 400, lambda y: 1e-4 * y),
        (lambda b, x: b.Relu(x), 4, lambda y: 1e-4 * (y > 1.5)),
        (lambda b, x: b.Sigmoid(x), 4, lambda y: 1e-6 * np.abs(y)),
        (lambda b, x: b.Softmax(x), 4, lambda y: 1e-6 * np.abs(y)),
        (lambda b, x: x, 4, lambda y: 0 * y + 3),
    ],
    ids=["feature", "behind a Relu", "silent detector", "absent class", "constant"],
)
def test_a_channel_that_has_nothing_to_say_is_not_ruined(ending, width, quiet):
    wanted = normal(200, width)
    wanted[:, 1] = quiet(wanted[:, 1])
    assert error(meaning(ending, width), wanted, wanted + 1e-3 * normal(200, width)).sqnr_db > 25


def test_a_result_that_is_not_finite_is_ruined_unless_the_original_is_not_either():
    wanted = normal(30, 4)
    got = wanted.copy()
    got[3, 1] = np.nan
    assert error(meaning(), wanted, got).sqnr_db == -200
    wanted[3, 1] = np.inf
    assert error(meaning(), wanted, got).sqnr_db == 200


def lost(ending, wanted, got):
    decisions = Decisions(meaning(ending, wanted.shape[1]))
    decisions.add(wanted, got)
    return decisions.lost()


def test_near_ties_may_all_change_but_clear_choices_may_not():
    clear = np.tile([0.9, 0.05, 0.05], (60, 1))
    tied = np.tile([0.46, 0.44, 0.1], (40, 1))
    wanted = np.vstack([clear, tied])

    def softmax(b, x):
        return b.Softmax(x)

    assert lost(softmax, wanted, np.vstack([clear, tied[:, [1, 0, 2]]])) is None
    found = lost(softmax, wanted, np.vstack([clear[:50], clear[50:, ::-1], tied]))
    assert (found.lost, found.clear, found.of_class) == (10, 60, None)


def test_a_rare_class_that_is_lost_counts_though_nearly_all_samples_agree():
    wanted = np.zeros((1000, 1))
    wanted[:5] = 0.99
    found = lost(lambda b, x: b.Sigmoid(x), wanted, np.zeros((1000, 1)))
    assert (found.lost, found.clear, found.of_class) == (5, 5, 1)
