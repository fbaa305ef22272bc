"""Image files as samples of one input."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from qonnx_tools.data.inputs import Input, only_input, show_shape
from qonnx_tools.data.samples import Shape
from qonnx_tools.data.source import DataSource
from qonnx_tools.data.tables import LABELS, InMemory, Spool, Stored, Table
from qonnx_tools.errors import QonnxError
from qonnx_tools.fixedpoint import Array
from qonnx_tools.graph.readable import check_readable

if TYPE_CHECKING:
    from PIL import Image, ImageFile

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_DEEP_MODES = ("I", "I;16", "I;16B", "I;16L", "F")
_TIFF_BITS_PER_SAMPLE = 258
_DEEPEST = 65535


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
    return Table(place, arrays, is_image=True)


def is_picture(shape: Shape) -> bool:
    """Whether a feed has a picture's channels or, as a sequence does not, two equal sides."""
    if len(shape) == 4:
        return shape[1] in _MODES or shape[3] in _MODES
    return len(shape) == 3 and shape[1] == shape[2] > 1


def _frame(wanted: Input, source: DataSource, place: str) -> _Frame:
    sizes = wanted.sizes or ()
    layout = source.preprocessing(wanted).layout
    frames = []
    if len(sizes) == 4 or (len(sizes) == 3 and sizes[0] == 3):
        first, middle, last = sizes[-3:]
        if first in _MODES and layout != "channels_last":
            frames.append(_Frame(height=middle, width=last, channels=first, channels_first=True))
        if last in _MODES and layout != "channels_first":
            frames.append(_Frame(height=first, width=middle, channels=last, channels_first=False))
    elif len(sizes) == 3:
        frames.append(_Frame(height=sizes[1], width=sizes[2], channels=1, channels_first=True))
    if len(frames) != 1:
        remedy = 'Say where its channels are with "layout".' if frames else "An image has 1, 3 or 4 channels."
        raise QonnxError(f'{place}: holds images, but input "{wanted.name}" takes {show_shape(sizes)}. {remedy}')
    return frames[0]


def _decode(path: Path, frame: _Frame, source: DataSource) -> Array:
    from PIL import Image, ImageOps

    image = _load(path, frame.channels)
    height, width = _size(frame, source, image.height, image.width, path)
    interpolation = Image.Resampling[source.interpolation.upper()]
    if source.center_crop:
        image = ImageOps.fit(image, (width, height), interpolation)
    pixels = np.atleast_3d(np.asarray(image.resize((width, height), interpolation)))
    pixels = np.broadcast_to(pixels, (height, width, frame.channels))
    if source.channel_order == "bgr" and frame.channels > 1:
        pixels = pixels[..., [2, 1, 0, 3][: frame.channels]]
    return pixels.transpose(2, 0, 1) if frame.channels_first else pixels


def _load(path: Path, channels: int) -> "Image.Image":
    """Upright, and with the values that the file holds."""
    from PIL import Image, ImageOps

    check_readable(path)
    try:
        with Image.open(path) as opened:
            # The further frames of a camera's JPEG are previews.
            if getattr(opened, "n_frames", 1) > 1 and opened.format != "MPO":
                raise QonnxError(
                    f"{path}: has several pages or frames. Save each sample as an image of its own, or all in an .npz."
                )
            largest = _largest_value(opened)
            if opened.mode not in _DEEP_MODES and largest > 255:
                raise QonnxError(
                    f"{path}: has 16-bit colour, of which only 8 bits could be read. Save the pixels in an .npz file,"
                    " or the image with 8 bits."
                )
            image = ImageOps.exif_transpose(opened)
            if image.mode not in _DEEP_MODES:
                return image.convert(_MODES[channels])
            # Pillow would clip 16-bit pixels, as of thermal and depth cameras, to 255.
            pixels = np.asarray(image, np.float64)
            if opened.format == "PPM" and opened.mode == "I":  # Pillow has stretched these to all 16 bits.
                pixels = np.round(pixels * largest / _DEEPEST)
            return Image.fromarray(pixels.astype(np.float32))
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise QonnxError(f"{path}: not an image, or a truncated one. Replace or remove it.") from error


def _largest_value(opened: "ImageFile.ImageFile") -> int:
    """That a channel of the file can hold. Pillow's mode does not tell, but its decoders do until it loads."""
    if tags := getattr(opened, "tag_v2", None):
        return int(2 ** max(tags.get(_TIFF_BITS_PER_SAMPLE, (1,))) - 1)
    for decoder, _, _, arguments in opened.tile:
        if decoder.startswith("ppm") and isinstance(arguments, tuple):
            return int(arguments[-1])
        if ";16B" in str(arguments):
            return _DEEPEST
    return 255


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
