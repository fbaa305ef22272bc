"""Modelled cycles a MAC, or an element, for every kind of layer on every core, at random sizes.

    python -m benchmarks.operators [--core cortex-m4] [--only depthwise] [--seed 1]

Each layer is quantized and lowered like any model, and gets the fastest kernel there is for it.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from benchmarks.cores import MAIN_CORES, measure, parser_for, print_table
from benchmarks.layers import WITH_WEIGHTS, WITHOUT_WEIGHTS, Layer, Size
from qonnx_tools.codegen import Options
from qonnx_tools.errors import QonnxError
from qonnx_tools.lower import lower
from qonnx_tools.program import MemorySpace, Program, Tensor, map_ops
from qonnx_tools.targets import CORES
from qonnx_tools.verify import random_inputs
from tests.builder import Builder, random_data
from tests.quantized import quantized

_NO_LIMITS = Options(flash=1 << 30, ram=1 << 30)
_WORST_RATIO = 2  # Between a layer with odd channel counts and its aligned neighbour.
_BATCH = 40  # Layers in one program.


@dataclass(frozen=True, eq=False)
class Case:
    kind: str
    variant: str
    program: Program

    @property
    def work(self) -> int:
        """MACs, or else the elements of the largest input or output."""
        ports = (*self.program.inputs, *self.program.outputs)
        return self.program.macs or max(port.tensor.size for port in ports)

    @property
    def label(self) -> tuple[str, ...]:
        x, y = ("x".join(map(str, side[-1].tensor.shape[1:])) for side in (self.program.inputs, self.program.outputs))
        return self.kind, self.variant, f"{x} to {y}", "MAC" if self.program.macs else "element"


def lowered(layer: Layer, size: Size, **formats: Any) -> Program:
    b = Builder()
    model = b.model(layer(b, size))
    return lower(quantized(model, random_data(model, 2), ["simplify", "calibrate", {"insert_qdq": formats}]))


def cases(seed: int, only: str) -> Iterator[Case]:
    random = np.random.default_rng(seed)
    for kind, layer in (WITH_WEIGHTS | WITHOUT_WEIGHTS).items():
        odd = Size(*random.integers(7, 19, 2).tolist(), *(2 * random.integers(4, 24, 2) + 1).tolist())
        if only in kind:
            yield Case(kind, "int8", lowered(layer, odd.aligned()))
            yield Case(kind, "int8, odd", lowered(layer, odd))
            yield Case(kind, "int16", lowered(layer, odd.aligned(), activation_bits=16))
            if kind in WITH_WEIGHTS:
                yield Case(kind, "int4 weights", lowered(layer, odd.aligned(), weight_bits=4))


def side_by_side(batch: list[Case], signed: bool) -> Program:
    """One program, whose ops are named by the number of their case. Its tensors are stored as inside a model."""

    def stored(x: Tensor) -> Tensor:
        is_inner = x.buffer.space is MemorySpace.ARENA
        return replace(x, type=x.encoding.with_sign(signed or x.encoding.bits > 8)) if is_inner else x

    def named(number: int, case: Case) -> Any:
        return map_ops(case.program.steps, lambda op: [replace(op, name=str(number))])

    return Program(
        tuple(port for case in batch for port in case.program.inputs),
        tuple(port for case in batch for port in case.program.outputs),
        tuple(step for number, case in enumerate(batch) for step in named(number, case)),
    ).with_tensors(stored)


def rates(chosen: list[Case], core: str, clang: str | None) -> dict[Case, tuple[float, bool]]:
    """The cycles for each unit of work, and whether most of them were spent in portable C."""
    cycles, portable = Counter[Case](), Counter[Case]()
    for start in range(0, len(chosen), _BATCH):
        batch = chosen[start : start + _BATCH]
        program = side_by_side(batch, signed=CORES[core].activation_dtype is np.int8)
        for layer in measure(program, core, _NO_LIMITS, random_inputs(program, 1), clang)[0].layers:
            cycles[batch[int(layer.name)]] += layer.cycles
            portable[batch[int(layer.name)]] += layer.cycles * ("portable" in layer.method)
    return {case: (cycles[case] / case.work, 2 * portable[case] > cycles[case]) for case in chosen}


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--only", default="", metavar="TEXT", help="the layers whose names contain it")
    parser.add_argument("--seed", type=int, default=0, help="of the sizes")
    given = parser.parse_args()
    chosen = list(cases(given.seed, given.only))
    found = {core: rates(chosen, core, given.clang) for core in given.core or MAIN_CORES}
    rows = [(*case.label, *(f"{each[case][0]:.2f}{'*' * each[case][1]}" for each in found.values())) for case in chosen]
    print_table(["layer", "variant", "shapes", "cycles for each", *found], rows)
    print("* portable C: this core has no tuned kernel for it.")
    for aligned, odd in pairwise(chosen):
        for core, each in found.items():
            if odd.variant == "int8, odd" and (ratio := each[odd][0] / each[aligned][0]) > _WORST_RATIO:
                print(f"{odd.kind} on {core} is {ratio:.1f} times as slow with odd channel counts.")


if __name__ == "__main__":
    try:
        main()
    except QonnxError as error:
        raise SystemExit(f"error: {error}") from None
