"""How a tensor of the windowed model appears in the streamed one."""

from dataclasses import dataclass, replace
from typing import Self

from qonnx_tools.errors import QonnxError
from qonnx_tools.graph import Model, Node, Value, describe


class CannotStreamError(QonnxError):
    def __init__(self, node: Node, reason: str) -> None:
        super().__init__(f"{describe(node)} cannot be streamed: {reason}.")


@dataclass(frozen=True, eq=False)
class Block:
    """The nodes that run in the calls whose number is `phase` more than a multiple of `rate`."""

    scope: Model
    rate: int
    phase: int


@dataclass(frozen=True)
class Timing:
    """Calls are counted from the first frame of a window. Frame `n` of the tensor is known in call `time(n)`."""

    length: int
    rate: int
    delay: int
    clean: range
    """The frames that no padding reaches. Only they stay the same as the window slides."""
    padded_before: Node | None = None
    padded_after: Node | None = None

    def time(self, frame: int) -> int:
        return self.delay + frame * self.rate

    def age(self, frame: int, call: int) -> int:
        """How many newer frames there are by that call."""
        return (call - self.time(frame)) // self.rate

    def slid(self, node: Node, length: int, start: int, stride: int = 1, span: int = 1) -> Self:
        """For a result whose frame `n` is made from the `span` frames that begin at `start + n * stride`."""
        first = max(-((start - self.clean.start) // stride), 0)
        end = min((self.clean.stop - span - start) // stride + 1, length)
        return type(self)(
            length=length,
            rate=self.rate * stride,
            delay=self.time(start + span - 1),
            clean=range(first, end),
            padded_before=self.padded_before if self.clean.start else node,
            padded_after=self.padded_after if self.clean.stop < self.length else node,
        )

    def joined(self, other: Self) -> Self:
        """For a result that takes each frame from both."""
        starts_last = max(self, other, key=lambda timing: timing.clean.start)
        ends_first = min(self, other, key=lambda timing: timing.clean.stop)
        return replace(
            self,
            delay=max(self.delay, other.delay),
            clean=range(starts_last.clean.start, ends_first.clean.stop),
            padded_before=starts_last.padded_before,
            padded_after=ends_first.padded_after,
        )

    def require_clean_end(self) -> None:
        """Refuses unless the newest frame is clean."""
        if self.padded_after and self.clean.stop < self.length:
            raise CannotStreamError(
                self.padded_after,
                "it pads the end of the window, so it looks at frames that have not arrived. Train it with causal"
                " or no padding",
            )
        if self.padded_before and not self.clean:
            missing = (self.clean.start + 1 - self.length) * self.rate
            raise CannotStreamError(
                self.padded_before,
                "it pads the start of the window, and that reaches even the newest result, so nothing can be kept"
                f" from call to call. Export the model with a window that is at least {missing} frames longer",
            )


@dataclass(frozen=True)
class Signal:
    frame: Value
    """The newest frame. It keeps the time axis, with a size of 1."""
    block: Block
    axis: int | None
    """None for a tensor that sums up the window. It counts as one frame."""
    timing: Timing
    quantizer: tuple[Value, ...] = ()
    """The scale and the zero point of the grid that its values lie on."""
