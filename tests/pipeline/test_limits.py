"""A model that is accepted under `flash:` or `ram:` keeps the limit when firmware links and runs it."""

import re
import subprocess
from pathlib import Path

import pytest

import qonnx_tools
from qonnx_tools import QonnxError
from qonnx_tools.codegen import Options, build, generate
from qonnx_tools.codegen.code_size import CodeSize
from qonnx_tools.pipeline.footprint import bound
from qonnx_tools.report.text import resource_lines
from qonnx_tools.targets import CORES
from qonnx_tools.verify import linking, random_inputs
from qonnx_tools.verify.profile import profile
from tests.differential.test_front_ends import front_end_graph
from tests.differential.trial import make_trial
from tests.networks import random_program
from tests.programs import machine_for

STORED = Path(__file__).parents[1] / "stored/0.1.0"
DIGITS = STORED / "digits.qdq.onnx"
GESTURES = STORED / "gestures.qdq.onnx"
"""It has state."""


def compiled(model, target, **keys):
    return qonnx_tools.compile(model, target=target, self_check=False, **keys)


def needed(model, target, key):
    """The figure in the refusal of a limit that is far too low."""
    with pytest.raises(QonnxError, match=f"more than `{key}: 64`") as refusal:
        compiled(model, target, **{key: 64})
    return int(re.search(r"needs about (\d+) bytes", str(refusal.value))[1])


def flash_by_gcc(result, cpu, folder):
    """With the toolchain's own linker script."""
    machine_for(cpu)
    result.save(folder)
    flags = [*CORES[cpu].toolchain.flags, "-O2", "-ffunction-sections", "-fdata-sections", "-nostartfiles"]
    roots = "-Wl,--gc-sections,-e,net_run,-u,net_reset"
    subprocess.run(["arm-none-eabi-gcc", *flags, roots, "net.c", "-o", "net.elf"], cwd=folder, check=True)
    sizes = subprocess.run(["arm-none-eabi-size", "net.elf"], cwd=folder, check=True, capture_output=True, text=True)
    text, data = sizes.stdout.splitlines()[1].split()[:2]
    return int(text) + int(data)


def summary(result):
    return dict(resource_lines(result.resources, "any", result.build.core.memory))


@pytest.fixture
def no_compiler(monkeypatch, tmp_path):
    linking._link.cache_clear()
    monkeypatch.setenv("PATH", str(tmp_path))


@pytest.mark.cross
@pytest.mark.parametrize(("model", "target"), [(DIGITS, "cortex-m0plus"), (GESTURES, "cortex-m4")])
def test_the_flash_that_a_refusal_names_is_accepted_and_nearly_all_used(model, target, tmp_path):
    machine_for(target)
    limit = needed(model, target, "flash")
    result = compiled(model, target, flash=limit)
    assert limit - 64 <= flash_by_gcc(result, target, tmp_path) <= limit
    assert summary(result)["flash"] == f"{result.resources.flash:,} bytes (linked)"


@pytest.mark.cross
@pytest.mark.parametrize("target", ["cortex-m0plus", "cortex-m55"])
def test_what_a_build_without_limits_links_to_is_a_limit_that_works(target, tmp_path):
    limit = flash_by_gcc(compiled(DIGITS, target, optimize="size"), target, tmp_path) + 48
    assert flash_by_gcc(compiled(DIGITS, target, flash=limit), target, tmp_path) <= limit


@pytest.mark.cross
def test_portable_c_keeps_its_limit_on_each_kind_of_core(tmp_path):
    result = compiled(GESTURES, "portable", flash=(limit := needed(GESTURES, "portable", "flash")))
    assert max(flash_by_gcc(result, cpu, tmp_path) for cpu in ("cortex-m0plus", "cortex-m4")) <= limit


@pytest.mark.cross
@pytest.mark.parametrize("target", ["cortex-m0plus", "rv32"])
def test_the_ram_that_a_refusal_names_holds_the_real_stack(target):
    emulator = machine_for(target)
    limit = needed(GESTURES, target, "ram")
    result = compiled(GESTURES, target, ram=limit)
    measured = profile(generated=result.generated, emulator=emulator, inputs=random_inputs(result.program, 1))
    assert limit - 32 <= measured.ram + measured.stack <= limit


@pytest.mark.parametrize("key", ["flash", "ram"])
def test_without_a_compiler_the_bound_is_held_to_the_limit(no_compiler, key):
    limit = needed(GESTURES, "cortex-m4", key)
    result = compiled(GESTURES, "cortex-m4", **{key: limit})
    assert getattr(result.build, key) < getattr(result.resources, key) <= limit
    assert re.fullmatch(r"at most .* \(estimated, not linked\)", summary(result)["flash"])


def test_a_run_without_limits_links_nothing():
    before = linking._link.cache_info()
    assert compiled(GESTURES, "cortex-m4").resources.basis == "estimate"
    assert linking._link.cache_info() == before


@pytest.mark.cross
def test_a_roomy_limit_links_once():
    machine_for("cortex-m4")
    linking._link.cache_clear()
    assert compiled(GESTURES, "cortex-m4", flash="1 MB", ram="64 KB").resources.basis == "linked"
    assert linking._link.cache_info().misses == 1


PROGRAMS = {
    "state": lambda: random_program(2, layers=3),
    "floats": lambda: random_program(5, layers=3, floats=True),
    "a 64-bit division": lambda: make_trial(101).program,
    "an FFT of radix 5": lambda: make_trial(3, front_end_graph).program,
}


@pytest.mark.cross
@pytest.mark.parametrize("name", PROGRAMS)
def test_the_bound_is_safe_and_the_estimate_is_near(name):
    program = PROGRAMS[name]()
    targets = ["cortex-m0plus", "cortex-m4", "cortex-m55", "rv32", "portable"]
    for target, goal in zip(targets, ["size", "speed", "ram", "size", "speed"], strict=True):
        toolchain = machine_for("cortex-m0plus" if target == "portable" else target).toolchain
        built = build(program, CORES[target], Options(goal))
        linked = linking.link(generate("net", built), toolchain)
        most = bound(built)
        assert linked.flash <= most.flash <= 2.5 * linked.flash
        assert built.ram - built.stack + linked.stack <= most.ram
        if target != "portable":
            assert CodeSize.of(built).estimate == pytest.approx(linked.flash, rel=0.35)
