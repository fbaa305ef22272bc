"""Estimates include a core's wait states and `profile` does not, so each figure has to say which it is."""

from dataclasses import replace
from pathlib import Path

import pytest

from qonnx_tools.report import text
from qonnx_tools.targets import CORES, MemoryModel
from qonnx_tools.verify.profile import Profile
from tests.programs import machine_for
from tests.projects import answer, command, compiled, write_project

WITH_WAIT_STATES = "(modelled, with 5 flash wait states)"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    slow_flash = replace(CORES["cortex-m4"], name="slow-flash", memory=MemoryModel(wait_states=5))
    monkeypatch.setitem(CORES, slow_flash.name, slow_flash)
    monkeypatch.chdir(tmp_path)
    write_project(tmp_path)


def line(output, label):
    (found,) = [each for each in output.splitlines() if each.startswith(f"{label}  ")]
    return found


def printed(capsys, *arguments):
    status, out, err = command(capsys, *arguments)
    assert status == 0, err
    return out


@pytest.mark.parametrize("name", ["run", "analyze"])
def test_an_estimate_names_the_wait_states_in_it(capsys, name):
    assert WITH_WAIT_STATES in line(printed(capsys, name, "-t", "slow-flash"), "cycles")
    assert "(modelled)" in line(printed(capsys, name, "-t", "cortex-m4"), "cycles")


@pytest.mark.parametrize(
    ("target", "sentence"), [("slow-flash", "which profile leaves out"), ("cortex-m4", "assume no wait states")]
)
def test_the_page_says_whether_its_cycles_include_wait_states(capsys, target, sentence):
    printed(capsys, "run", "-t", target)
    assert sentence in Path("build/report.html").read_text("utf-8")


@pytest.mark.cross
def test_profile_leaves_wait_states_out_and_gives_the_estimate_that_has_them(capsys):
    machine_for("cortex-m4")
    estimate = answer(capsys, "run", "-t", "slow-flash")["resources"]["cycles"]
    counted = answer(capsys, "profile", "-t", "slow-flash")
    assert counted["cycles"] < 2 * counted["instructions"] < estimate

    output = printed(capsys, "profile", "-t", "slow-flash")
    assert f"{counted['cycles']:,} (modelled, with cortex-m4 timings and no wait states)" in line(output, "cycles")
    assert f"about {estimate:,} cycles {WITH_WAIT_STATES}" in line(output, "estimate")
    assert "estimate" not in printed(capsys, "profile", "-t", "cortex-m4")


def test_the_worst_case_beside_a_profile_names_its_wait_states():
    used = replace(compiled().resources, cycles=2000, worst_cycles=3000)
    counted = Profile(instructions=500, cycles=700, timing="cortex-m4", flash=0, ram=0, stack=0, layers=())
    output = text.profile_text(counted, "noise", used, wait_states=5)
    assert f"3,000 cycles {WITH_WAIT_STATES}" in line(output, "at worst")
