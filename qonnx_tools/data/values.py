"""From stored values to those that an input takes."""

import numpy as np

from qonnx_tools.data.inputs import Input, show_shape
from qonnx_tools.data.source import Preprocessing
from qonnx_tools.errors import QonnxError
from qonnx_tools.fixedpoint import Array

_SCALE_THEM = 'Give the integers that the model takes, or set "scale" and "offset".'


def rescale(feeds: Array, steps: Preprocessing, place: str) -> Array:
    """Apply the scale, offset, mean and std to a stack of feeds."""
    if not steps.changes_values:
        return feeds
    scale, offset, mean, std = (_along_channels(each, feeds.shape[1:], steps.layout, place) for each in steps.factors)
    result: Array = (feeds * scale + offset - mean) / std
    return result


def scaling_of(steps: Preprocessing, shape: tuple[int, ...], place: str) -> tuple[Array, Array]:
    """The gain and the offset that `rescale` amounts to, for a feed of this shape."""
    scale, offset, mean, std = (_along_channels(each, shape, steps.layout, place) for each in steps.factors)
    return scale / std, (offset - mean) / std


def cast(feeds: Array, wanted: Input, place: str, way_out: str = _SCALE_THEM) -> Array:
    """A copy in the input's type. Values too large for a float type become infinite, and are caught as such."""
    with np.errstate(all="ignore"):
        result = feeds.astype(wanted.declared_dtype).astype(wanted.dtype, copy=False)
    if wanted.dtype.kind in "iub" and not np.can_cast(feeds.dtype, wanted.dtype):
        changed = ~np.isclose(result, feeds, rtol=0, atol=1e-6) & np.isfinite(feeds)
        if changed.any():
            raise QonnxError(
                f'{place}: input "{wanted.name}" takes {wanted.dtype}, which cannot hold the value '
                f"{feeds[changed][0]:g}. {way_out}"
            )
    return result


def _along_channels(values: tuple[float, ...], shape: tuple[int, ...], layout: str | None, place: str) -> Array:
    if len(values) == 1:
        return np.array(values)
    ends = {"channels_first": 1, "channels_last": len(shape) - 1}
    axes = {axis for name, axis in ends.items() if layout in (None, name) and shape[axis:][:1] == (len(values),)}
    if len(axes) != 1:
        remedy = 'Say where its channels are with "layout".' if axes else "Give one number, or one for each channel."
        raise QonnxError(f"{place}: {len(values)} numbers to scale an input of the shape {show_shape(shape)}. {remedy}")
    later_axes = len(shape) - 1 - axes.pop()
    return np.reshape(values, (-1, *[1] * later_axes))
