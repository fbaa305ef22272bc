"""The generated files under clang's warnings and cppcheck. Every other test of the C has gcc's, and the sanitizers."""

import re

import pytest

import qonnx_tools
from qonnx_tools.targets import CORES
from qonnx_tools.verify.compare import write_sources
from tests.builder import random_data
from tests.programs import cppcheck, lint
from tests.projects import accumulator, classifier, compiled
from tests.sequence.cells import sequence_model

MODELS = {"classifier": (classifier(), {}), "loop": (sequence_model(), {}), "state": accumulator()}


@pytest.mark.parametrize("name", MODELS)
def test_a_whole_portable_model_is_clean(tmp_path, name):
    model, state = MODELS[name]
    data = {key: x for key, x in random_data(model).items() if key not in state}
    qdq = qonnx_tools.quantize(model, data, passes="fast", state=state)
    write_sources(tmp_path, qonnx_tools.compile(qdq, self_check=False).generated, "")
    lint(tmp_path, "model.c", "-DNET_HOOKS")


@pytest.mark.parametrize("target", ["cortex-m0plus", "cortex-m4", "cortex-m55", "rv32"])
def test_a_tuned_model_passes_cppcheck(tmp_path, target):
    write_sources(tmp_path, compiled(target=target).generated, "")
    wanted = re.findall(r"(?<!!)defined\((\w+)\)", CORES[target].guard)
    cppcheck(tmp_path, "model.c", "-D__riscv_xlen=32", *(f"-D{macro}" for macro in wanted))
