"""CPU time and peak memory of quantizing, beside onnxruntime's quantizer and the TFLite converter.

python -m benchmarks.quantization [model.onnx calibration.npz] [--keras model.h5] [--tensorflow PYTHON] [--quick]

The data's keys are the model's inputs. Everything runs on one thread. Peak memory needs Linux.
"""

import argparse
import json
import logging
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import NamedTuple

os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")  # Before numpy is imported.

import numpy as np
import onnx
from onnxruntime import quantization

import qonnx_tools
from benchmarks.cores import print_table

EXAMPLE = Path(__file__).parents[1] / "models" / "digits"
REWRITES = ["simplify", "unify_recurrence", "fold_rescaling", "fuse_batchnorm"]
TFLITE = """
import sys, numpy as np, tensorflow as tf, tf_keras
data = np.load(sys.argv[2])
samples = data[data.files[0]].astype(np.float32)
converter = tf.lite.TFLiteConverter.from_keras_model(tf_keras.models.load_model(sys.argv[1], compile=False))
converter.optimizations = [tf.lite.Optimize.DEFAULT]
converter.representative_dataset = lambda: ([sample[None]] for sample in samples)
converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
converter.inference_input_type = converter.inference_output_type = tf.int8
converter.convert()
"""

MEASURE_CHILD = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, capture_output=True)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(f"{used.ru_utime + used.ru_stime:.2f} {used.ru_maxrss / 1024:.0f}")
"""
ONNXRUNTIME_METHODS = {"minmax": "MinMax", "percentile": "Percentile", "kld": "Percentile", "mse": "Percentile"}
"""What each of our calibration methods is timed against."""

Data = dict[str, np.ndarray]


class Usage(NamedTuple):
    """Of a whole process, as the table shows it."""

    cpu_seconds: str
    peak_megabytes: str


class Reader(quantization.CalibrationDataReader):
    def __init__(self, data: Data) -> None:
        count = min(len(array) for array in data.values())
        self._rows = ({name: array[index : index + 1] for name, array in data.items()} for index in range(count))

    def get_next(self) -> Data | None:
        return next(self._rows, None)


def with_onnxruntime(model: Path, data: Data, method: str, work: Path) -> None:
    quantization.quant_pre_process(model, work / "prepared.onnx", skip_symbolic_shape=True)
    with redirect_stdout(None):
        chosen = quantization.CalibrationMethod[method]
        quantization.quantize_static(
            work / "prepared.onnx", work / "theirs.onnx", Reader(data), per_channel=True, calibrate_method=chosen
        )


def with_ours(model: Path, data: Data, method: str, work: Path) -> None:
    passes = "fast" if method == "minmax" else [*REWRITES, {"calibrate": {"method": method}}, "insert_qdq"]
    onnx.save(qonnx_tools.quantize(model, data, passes=passes), work / "ours.onnx")


def seconds(job: Callable[[], None]) -> float:
    """The best of three, which leaves imports out."""
    times = []
    for _ in range(3):
        started = time.process_time()
        job()
        times.append(time.process_time() - started)
    return min(times)


def usage_of(command: Sequence[str | Path]) -> Usage:
    # A child starts with the peak of its parent, so a small process in between does the measuring.
    done = subprocess.run([sys.executable, "-c", MEASURE_CHILD, *command], check=True, capture_output=True, text=True)
    return Usage(*done.stdout.split())


def default_run(model: Path, data: Data, work: Path) -> Usage:
    np.savez(work / "data.npz", **data)
    settings = {"model": str(model.resolve()), "calibration": "data.npz", "target": "cortex-m4", "self_check": False}
    (work / "passes.yaml").write_text(json.dumps(settings), encoding="utf-8")
    return usage_of([sys.executable, "-m", "qonnx_tools.run", work / "passes.yaml"])


def compare_methods(model: Path, data: Data, work: Path) -> None:
    proto = onnx.load(model)
    if proto.opset_import[0].version < 13:  # onnxruntime needs it for a scale per channel.
        proto = onnx.version_converter.convert_version(proto, 13)
    onnx.save(proto, work / "float.onnx")
    theirs = {}
    for peer in set(ONNXRUNTIME_METHODS.values()):
        theirs[peer] = seconds(partial(with_onnxruntime, work / "float.onnx", data, peer, work))
    rows = []
    for method, peer in ONNXRUNTIME_METHODS.items():
        ours = seconds(partial(with_ours, model, data, method, work))
        rows.append([method, f"{ours:.3f}", peer, f"{theirs[peer]:.3f}", f"{ours / theirs[peer]:.2f}"])
    print_table(["method", "seconds", "onnxruntime's", "seconds", "ratio"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", type=Path, default=EXAMPLE / "digits.onnx")
    parser.add_argument("data", nargs="?", type=Path, default=EXAMPLE / "calibration.npz")
    parser.add_argument("--keras", type=Path, help="the same model as a Keras 2 file, for the TFLite converter")
    parser.add_argument("--tensorflow", default=sys.executable, metavar="PYTHON", help="a Python that has it")
    parser.add_argument("--quick", action="store_true", help="leave out the run on ten times the samples")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    stored = np.load(options.data)
    inputs = [value.name for value in onnx.load(options.model).graph.input]
    data = {name: stored[name].astype(np.float32) for name in inputs if name in stored}
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        compare_methods(options.model, data, work)
        rows = [["default run", *default_run(options.model, data, work)]]
        if options.keras:
            converter = [options.tensorflow, "-c", TFLITE, options.keras, work / "data.npz"]
            rows.append(["TFLite converter", *usage_of(converter)])
        if not options.quick:
            tenfold = {name: np.concatenate([array] * 10) for name, array in data.items()}
            rows.append(["default run, ten times the samples", *default_run(options.model, tenfold, work)])
        print_table(["process", "seconds", "peak MB"], rows)


if __name__ == "__main__":
    main()
