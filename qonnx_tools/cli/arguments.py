"""The commands, their arguments and their help."""

import argparse
from pathlib import Path

from qonnx_tools.version import VERSION

CONFIG = Path("passes.yaml")

_STATUSES = """exit status: 0 done; 1 bad input, or the model cannot be converted; 2 wrong arguments;
3 `check` has findings; 4 a compiler or QEMU is missing; 130 interrupted."""

COMMANDS = {
    "init": "Write a commented passes.yaml for a model.",
    "run": "Convert a model as its config says, and write the C, the ONNX file and the report.",
    "analyze": "Say whether a model converts, and what each layer would take. It needs no data.",
    "evaluate": "Compare the quantized model with the original on your data.",
    "check": "Look for saturation, clipping and other faults of a quantized model.",
    "verify": "Build the C, run it on this machine and under QEMU, and compare its bytes with the simulator's.",
    "profile": "Count the instructions and stalls of each layer under QEMU, and measure flash, RAM and stack.",
    "record": "List each layer's scales, multipliers and shifts, and write its integers for one sample.",
    "passes": "List the passes, their options and the recipes.",
    "schema": "Print the JSON schema of passes.yaml, for editors.",
}


def make_parser() -> argparse.ArgumentParser:
    about = "Rewrite and quantize ONNX models, and compile them to integer C for microcontrollers."
    parser = argparse.ArgumentParser("qonnx-tools", description=about, epilog=_STATUSES)
    parser.add_argument(
        "--version", action="version", version=f"qonnx-tools {VERSION}", help="show the version and exit"
    )
    group = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    commands = {}
    for name, summary in COMMANDS.items():
        command = group.add_parser(name, help=summary, description=summary, epilog=_STATUSES)
        command.add_argument("--json", action="store_true", help="print the answer, or the error, as JSON")
        if name not in ("init", "passes", "schema"):
            _add_job(command)
        commands[name] = command

    add = commands["init"].add_argument
    add("model", type=Path, metavar="MODEL", help="an .onnx, .keras, .h5, .tflite or .pt2 file")
    add("--to", type=Path, default=CONFIG, metavar="FILE", help="where to write it (default: passes.yaml)")
    _add_target_and_data(commands["init"])

    commands["run"].add_argument("-o", "--output", type=Path, metavar="FOLDER", help="where to write the files")
    commands["run"].add_argument("--name", help="the name of the files, and the prefix in C")

    add = commands["evaluate"].add_argument
    add("--quantized", type=Path, metavar="FILE", help="evaluate this model, and do not run the passes")
    add("--top", type=_positive, default=5, metavar="K", help="the k of top-k accuracy (default: 5)")

    add = commands["verify"].add_argument
    add("--samples", type=_positive, default=4, metavar="N", help="N from the data, and N of noise (default: 4)")
    for name in ("verify", "profile"):
        add = commands[name].add_argument
        add("--clang", metavar="PROGRAM", help="build for the target with this clang, not with gcc")
        add("--cflags", default="-O2", metavar="FLAGS", help="for the generated C, as in --cflags=-Os (default: -O2)")

    add = commands["record"].add_argument
    add("--tensors", type=Path, metavar="FOLDER", help="write the bytes of every input, layer and output there")
    add("--sample", type=int, default=0, metavar="N", help="its number in the data (default: 0); with none, noise")

    commands["passes"].add_argument("name", nargs="?", help="a pass to describe in full")
    return parser


def _add_target_and_data(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    targets = "a chip such as stm32f4, nrf52840, rp2040 or esp32s3; a core such as cortex-m4 or rv32; portable; or onnx"
    add("-t", "--target", help=targets)
    add("--calibration", type=Path, metavar="DATA", help="samples to choose the ranges from")
    add("--evaluation", "--data", type=Path, metavar="DATA", help="samples to measure on")


def _add_job(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("source", type=Path, nargs="?", default=CONFIG, help="a config, or a model (default: passes.yaml)")
    _add_target_and_data(command)
    add("--passes", metavar="RECIPE", help="a recipe; `qonnx-tools passes` lists them")
    help_text = "any key, as if it stood in the config: --set ram=64KB --set calibration.limit=100"
    add("-s", "--set", action="append", default=[], type=_assignment, metavar="KEY=VALUE", help=help_text)


def _assignment(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise argparse.ArgumentTypeError(f'write KEY=VALUE, not "{text}"')
    return key.strip(), value


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f'expected a number above zero, not "{text}"')
    return int(text)
