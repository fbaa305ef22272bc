"""The cases of the function that runs one part of an inference in steps."""

from collections.abc import Iterator

from qonnx_tools.codegen.emit.body import PHASE, Body
from qonnx_tools.codegen.emit.unit import comment_text
from qonnx_tools.codegen.slices import Part, Slices
from qonnx_tools.program import If, Loop, Op, Step


def case_lines(slices: Slices, body: Body) -> Iterator[str]:
    """The cursor already points at the next part, and a jump changes that."""
    for number, part in enumerate(slices.parts):
        yield f"case {number}: {{"
        yield from (f"    {line}" for line in _part_lines(part, body))
        yield "    break;"
        yield "}"


def _part_lines(part: Part, body: Body) -> Iterator[str]:
    jump = part.jump
    if any(map(_moves, part.steps)) or (isinstance(jump, If) and jump.flag.step):
        yield "const int32_t iteration = cursor->iteration;"
    yield from body.lines(part.steps)
    if jump is None:
        return
    if isinstance(jump, Op):
        yield f"if ({PHASE} != 0) cursor->part = {part.target};"
        return
    yield f"/* {comment_text(jump.name)} */"
    if isinstance(jump, Loop):
        yield f"if (++cursor->iteration < {jump.count}) cursor->part = {part.target};"
        yield "else cursor->iteration = 0;"
    else:
        yield f"if (!({body.condition(jump)})) cursor->part = {part.target};"


def _moves(step: Step) -> bool:
    """With the iterations of a loop round it."""
    if isinstance(step, Loop):
        return False
    if isinstance(step, If):
        return bool(step.flag.step) or any(map(_moves, step.body))
    return any(x.step for x in step.operands)
