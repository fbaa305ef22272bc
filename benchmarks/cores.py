"""What the benchmarks of the generated C share: the cores, one checked measurement, and tables."""

import argparse
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from qonnx_tools.codegen import Build, Options, build, generate
from qonnx_tools.fixedpoint import Array
from qonnx_tools.program import Program
from qonnx_tools.targets import CORES, PORTABLE, Core
from qonnx_tools.verify import compare, emulator_for
from qonnx_tools.verify.profile import Profile, profile

MAIN_CORES = ["cortex-m4", "cortex-m55", "cortex-m0plus", "rv32"]


@dataclass(frozen=True)
class Bench:
    core: Core
    """What runs the C."""
    built_for: Core
    """What its kernels are chosen for."""
    clang: str | None


@dataclass(frozen=True)
class Measurement:
    build: Build
    profiles: list[Profile]
    """One for each sample. Their layers are the ops of the build's program, in order."""


def parser_for(description: str | None, has_variants: bool = True) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    boards = [name for name, core in CORES.items() if emulator_for(core)]
    about = f"may be repeated; default: one core of each family. One of: {', '.join(boards)}"
    parser.add_argument("--core", action="append", choices=boards, metavar="TARGET", help=about)
    if not has_variants:
        return parser
    parser.add_argument("--wait-states", type=int, metavar="N", help="in place of the target's; 0 is for code in RAM")
    parser.add_argument("--portable", action="store_true", help="run the C of `target: portable` on each target")
    parser.add_argument("--clang", metavar="COMMAND", help="compile with this clang instead of gcc")
    return parser


def benches(given: argparse.Namespace) -> list[Bench]:
    """Those that the arguments of `parser_for` ask for."""
    cores = [CORES[name] for name in given.core or MAIN_CORES]
    if given.wait_states is not None:
        cores = [replace(core, memory=replace(core.memory, wait_states=given.wait_states)) for core in cores]
    return [Bench(core, PORTABLE if given.portable else core, given.clang) for core in cores]


def measure(program: Program, bench: Bench, options: Options, inputs: Sequence[Array]) -> Measurement:
    """Figures count only for code that gives the simulator's bytes."""
    emulator = emulator_for(bench.core)
    assert emulator
    emulator = replace(emulator, clang=bench.clang)
    built = replace(build(program, bench.built_for, options), core=bench.core)
    generated = generate("net", built)
    compare(program, generated, emulator, inputs)
    profiles = []
    for sample in range(len(inputs[0])):
        profiles.append(profile(generated, emulator, [codes[sample : sample + 1] for codes in inputs]))
    return Measurement(built, profiles)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """As Markdown."""
    body = [[_cell(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(header, *body, strict=True)]
    rule = ["-" * width for width in widths]
    for row in (header, rule, *body):
        padded = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        print(f"| {' | '.join(padded)} |")
    print(flush=True)


def _cell(value: object) -> str:
    return f"{value:,}" if isinstance(value, int) else str(value)
