"""The header and the source file that firmware gets."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from qonnx_tools.codegen.build import Build, state_bytes, state_offsets
from qonnx_tools.codegen.emit.body import Body
from qonnx_tools.codegen.emit.checksum import crc32_of, crc_of_nibble
from qonnx_tools.codegen.emit.entry import Entry
from qonnx_tools.codegen.emit.ports import port_values
from qonnx_tools.codegen.emit.steps import case_lines
from qonnx_tools.codegen.emit.unit import (
    Table,
    TranslationUnit,
    float_literal,
    initializer,
    render_file,
    string_literal,
)
from qonnx_tools.codegen.input_alignment import input_alignments
from qonnx_tools.fixedpoint import round_up
from qonnx_tools.memory.arena import ARENA_ALIGNMENT
from qonnx_tools.program import Buffer, all_ops
from qonnx_tools.program.cadence import Cadence
from qonnx_tools.targets.guards import MISMATCHES
from qonnx_tools.version import VERSION

_STACK_ALIGNMENT = 16


@dataclass(frozen=True)
class Generated:
    name: str
    header: str
    source: str
    builds: tuple[Build, ...]
    """The core's build, then the portable one that `NAME_PORTABLE` selects, unless they are the same."""
    cadence: Cadence | None = None
    """If the model takes a frame a call."""


def generate(
    name: str, *builds: Build, cadence: Cadence | None = None, classes: Sequence[str] = (), model_hash: str = ""
) -> Generated:
    """`name` is a C identifier. Takes the core's build and, optionally, a portable one of the same program."""
    program = builds[0].program
    ports = port_values(name, program)
    values = {
        "name": name,
        "NAME": name.upper(),
        "core": builds[0].core,
        "mismatches": MISMATCHES.get(builds[0].core.guard, ()),
        "advice": partial(_advice, name, has_twin=len(builds) > 1),
        "version": VERSION,
        "model_hash": model_hash,
        "crc_of_nibble": crc_of_nibble(),
        "cadence": cadence,
        "classes": list(map(string_literal, classes)),
        "variants": [_variant(name, build, ports["conversion_tables"]) for build in builds],
        "state_bytes": max(state_bytes(build.program) for build in builds),
        "arena_alignment": ARENA_ALIGNMENT,
        "input_alignments": input_alignments(builds),
        "has_floats": any(op.computes_in_float for op, _ in all_ops(program.steps)),
        "float_literal": float_literal,
        "initializer": initializer,
        "string_literal": string_literal,
        **ports,
    }
    header, source = (render_file(file, **values) + "\n" for file in ("net.h.j2", "net.c.j2"))
    return Generated(name, header, source, builds, cadence)


def _advice(name: str, target: str, *, has_twin: bool) -> str:
    """For a build that cannot run the tuned code."""
    advice = f"The fastest that runs in this build is `target: {target}`"
    return f"{advice}, or define {name.upper()}_PORTABLE." if has_twin and target == "portable" else f"{advice}."


def _variant(name: str, build: Build, conversion_tables: Sequence[Table]) -> dict[str, Any]:
    unit = TranslationUnit(name)
    program = build.program
    writer = Body(build, unit)
    body = list(case_lines(build.slices, writer) if build.slices else writer.lines(program.steps))
    routines = [function.text for function in unit.functions if "QONNX_END_ROUTINE" in function.text]
    unit.comment = "the state's initial values"
    resets = [_reset(buffer, offset, unit) for buffer, offset in state_offsets(program).items()]
    tables = [*unit.constants, *conversion_tables]
    return {
        "has_assembly": bool(routines),
        "uses_r9": any(re.search(r"\br9\b", text) for text in routines),
        "arena_bytes": build.arena.size,
        "working_bytes": build.arena.working_size,
        "body": body,
        "entry": Entry(name, program),
        "layers": [string_literal(op.name) for op, _ in all_ops(program.steps)],
        "resets": resets,
        "stack_bytes": round_up(build.most_stack, _STACK_ALIGNMENT),
        "tables": tables,
        "crc32": crc32_of(table.values for table in tables),
        "slices": build.slices,
        "charges": np.array(build.slices.charges if build.slices else ()),
        "unit": unit,
        "inputs": [build.arena.offsets[port.tensor.buffer] + port.tensor.offset for port in program.inputs],
        "outputs": [build.arena.offsets[port.tensor.buffer] + port.tensor.offset for port in program.outputs],
    }


def _reset(buffer: Buffer, offset: int, unit: TranslationUnit) -> str:
    assert buffer.data is not None
    image = buffer.data.view(np.uint8)
    value = str(image[0])
    if (image != image[0]).any():  # The table has the state's own type, as the order of bytes depends on the core.
        value = f"((const uint8_t *){unit.constant('initial_state', buffer.data)})[i]"
    return f"for (int32_t i = 0; i < {buffer.size}; i++) ((uint8_t *)state)[{offset} + i] = {value};"
