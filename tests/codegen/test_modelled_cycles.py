"""Guards the speeds that the README gives, with the counted cycles of models that need no download.

Instructions are counted under QEMU, so nothing here depends on the host or on a clock. After a speed-up, lower the
figure, so that the guard stays tight.
"""

from pathlib import Path

import onnx
import pytest

import qonnx_tools
from benchmarks.cores import MAIN_CORES
from qonnx_tools.codegen import build, generate
from qonnx_tools.targets import CORES
from qonnx_tools.verify import random_inputs
from qonnx_tools.verify.profile import profile
from tests.networks import Network
from tests.programs import machine_for

pytestmark = pytest.mark.cross

TOLERANCE = 0.03
"""Versions of gcc differ a little in the C round the assembly."""
CYCLES = {
    # In the order of MAIN_CORES.
    "digits": (45_838, 11_469, 116_309, 93_883),
    "gestures": (2_299, 867, 4_803, 3_856),
    "residual": (1_627_107, 357_339, 6_140_036, 5_426_123),
    "separable": (390_662, 82_550, 1_102_348, 877_880),
    "dense": (62_069, 8_669, 144_909, 147_324),
}


def residual():
    net = Network()
    x = net.conv(net.input(16, 16, 3), 16, size=3)
    x = net.add(x, net.conv(net.conv(x, 16, size=3), 16, size=3))
    x = net.add(net.conv(x, 32, stride=2), net.conv(net.conv(x, 32, size=3, stride=2), 32, size=3))
    return net.program(net.dense(net.pool(x, mean=True), 10))


def separable():
    net = Network()
    x = net.conv(net.input(25, 10, 1), 32, size=5, stride=2)
    for channels, stride in ((32, 1), (64, 2), (64, 1)):
        x = net.conv(net.conv(x, size=3, stride=stride), channels)
    return net.program(net.dense(net.pool(x, mean=True), 12))


def dense():
    net = Network()
    x = net.input(1, 1, 320)
    for channels in (64, 64, 8, 64, 320):
        x = net.dense(x, channels)
    return net.program(x)


def generated_for(name, core):
    made = {"residual": residual, "separable": separable, "dense": dense}
    if name in made:
        return generate("net", build(made[name](), CORES[core]))
    qdq = onnx.load(Path(__file__).parents[1] / f"stored/0.1.0/{name}.qdq.onnx")
    return qonnx_tools.compile(qdq, target=core, self_check=False).generated


@pytest.mark.parametrize("core", MAIN_CORES)
@pytest.mark.parametrize("name", CYCLES)
def test_a_model_takes_the_cycles_on_record(name, core):
    generated = generated_for(name, core)
    calls = generated.cadence.period if generated.cadence else 1
    counted = profile(generated, machine_for(core), random_inputs(generated.builds[0].program, calls))
    assert counted.cycles == pytest.approx(CYCLES[name][MAIN_CORES.index(core)], rel=TOLERANCE)
