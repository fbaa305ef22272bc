"""Removing plain copies, by letting one side of each lie in the other's memory."""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable
from dataclasses import replace
from operator import attrgetter

from qonnx_tools.program import Buffer, Elementwise, Gather, MemorySpace, Op, Program, Tensor
from qonnx_tools.program.optimize.dead import keep_ops
from qonnx_tools.program.optimize.uses import Span, Use, Uses

_POSITION = attrgetter("position")

InPlaceTest = Callable[[Op], bool]
"""Whether some kernel can run an element-wise op whose output is the very bytes of an input."""


def remove_copies(program: Program, runs_in_place: InPlaceTest) -> Program:
    uses = Uses(program)
    coalescer = _Coalescer(uses, runs_in_place)
    kept = set(uses.results)
    for op in uses.results:
        if _is_plain_copy(op) and coalescer.absorb(op):
            kept.remove(op)
    if len(kept) == len(uses.results):
        return program
    return replace(program, steps=keep_ops(program.steps, kept)).with_tensors(coalescer.located)


def _is_plain_copy(op: Op) -> bool:
    access = op.access
    return isinstance(access, Gather) and access.is_copy(op) and op.output.holds_elements_of(op.inputs[0])


class _Coalescer:
    """Moves a guest buffer to a place in a host buffer, if nothing else disturbs that place while the guest lives.

    It keeps the `Uses` up to date: those of a guest become the host's.
    """

    def __init__(self, uses: Uses, runs_in_place: InPlaceTest) -> None:
        self._uses = uses
        self._runs_in_place = runs_in_place
        self._places: dict[Buffer, Tensor] = {}

    def located(self, tensor: Tensor) -> Tensor:
        """Where it lies after all moves so far."""
        while place := self._places.get(tensor.buffer):
            tensor = replace(
                tensor, buffer=place.buffer, offset=place.offset + tensor.offset, step=place.step + tensor.step
            )
        return tensor

    def absorb(self, op: Op) -> bool:
        """Makes a copy needless if it can, and says whether it did."""
        copy = self._uses.results[op]
        source = self.located(op.inputs[0])
        destination = self.located(op.output)
        for guest, place in ((source, destination), (destination, source)):
            if self._can_move(guest, place, copy, is_source=guest is source):
                self._move(guest, place, copy)
                return True
        return False

    def _move(self, guest: Tensor, place: Tensor, copy: Use) -> None:
        self._places[guest.buffer] = place
        hosted = self._uses.of[place.buffer]
        del hosted[_within(hosted, Span(copy.position, copy.position))]
        for use in self._uses.of.pop(guest.buffer):
            if use.op is not copy.op:
                insort(hosted, use, key=_POSITION)

    def _can_move(self, guest: Tensor, place: Tensor, copy: Use, is_source: bool) -> bool:
        if guest.buffer.space is not MemorySpace.ARENA or not guest.is_whole or guest.buffer is place.buffer:
            return False
        if not place.is_word_aligned or (place.buffer.space is MemorySpace.FLASH and place.step):
            return False
        own = [use for use in self._uses.of[guest.buffer] if use.op is not copy.op]
        if not own or any(use.scope[: len(copy.scope)] != copy.scope for use in own):
            return False
        if place.buffer.space is not MemorySpace.ARENA and any(use.op is None for use in own):
            return False  # Outputs lie in the arena, and so does any input that can move.
        if any(use.writes and (use.position > copy.position or not is_source) for use in own):
            return False  # The two sides would no longer be equal.
        return self._is_undisturbed(guest, place, copy, own)

    def _is_undisturbed(self, guest: Tensor, place: Tensor, copy: Use, own: list[Use]) -> bool:
        """Whether the other uses of the place let the guest, whose uses are `own`, lie there for all its life."""
        depth = len(copy.scope)
        first = min(copy.position, self._span(own[0], depth).first)
        last = max(copy.position, self._span(own[-1], depth).last)
        hosted = self._uses.of[place.buffer]
        for use in hosted[_within(hosted, Span(first, last))]:
            if use.op is copy.op or not self._meets(use, place, copy):
                continue
            if use.writes:
                return False
            # Until the copy, the place holds its old contents. After it, both names mean the same bytes.
            reads_old_contents = use.position < copy.position
            if reads_old_contents and not (use.scope == copy.scope and self._is_update(use, own[0], guest, place)):
                return False
        return True

    def _span(self, use: Use, depth: int) -> Span:
        """A use inside a further body may come at any time in that body."""
        if len(use.scope) > depth:
            return self._uses.spans[use.scope[depth]]
        return Span(use.position, use.position)

    def _meets(self, use: Use, place: Tensor, copy: Use) -> bool:
        """Whether the use may touch a byte of the place."""
        tensor = self.located(use.tensor)
        last_iteration = 0
        if loop := use.loop:
            if loop not in copy.scope:
                last_iteration = loop.count - 1
            elif tensor.step != place.step:
                return True
        first, last = tensor.extent(0), tensor.extent(last_iteration)
        start, stop = min(first.start, last.start), max(first.stop, last.stop)
        return bool(start < place.offset + place.nbytes and place.offset < stop)

    def _is_update(self, read: Use, write: Use, guest: Tensor, place: Tensor) -> bool:
        """Whether the op that fills the guest reads the place element by element, and so can work in place."""
        op = read.op
        if op is None or op is not write.op or not isinstance(op.access, Elementwise):
            return False
        x, y = self.located(read.tensor), self.located(write.tensor)
        is_aligned = x.offset == place.offset and x.step == place.step
        if not (is_aligned and x.size == y.size and x.nbytes == y.nbytes == guest.nbytes):
            return False
        output = replace(y, buffer=place.buffer, offset=place.offset, step=place.step)
        return self._runs_in_place(replace(op, inputs=tuple(map(self.located, op.inputs)), output=output))


def _within(uses: list[Use], span: Span) -> slice:
    """Of uses in order of position."""
    return slice(bisect_left(uses, span.first, key=_POSITION), bisect_right(uses, span.last, key=_POSITION))
