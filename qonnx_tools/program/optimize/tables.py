"""Merging a table with the function of one value that follows it."""

from dataclasses import replace

from qonnx_tools.program import Elementwise, Op, Program, map_ops
from qonnx_tools.program.ops import Lookup
from qonnx_tools.program.optimize.uses import Uses


def merge_tables(program: Program) -> Program:
    """The first table of each pair is left behind as a dead op."""
    uses = Uses(program)
    merged: dict[Op, Op] = {}
    for op in uses.results:
        if _is_function(op) and (writer := _private_writer(op, uses)):
            first = merged.get(writer, writer)
            # The merged table reads the first one's input later, when it must still be the same.
            if isinstance(first, Lookup) and uses.sole_writer(first.inputs[0].buffer):
                merged[op] = _composed(first, op)
    return replace(program, steps=map_ops(program.steps, lambda op: [merged.get(op, op)]))


def _is_function(op: Op) -> bool:
    """Whether it applies one function of one quantized value to every element."""
    access = op.checked_access
    is_unary = len(op.inputs) == 1 and op.inputs[0].shape == op.output.shape
    return is_unary and not op.has_floats and isinstance(access, Elementwise) and access.is_uniform(op)


def _private_writer(op: Op, uses: Uses) -> Op | None:
    """The op in the same scope that makes this one's input, if nothing else uses that."""
    (x,) = op.inputs
    write = uses.sole_writer(x.buffer)
    if write is None or write.scope != uses.results[op].scope:
        return None
    return write.op if x.is_whole and len(uses.of[x.buffer]) == 2 else None


def _composed(table: Lookup, function: Op) -> Lookup:
    (x,) = function.inputs
    y = function.output
    arguments = x.encoding.centre(table.output.encoding.saturate(table.table))
    # Each entry of the table is one sample of the same op on a single element.
    single = tuple(1 for _ in x.shape)
    on_one_element = replace(function, inputs=(x.part(0, single),), output=y.part(0, single))
    values = on_one_element.evaluate(arguments.reshape(-1, *single)).ravel()
    return Lookup(function.name, (table.inputs[0].part(0, y.shape),), y, values.clip(*y.encoding.span))
