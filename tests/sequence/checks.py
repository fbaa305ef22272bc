"""Holding generated C against the simulator, over several calls."""

from qonnx_tools.codegen import build, generate
from qonnx_tools.targets import CORES
from qonnx_tools.verify import compare, random_inputs
from tests.programs import machine_for


def assert_c_matches(program, calls=3, target="portable"):
    generated = generate("net", build(program, CORES[target]))
    compare(program, generated, machine_for(target), random_inputs(program, calls))
