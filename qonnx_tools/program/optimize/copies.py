"""Removing plain copies, by letting one side of each lie in the other's memory."""

from bisect import bisect_left, bisect_right, insort
from dataclasses import replace
from operator import attrgetter

from qonnx_tools.program import Buffer, Loop, MemorySpace, Op, Program, Tensor
from qonnx_tools.program.ops import Affine, Binary, Interpolate, Lookup, Rearrange
from qonnx_tools.program.optimize.dead import only
from qonnx_tools.program.optimize.uses import Use, Uses, is_whole

_POSITION = attrgetter("position")


def remove_copies(program: Program) -> Program:
    uses = Uses(program)
    merger = _Merger(uses)
    kept = {op for op, result in uses.results.items() if not (_is_plain_copy(op) and merger.absorbs(op, result))}
    if len(kept) == len(uses.results):
        return program
    return replace(program, steps=only(program.steps, kept)).with_tensors(merger.located)


def _is_plain_copy(op: Op) -> bool:
    return isinstance(op, Rearrange) and op.is_copy and op.output.encoding.holds_codes_of(op.inputs[0].encoding)


class _Merger:
    """Moves a guest buffer to a place in a host buffer, if nothing else disturbs that place while the guest lives."""

    def __init__(self, uses: Uses) -> None:
        self._uses = uses
        self._places: dict[Buffer, Tensor] = {}

    def located(self, tensor: Tensor) -> Tensor:
        while place := self._places.get(tensor.buffer):
            offset, step = place.offset + tensor.offset, place.step + tensor.step
            tensor = replace(tensor, buffer=place.buffer, offset=offset, step=step)
        return tensor

    def absorbs(self, copy: Op, result: Use) -> bool:
        source, destination = self.located(copy.inputs[0]), self.located(copy.output)
        for guest, place in ((source, destination), (destination, source)):
            if self._can_move(guest, place, result, is_source=guest is source):
                self._places[guest.buffer] = place
                hosted = self._uses.of[place.buffer]
                first, end = (find(hosted, result.position, key=_POSITION) for find in (bisect_left, bisect_right))
                del hosted[first:end]
                for use in self._uses.of.pop(guest.buffer):
                    if use.op is not copy:
                        insort(hosted, use, key=_POSITION)
                return True
        return False

    def _can_move(self, guest: Tensor, place: Tensor, copy: Use, is_source: bool) -> bool:
        if guest.buffer.space is not MemorySpace.ARENA or not is_whole(guest) or guest.buffer is place.buffer:
            return False
        if not place.is_word_aligned or (place.buffer.space is MemorySpace.FLASH and place.step):
            return False
        own = [use for use in self._uses.of[guest.buffer] if use.op is not copy.op]
        if not own or any(use.scope[: len(copy.scope)] != copy.scope for use in own):
            return False
        if place.buffer.space is not MemorySpace.ARENA and any(use.op is None for use in own):
            return False
        spans = [self._span(use, len(copy.scope)) for use in own]
        if any(use.writes and (use.position > copy.position or not is_source) for use in own):
            return False
        first, last = min(copy.position, spans[0][0]), max(copy.position, spans[-1][1])
        hosted = self._uses.of[place.buffer]
        for use in hosted[bisect_left(hosted, first, key=_POSITION) : bisect_right(hosted, last, key=_POSITION)]:
            if use.op is copy.op or not self._meets(use, place, copy):
                continue
            # Until the copy, the place holds its old contents. After it, both names mean the same bytes.
            if use.writes or (
                use.position < copy.position
                and not (use.scope == copy.scope and self._is_update(use, own[0], guest, place))
            ):
                return False
        return True

    def _span(self, use: Use, depth: int) -> tuple[int, int]:
        """A use inside a further body may come at any time in that body."""
        return self._uses.spans[use.scope[depth]] if len(use.scope) > depth else (use.position, use.position)

    def _meets(self, use: Use, place: Tensor, copy: Use) -> bool:
        tensor = self.located(use.tensor)
        loop = next((step for step in use.scope if isinstance(step, Loop)), None)
        turns = (0, loop.count - 1) if loop and loop not in copy.scope else (0,)
        if tensor.step != place.step and loop in copy.scope:
            return True
        start, stop = min(tensor.extent(t).start for t in turns), max(tensor.extent(t).stop for t in turns)
        return bool(start < place.offset + place.nbytes and place.offset < stop)

    def _is_update(self, read: Use, write: Use, guest: Tensor, place: Tensor) -> bool:
        """Whether the op that fills the guest reads the place element by element, and so can work in place."""
        if read.op is not write.op or not isinstance(read.op, Affine | Binary | Interpolate | Lookup):
            return False
        x, y = self.located(read.tensor), self.located(write.tensor)
        is_aligned = (x.offset, x.step, x.size, x.nbytes) == (place.offset, place.step, y.size, y.nbytes)
        return is_aligned and y.nbytes == guest.nbytes
