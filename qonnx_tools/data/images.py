"""Image files as samples of one input."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from qonnx_tools.data.inputs import Input, only_input, show_shape
from qonnx_tools.data.source import DataSource
from qonnx_tools.data.tables import LABELS, InMemory, Spool, Stored, Table
from qonnx_tools.errors import QonnxError
from qonnx_tools.fixedpoint import Array
from qonnx_tools.graph.readable import check_readable

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_DEEP_MODES = ("I", "I;16", "I;16B", "I;16L", "F")


@dataclass(frozen=True)
class _Frame:
    """The picture that an input takes."""

    height: int | None
    width: int | None
    channels: int
    channels_first: bool


def read_images(files: Mapping[Path, str | None], inputs: Sequence[Input], source: DataSource, place: str) -> Table:
    wanted = only_input(inputs, place)
    frame = _frame(wanted, source, place)
    spool = None
    for path in files:
        pixels = _decode(path, frame, source)
        spool = spool or Spool(pixels.shape, pixels.dtype)
        if pixels.shape != spool.shape[1:]:
            raise QonnxError(f'{path}: its size is not that of the images before it. Set "resize: [height, width]".')
        if pixels.dtype != spool.dtype:
            raise QonnxError(f"{path}: its bit depth is not that of the images before it. Convert it.")
        spool.extend(pixels[None])
    assert spool is not None
    arrays: dict[str, Stored] = {wanted.name: spool}
    if None not in files.values():
        arrays[LABELS] = InMemory(np.array(list(files.values())))
    return Table(place, arrays)


def _frame(wanted: Input, source: DataSource, place: str) -> _Frame:
    sizes = wanted.sizes or ()
    frames = []
    if len(sizes) == 4 or (len(sizes) == 3 and sizes[0] == 3):
        first, middle, last = sizes[-3:]
        if first in _MODES and source.layout != "channels_last":
            frames.append(_Frame(height=middle, width=last, channels=first, channels_first=True))
        if last in _MODES and source.layout != "channels_first":
            frames.append(_Frame(height=first, width=middle, channels=last, channels_first=False))
    elif len(sizes) == 3:
        frames.append(_Frame(height=sizes[1], width=sizes[2], channels=1, channels_first=True))
    if len(frames) != 1:
        remedy = 'Say where its channels are with "layout".' if frames else "An image has 1, 3 or 4 channels."
        raise QonnxError(f'{place}: holds images, but input "{wanted.name}" takes {show_shape(sizes)}. {remedy}')
    return frames[0]


def _decode(path: Path, frame: _Frame, source: DataSource) -> Array:
    from PIL import Image, ImageOps

    check_readable(path)
    try:
        with Image.open(path) as opened:
            image = ImageOps.exif_transpose(opened)
            # Pillow would clip 16-bit pixels, as of thermal and depth cameras, to 255.
            image = image.convert("F" if image.mode in _DEEP_MODES else _MODES[frame.channels])
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise QonnxError(f"{path}: not an image, or a truncated one. Replace or remove it.") from error
    height, width = _size(frame, source, image.height, image.width, path)
    interpolation = Image.Resampling[source.interpolation.upper()]
    if source.center_crop:
        image = ImageOps.fit(image, (width, height), interpolation)
    pixels = np.atleast_3d(np.asarray(image.resize((width, height), interpolation)))
    pixels = np.broadcast_to(pixels, (height, width, frame.channels))
    if source.channel_order == "bgr" and frame.channels > 1:
        pixels = pixels[..., [2, 1, 0, 3][: frame.channels]]
    return pixels.transpose(2, 0, 1) if frame.channels_first else pixels


def _size(frame: _Frame, source: DataSource, height: int, width: int, path: Path) -> tuple[int, int]:
    if isinstance(source.resize, tuple):
        return source.resize
    size = frame.height or height, frame.width or width
    if size != (height, width) and not source.resize:
        raise QonnxError(
            f"{path}: is {height} high and {width} wide, but the model takes {size[0]} by {size[1]}. "
            'Set "resize: true", with the "interpolation" that training used.'
        )
    return size
