"""Instructions, modelled cycles, flash, RAM and stack of quantized models, on emulated cores.

python -m benchmarks.models build/net.qdq.onnx [more models] [--data test.npz ...] [--core cortex-m4] [--layers]
"""

from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np
import onnx

from benchmarks.cores import MAIN_CORES, measure, parser_for, print_table
from qonnx_tools.codegen import Options
from qonnx_tools.data import open_samples
from qonnx_tools.errors import QonnxError
from qonnx_tools.fixedpoint import Array
from qonnx_tools.frontends import load_model
from qonnx_tools.lower import lower
from qonnx_tools.program import Program
from qonnx_tools.verify import random_inputs
from qonnx_tools.verify.profile import Profile


def print_layers(measured: Profile) -> None:
    """The bands of a fused layer are added up."""
    macs, cycles = Counter[tuple[str, str]](), Counter[tuple[str, str]]()
    for layer in measured.layers:
        macs[layer.name, layer.method] += layer.macs
        cycles[layer.name, layer.method] += layer.cycles
    rows = [
        (name[-40:], method, macs[name, method], total, f"{total / count:.2f}" if (count := macs[name, method]) else "")
        for (name, method), total in cycles.items()
    ]
    print_table(["layer", "method", "MACs", "modelled cycles", "a MAC"], rows)


def inputs_for(program: Program, model: onnx.ModelProto, data: Path | None, count: int) -> list[Array]:
    if data is None:
        return random_inputs(program, 1)
    feeds = list(islice(open_samples(data, model, role="benchmark"), count))
    return [np.stack([port.encode(feed[port.name]) for feed in feeds]) for port in program.inputs]


def figures(runs: list[Profile]) -> list[int]:
    """Kernels that skip zeros take longer on some samples than on others."""
    instructions, cycles = (sum(getattr(run, name) for run in runs) // len(runs) for name in ("instructions", "cycles"))
    macs = sum(layer.macs for layer in runs[0].layers)
    return [macs, instructions, cycles, runs[0].flash, runs[0].ram, max(run.stack for run in runs)]


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("models", nargs="+", type=Path, help="quantized ONNX or TFLite files")
    parser.add_argument("--data", nargs="+", type=Path, help="samples for each model; default: one random input")
    parser.add_argument("--samples", type=int, default=4, help="how many of them to average over")
    parser.add_argument("--optimize", choices=("speed", "size", "ram"), default="speed")
    parser.add_argument("--flash", type=int, metavar="BYTES")
    parser.add_argument("--ram", type=int, metavar="BYTES")
    parser.add_argument("--layers", action="store_true", help="also print each layer")
    given = parser.parse_args()
    options, rows = Options(given.optimize, given.flash, given.ram), []
    if given.data and len(given.data) != len(given.models):
        parser.error("--data needs one file for each model")
    for path, data in zip(given.models, given.data or [None] * len(given.models), strict=True):
        program = lower(model := load_model(path))
        inputs = inputs_for(program, model, data, given.samples)
        for core in given.core or MAIN_CORES:
            runs = measure(program, core, options, inputs, given.clang)
            rows.append((path, core, *figures(runs)))
            if given.layers:
                print(f"{path} on {core}, for the first sample\n")
                print_layers(runs[0])
    print_table(["model", "core", "MACs run", "instructions", "modelled cycles", "flash", "RAM", "stack"], rows)


if __name__ == "__main__":
    try:
        main()
    except QonnxError as error:
        raise SystemExit(f"error: {error}") from None
