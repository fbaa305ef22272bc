import numpy as np
import onnx
import pytest

from benchmarks import fitting, models, operators
from benchmarks.cores import Bench
from benchmarks.layers import WITH_WEIGHTS, WITHOUT_WEIGHTS, Size
from qonnx_tools.codegen import build
from qonnx_tools.codegen.kernel import Method
from qonnx_tools.lower import lower
from qonnx_tools.targets import CORES
from tests.builder import Builder, random_data
from tests.programs import machine_for
from tests.quantized import quantized

pytestmark = pytest.mark.cross


def table(benchmark, arguments, monkeypatch, capsys):
    machine_for("cortex-m4")
    monkeypatch.setattr("sys.argv", ["benchmark", *map(str, arguments), "--core", "cortex-m4"])
    benchmark.main()
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("|")]
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return [dict(zip(header, row, strict=True)) for row in rows]


def test_a_layer_is_measured_in_each_variant(monkeypatch, capsys):
    rows = table(operators, ["--only", "pointwise /2"], monkeypatch, capsys)
    assert [row["variant"] for row in rows] == ["int8", "int8, odd", "int16", "int4 weights"]
    assert all(0.5 < float(row["cortex-m4"]) < 4 for row in rows)


def test_a_limit_is_measured_beside_no_limit(tmp_path, monkeypatch, capsys):
    b = Builder()
    model = b.model(b.Conv(b.input(1, 16, 6, 6), b.weights(32, 16, 3, 3)))
    onnx.save(model, tmp_path / "model.onnx")
    np.savez(data := tmp_path / "data.npz", **random_data(model))
    free, limited = table(fitting, [tmp_path / "model.onnx", data, data, "--flash", "5000"], monkeypatch, capsys)
    assert int(limited["flash"].replace(",", "")) <= 5000 < int(free["flash"].replace(",", ""))
    assert float(limited["SQNR, dB"]) < float(free["SQNR, dB"])


@pytest.mark.parametrize("description", ["portable", "assembly"])
def test_portable_c_is_told_from_assembly_whatever_a_method_calls_itself(monkeypatch, description):
    machine_for("cortex-m4")
    monkeypatch.setattr(Method, "__str__", lambda _: description)
    size = Size(rows=4, columns=4, channels=16, outputs=16)
    in_assembly = operators.Case("pointwise", "int8", operators.lowered(WITH_WEIGHTS["pointwise"], size))
    in_c = operators.Case("arg max", "int8", operators.lowered(WITHOUT_WEIGHTS["arg max"], size))
    rates = operators.rates([in_assembly, in_c], Bench(CORES["cortex-m4"], CORES["cortex-m4"], clang=None))
    assert not rates[in_assembly].is_portable
    assert rates[in_c].is_portable


def test_a_model_is_measured_on_its_own_samples(tmp_path, monkeypatch, capsys):
    b = Builder()
    model = b.model(b.Gemm(b.input(1, 32), b.weights(16, 32), transB=1))
    data = random_data(model, 2)
    qdq = quantized(model, data)
    onnx.save(qdq, tmp_path / "net.onnx")
    np.savez(tmp_path / "data.npz", **data)
    (row,) = table(models, [tmp_path / "net.onnx", "--data", tmp_path / "data.npz"], monkeypatch, capsys)
    assert (row["MACs run"], row["RAM"]) == ("512", str(build(lower(qdq), CORES["cortex-m4"]).arena.size))


def test_stalls_have_a_column_and_portable_c_runs_on_a_core(monkeypatch, capsys):
    tuned = table(operators, ["--only", "pointwise /2"], monkeypatch, capsys)[0]
    assert 0 < float(tuned["stalls on cortex-m4"]) < float(tuned["cortex-m4"])
    portable = table(operators, ["--only", "pointwise /2", "--portable", "--wait-states", 0], monkeypatch, capsys)[0]
    assert float(portable["cortex-m4"].removesuffix("*")) > float(tuned["cortex-m4"])
    assert portable["cortex-m4"].endswith("*")
    assert "stalls on cortex-m4" not in portable
