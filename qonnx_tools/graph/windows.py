"""The attributes that convolutions and pools share, with their defaults and with automatic padding worked out."""

from dataclasses import dataclass

import numpy as np

from qonnx_tools.fixedpoint import Array
from qonnx_tools.graph.nodes import Node, constant_of, has_shape, input_at, is_op, shape_of

_POOLS = ("AveragePool", "LpPool", "MaxPool")


@dataclass(frozen=True)
class WindowAttributes:
    """Each list has an entry for each spatial axis. It reads the node as it is now."""

    node: Node

    @property
    def kernel(self) -> list[int]:
        if stated := self.node.attrs.get("kernel_shape"):
            return list(stated)
        return list(shape_of(self.node.inputs[3 if self.node.op == "QLinearConv" else 1])[2:])

    @property
    def strides(self) -> list[int]:
        return self._per_axis("strides", 1)

    @property
    def dilations(self) -> list[int]:
        return self._per_axis("dilations", 1)

    @property
    def spans(self) -> list[int]:
        """From the first tap to the last."""
        return [(size - 1) * dilation + 1 for size, dilation in zip(self.kernel, self.dilations, strict=True)]

    @property
    def auto_pad(self) -> str:
        return str(self.node.attrs.get("auto_pad", "NOTSET"))

    @property
    def is_same(self) -> bool:
        """Whether the padding is SAME_UPPER or SAME_LOWER."""
        return self.auto_pad.startswith("SAME")

    @property
    def has_auto_pad(self) -> bool:
        return self.auto_pad != "NOTSET"

    @property
    def pads(self) -> Array:
        """The padding before (row 0) and after (row 1) each axis. For a transposed convolution, what is cropped.

        Where `auto_pad` or `output_shape` stands in for it, that of any node but a Conv may be negative.
        """
        if not self.is_same and "output_shape" not in self.node.attrs:
            return np.array(self.node.attrs.get("pads", [0, 0] * len(self.kernel)), np.int64).reshape(2, -1)
        total = self._total_padding()
        # Only SAME_UPPER leaves the odd cell for the end.
        before = total // 2 if self.auto_pad == "SAME_UPPER" else total - total // 2
        return np.stack([before, total - before])

    def set_pads(self, pads: Array) -> None:
        """Gives the node explicit padding."""
        kept = {key: value for key, value in self.node.attrs.items() if key not in ("auto_pad", "output_shape")}
        self.node.attrs = kept | {"pads": pads.ravel().tolist()}

    def _per_axis(self, key: str, default: int) -> list[int]:
        return list(self.node.attrs.get(key, [default] * len(self.kernel)))

    def _total_padding(self) -> Array:
        sizes = np.array(shape_of(self.node.inputs[0])[2:])
        results = np.array(shape_of(self.node.outputs[0])[2:])
        if self.node.op == "ConvTranspose":
            return np.asarray((sizes - 1) * self.strides + self.spans + self._per_axis("output_padding", 0) - results)
        total = np.asarray((results - 1) * self.strides + self.spans - sizes)
        return np.maximum(total, 0) if self.node.op == "Conv" else total


def is_same_and_dilated(node: Node) -> bool:
    """onnxruntime refuses such a convolution, and pads such a pool as if it were not dilated."""
    return (
        is_op(node, "Conv", "ConvInteger", "QLinearConv", *_POOLS)
        and _is_dilated(node)
        and WindowAttributes(node).is_same
    )


def pads_beyond_kernel(node: Node) -> bool:
    """onnxruntime wants less padding than a pool has taps, however far apart they are."""
    if not is_op(node, *_POOLS) or not _is_dilated(node):
        return False
    kernel = node.attrs.get("kernel_shape", [])
    return any(width >= taps for width, taps in zip(node.attrs.get("pads", []), [*kernel, *kernel], strict=False))


def _is_dilated(node: Node) -> bool:
    return bool(np.any(np.asarray(node.attrs.get("dilations", 1)) != 1))


def pad_widths(node: Node) -> Array | None:
    """What a Pad adds before (row 0) and after (row 1) each axis."""
    pads = constant_of(node.inputs[1])
    given = input_at(node, 3)
    if not has_shape(node.inputs[0]):
        return None
    rank = len(shape_of(node.inputs[0]))
    axes = np.arange(rank) if given is None else constant_of(given)
    if pads is None or axes is None:
        return None
    widths = np.zeros((2, rank), np.int64)
    widths[:, axes] = pads.reshape(2, -1)
    return widths
