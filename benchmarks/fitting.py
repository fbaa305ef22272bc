"""What limits on flash cost a model: noise, modelled cycles and RAM, and the time of the conversion.

python -m benchmarks.fitting model.onnx calibration.npz test.npz --flash "60 KB" --flash "80 KB" [--core cortex-m4]

The first row of each core has no limit. Cycles are counted on the first test sample.
"""

import time
from pathlib import Path

import numpy as np

import qonnx_tools
from benchmarks.cores import MAIN_CORES, parser_for, print_table
from qonnx_tools.codegen import generate
from qonnx_tools.verify import compare, emulator_for
from qonnx_tools.verify.profile import profile

HEADER = ["target", "limit", "flash", "SQNR, dB", "cycles", "of those, stalls", "RAM", "seconds"]


def row(model: Path, calibration: Path, test: Path, target: str, flash: str | None) -> list[object]:
    started = time.perf_counter()
    quantized = qonnx_tools.quantize(model, calibration, target=target, flash=flash, min_sqnr=-100)
    compiled = qonnx_tools.compile(quantized, target=target, flash=flash, self_check=False)
    seconds = time.perf_counter() - started
    emulator = emulator_for(compiled.build.core)
    assert emulator
    with np.load(test) as arrays:
        sample = {port.name: arrays[port.name][0] for port in compiled.program.inputs}
    inputs = compiled.test_inputs([sample], real=1, random=0)
    generated = generate("net", compiled.build)
    compare(compiled.program, generated, emulator, inputs)
    counted = profile(generated, emulator, inputs)
    sqnr = min(output.pooled_db for output in qonnx_tools.evaluate(model, compiled, test).outputs)
    used = compiled.resources
    return [target, flash or "", used.flash, f"{sqnr:.1f}", counted.cycles, counted.stalls, used.ram, f"{seconds:.1f}"]


def main() -> None:
    parser = parser_for(__doc__, has_variants=False)
    for name in ("model", "calibration", "test"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--flash", action="append", default=[], metavar="SIZE", help="may be repeated")
    given = parser.parse_args()
    runs = [(target, flash) for target in given.core or MAIN_CORES for flash in (None, *given.flash)]
    print_table(HEADER, [row(given.model, given.calibration, given.test, *run) for run in runs])


if __name__ == "__main__":
    main()
