"""Small models with their data and config, as a user has them."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx

import qonnx_tools
from qonnx_tools.cli.console import execute
from tests.builder import Builder, random_data, run_onnx

PLAIN = {"model": "net.onnx", "calibration": "calibration.npz", "passes": "fast", "self_check": False}


def classifier(first="conv", seed=0):
    b = Builder(seed)
    x = b.Relu(b.Conv(b.input(1, 2, 6, 6, name="x"), b.weights(8, 2, 3, 3), b.weights(8), name=first))
    x = b.Flatten(b.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2], name="pool"))
    return b.model(b.Softmax(b.Gemm(x, b.weights(7, 32), transB=1, name="dense"), name="softmax"))


def accumulator():
    """Has the input `h` for state, whose next value is its second output."""
    b = Builder()
    x, h = b.input(1, 4, name="x"), b.input(1, 4, name="h")
    kept = b.Tanh(b.Add(b.Gemm(x, b.weights(4, 4)), b.Gemm(h, b.weights(4, 4))))
    model = b.model(b.Gemm(kept, b.weights(4, 3)), kept)
    return model, {"h": kept}


def labelled_data(model, count=40):
    """Every fourth label is not the class that the model chooses."""
    data = random_data(model, count, seed=1)
    labels = run_onnx(model, data)[0].reshape(count, -1).argmax(axis=1)
    labels[::4] = (labels[::4] + 1) % 7
    return data | {"labels": labels}


def write_project(folder, model=None, *, samples=32, **keys):
    """Returns the path of the config."""
    model = model or classifier()
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(model, folder / "net.onnx")
    calibration = {name: x for name, x in random_data(model, samples).items() if name not in keys.get("state", ())}
    np.savez(folder / "calibration.npz", **calibration)
    if keys.get("evaluation") == "test.npz":
        np.savez(folder / "test.npz", **labelled_data(model))
    (folder / "passes.yaml").write_text(json.dumps(PLAIN | keys, indent=0), "utf-8")
    return folder / "passes.yaml"


def compiled(model=None, **keys):
    model = model or classifier()
    return qonnx_tools.compile(qonnx_tools.quantize(model, random_data(model), passes="fast"), self_check=False, **keys)


def command(capsys, *arguments):
    """The exit status, standard output and standard error."""
    status = execute(list(map(str, arguments)))
    return status, *capsys.readouterr()


def answer(capsys, *arguments):
    status, out, err = command(capsys, *arguments, "--json")
    assert status == 0, err
    return json.loads(out)


def command_in_subprocess(*arguments):
    """Its standard output. For projects with plugins, since nothing that one registers can be taken back."""
    program = [sys.executable, "-m", "qonnx_tools"]
    done = subprocess.run([*program, *arguments], cwd=Path(__file__).parents[1], capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
    return done.stdout


def contents(folder):
    """Every file and folder below it."""
    return {path.relative_to(folder).as_posix(): path.is_file() and path.read_bytes() for path in folder.rglob("*")}
