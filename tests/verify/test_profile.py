import subprocess
from dataclasses import replace

import pytest

from qonnx_tools import QonnxError
from qonnx_tools.targets import CORES
from qonnx_tools.verify import compare, emulator_for
from qonnx_tools.verify.profile import profile
from tests.programs import machine_for
from tests.projects import compiled


@pytest.mark.cross
@pytest.mark.parametrize("target", ["cortex-m0plus", "cortex-m4", "cortex-m55", "rv32"])
def test_the_count_is_that_of_the_emulators_own_trace(tmp_path, target):
    model, machine, trace = compiled(target=target), machine_for(target), tmp_path / "trace"
    counted = profile(model.generated, machine, model.probes(None))
    options = subprocess.run([machine.board.emulator[0], "--help"], capture_output=True, check=True).stdout
    stepping = ["-accel", "tcg,one-insn-per-tb=on"] if b"one-insn-per-tb" in options else ["-singlestep"]
    tracing = replace(
        machine,
        board=replace(
            machine.board, emulator=(*machine.board.emulator, *stepping, "-d", "exec,nochain", "-D", str(trace))
        ),
    )
    profile(model.generated, tracing, model.probes(None))
    functions = [line.split()[-1] for line in trace.read_text("ascii").splitlines() if line.startswith("Trace")]
    start = functions.index("net_run")
    assert counted.instructions == functions.index("main", start) - start
    assert counted.instructions == sum(layer.instructions for layer in counted.layers)
    assert all(0 < layer.instructions / 2 < layer.cycles < 3 * layer.instructions for layer in counted.layers)
    assert max(counted.layers, key=lambda layer: layer.instructions).name == "conv"
    assert counted.flash > 8 * 18 + 7 * 32 and 0 < counted.stack < 1024 and counted.ram == model.resources.arena


@pytest.mark.cross
@pytest.mark.parametrize("core", ["m0", "m3", "m23", "m7", "m33", "m85"])
def test_sibling_cores_give_the_same_bytes(core):
    machine_for(target := f"cortex-{core}")
    model = compiled(target=target)
    compare(model.program, model.generated, emulator_for(CORES[target]), model.probes(None))


@pytest.mark.cross
@pytest.mark.parametrize(
    ("fault", "message"), [("memory[-1] ^= 1;", "outside its arena"), ("__builtin_trap();", "crash")]
)
def test_faults_on_the_board_are_noticed(fault, message):
    model = compiled(target="cortex-m4")
    broken = replace(model.generated, source=model.source.replace("NET_BEGIN(0);", fault))
    with pytest.raises(QonnxError, match=message):
        compare(model.program, broken, machine_for("cortex-m4"), model.probes(None))
