"""From the attributes of an ONNX convolution or pool to a window over channels-last images."""

from collections.abc import Sequence

import numpy as np

from qonnx_tools.graph import Node, shape_of
from qonnx_tools.graph.windows import WindowAttributes
from qonnx_tools.ops.lowering import View
from qonnx_tools.program import Window
from qonnx_tools.program.window import Pair


def why_not_image(node: Node) -> str | None:
    rank = len(shape_of(node.inputs[0])) - 2
    return None if rank in (1, 2) else f"it has {rank} spatial axes. Only one or two are supported"


class Geometry:
    """A node's spatial axes as (rows, columns). A signal with one axis runs down the rows, whichever axis it has."""

    def __init__(self, node: Node) -> None:
        attributes = WindowAttributes(node)
        self._axes = _rows_and_columns(node, attributes.kernel)
        before, after = np.maximum(attributes.pads, 0).tolist()
        self.pads_before = self._pair(before, missing=0)
        self.pads_after = self._pair(after, missing=0)
        self.result = self._pair(shape_of(node.outputs[0])[2:])
        self.window = Window(
            self._pair(attributes.kernel),
            self._pair(attributes.strides),
            self._pair(attributes.dilations),
            self.pads_before,
        )

    def channels_last(self, view: View) -> View:
        """(N, C, ...) to (N, rows, columns, C). It serves for weights too."""
        view = view.transpose([0, *(2 + axis for axis in self._axes), 1])
        return view if len(self._axes) == 2 else view.reshape(*view.shape[:2], 1, view.shape[2])

    def channels_first(self, view: View) -> View:
        """Undoes `channels_last`."""
        if len(self._axes) == 1:
            view = view.reshape(*view.shape[:2], view.shape[3])
        return view.untranspose([0, *(2 + axis for axis in self._axes), 1])

    def _pair(self, values: Sequence[int], missing: int = 1) -> Pair:
        ordered = [*(int(values[axis]) for axis in self._axes), missing]
        return ordered[0], ordered[1]


def _rows_and_columns(node: Node, kernel: Sequence[int]) -> tuple[int, ...]:
    """The ONNX spatial axes that are the rows and the columns."""
    if len(kernel) == 1:
        return (0,)
    is_one_row = shape_of(node.inputs[0])[2] == shape_of(node.outputs[0])[2] == kernel[0] == 1
    return (1, 0) if is_one_row else (0, 1)
