"""Models for `target: onnx` beside their float originals, in onnxruntime with its default optimizations.

python -m benchmarks.runtime [model.onnx ...] [--data calibration.npz ...] [--passes int8]

Without models it takes common architectures with random weights. Times are CPU time on one thread, for one sample.
"""

import argparse
import math
import time
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

import qonnx_tools
from benchmarks.architectures import ARCHITECTURES
from benchmarks.cores import print_table
from qonnx_tools.data import Data, open_samples
from qonnx_tools.fixedpoint import Array
from tests.builder import random_data

ROUNDS = 15
ROUND_SECONDS = 0.01
ALL_LAYERS = {"insert_qdq": {"only_faster": False}}


def best_times(models: Sequence[onnx.ModelProto], feed: dict[str, Array]) -> list[float]:
    """In seconds. The models take turns, so that other work on the machine slows them alike."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    sessions = [ort.InferenceSession(model.SerializeToString(), options) for model in models]
    best = [math.inf] * len(models)
    for _ in range(ROUNDS):
        for index, session in enumerate(sessions):
            calls = max(int(ROUND_SECONDS / best[index]), 1)
            started = time.process_time()
            for _ in range(calls):
                session.run(None, feed)
            best[index] = min(best[index], (time.process_time() - started) / calls)
    return best


def compare(name: str, model: onnx.ModelProto, data: Data, passes: str) -> list[object]:
    chosen, everything = (
        qonnx_tools.quantize(model, data, passes=each, target="onnx") for each in (passes, [passes, ALL_LAYERS])
    )
    sample = next(iter(open_samples(data, model)))
    feed = {key: np.asarray(array) for key, array in sample.items()}
    in_float, *quantized = best_times([model, chosen, everything], feed)
    ratios = [f"{seconds / in_float:.2f}" for seconds in quantized]
    return [name, round(in_float * 1e6), *ratios, f"{chosen.ByteSize() / model.ByteSize():.2f}"]


def jobs(models: Sequence[Path], data: Sequence[Path]) -> Iterator[tuple[str, onnx.ModelProto, Data]]:
    for path, samples in zip(models, data, strict=True):
        yield str(path), onnx.load(path), samples
    if not models:
        for name, build in ARCHITECTURES.items():
            model = build()
            yield name, model, random_data(model)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", type=Path, help="float ONNX files")
    parser.add_argument("--data", nargs="+", type=Path, default=[], help="calibration data for each model")
    parser.add_argument("--passes", default="int8", help="the recipe")
    given = parser.parse_args()
    if len(given.models) != len(given.data):
        parser.error("give --data one file for each model")
    warnings.simplefilter("ignore")
    rows = [compare(*job, given.passes) for job in jobs(given.models, given.data)]
    print_table(["model", "float, µs", "time, of float's", "with `only_faster: false`", "size, of float's"], rows)


if __name__ == "__main__":
    main()
