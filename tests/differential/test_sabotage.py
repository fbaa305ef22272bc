"""The differential tests can fail: each stage is broken on purpose, and its oracle notices."""

from dataclasses import replace

import pytest

from qonnx_tools.codegen.portable.conv import PortableConv
from qonnx_tools.codegen.selection import search
from qonnx_tools.errors import QonnxError
from qonnx_tools.ops import linear
from qonnx_tools.passes.rules.layers import LinearLayer
from tests.differential.trial import check_c, check_layers, make_trial


def run_seeds(check):
    for seed in range(40):
        check(make_trial(seed))


def test_a_fold_that_forgets_the_shift(monkeypatch):
    correct = LinearLayer.scale_outputs
    monkeypatch.setattr(
        LinearLayer, "scale_outputs", lambda self, model, scale, shift: correct(self, model, scale, 0 * shift)
    )
    with pytest.raises(QonnxError, match=r"fold_rescaling|fuse_batchnorm|simplify"):
        run_seeds(lambda trial: None)


def test_a_lowering_whose_multipliers_are_three_percent_off(monkeypatch):
    correct = linear.choose_multipliers
    monkeypatch.setattr(linear, "choose_multipliers", lambda factors, *limits: correct(factors * 1.03, *limits))
    with pytest.raises(AssertionError, match="steps from onnxruntime"):
        run_seeds(check_layers)


def test_a_kernel_that_skips_a_channel(monkeypatch):
    monkeypatch.setattr(PortableConv, "template", PortableConv.template.replace("int32_t c = 0", "int32_t c = 1"))
    with pytest.raises(QonnxError, match="differs from the simulator"):
        run_seeds(lambda trial: check_c(trial, "portable", "speed"))


@pytest.fixture
def planner_that_stacks_everything(monkeypatch):
    correct = search.plan_arena

    def plan(*arguments):
        arena = correct(*arguments)
        return replace(arena, offsets=dict.fromkeys(arena.offsets, 0))

    monkeypatch.setattr(search, "plan_arena", plan)


def test_the_overlap_check_stops_a_broken_plan(planner_that_stacks_everything):
    with pytest.raises(AssertionError):
        run_seeds(lambda trial: check_c(trial, "portable", "speed"))


def test_without_that_check_the_c_shows_it(planner_that_stacks_everything, monkeypatch):
    monkeypatch.setattr(search, "check_plan", lambda *arguments: None)
    with pytest.raises(QonnxError, match="differs from the simulator"):
        run_seeds(lambda trial: check_c(trial, "portable", "speed"))
