"""Merging a table with the function of one value that follows it."""

from dataclasses import replace

from qonnx_tools.program import Op, Program, map_ops
from qonnx_tools.program.ops import Affine, Interpolate, Lookup
from qonnx_tools.program.optimize.uses import Uses, is_whole


def merge_tables(program: Program) -> Program:
    """The first table of each pair is left behind as a dead op."""
    uses, merged = Uses(program), dict[Op, Op]()
    for op, result in uses.results.items():
        x = op.inputs[0]
        if not _is_function(op) or len(uses.of[x.buffer]) != 2 or not is_whole(x):
            continue
        write = uses.sole_writer(x.buffer)
        first = merged.get(write.op, write.op) if write and write.op and write.scope == result.scope else None
        if isinstance(first, Lookup) and uses.sole_writer(first.inputs[0].buffer):
            values = op.evaluate(x.encoding.centre(first.output.encoding.saturate(first.table))).ravel()
            source = first.inputs[0].part(0, op.output.shape)
            merged[op] = Lookup(op.name, (source,), op.output, values.clip(*op.output.encoding.span))
    return replace(program, steps=map_ops(program.steps, lambda op: [merged.get(op, op)]))


def _is_function(op: Op) -> bool:
    return isinstance(op, Lookup | Interpolate) or (isinstance(op, Affine) and op.is_uniform)
