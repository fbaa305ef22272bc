import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from qonnx_tools.data.paths import native_path
from qonnx_tools.errors import QonnxError

RGB = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)


@pytest.fixture
def save(tmp_path):
    def save(name, pixels=RGB):
        (path := tmp_path / native_path(name)).parent.mkdir(exist_ok=True)
        Image.fromarray(pixels).save(path)
        return path

    return save


def test_class_folders_give_labels_and_strays_are_ignored(save, read, tmp_path):
    save("dog/1.PNG", np.dstack([RGB, RGB[..., 0]]))
    save("chat tigré/1.bmp")
    save("chat tigré/2.png", RGB[..., 0])
    for stray in ("dog/Thumbs.db", "dog/._1.PNG", "notes.txt", "README.md", "dog/desktop.ini"):
        (tmp_path / stray).write_text("stray")
    samples, values = read(tmp_path, (1, 6, 8, 3))
    assert (samples.class_names, samples.labels.tolist()) == (("chat tigré", "dog"), [0, 1, 0])
    np.testing.assert_array_equal(values, [RGB, RGB, RGB[..., [0, 0, 0]]])


def test_channels_follow_the_input_and_the_stated_order(save, read):
    _, values = read(save("a.png"), ("N", 3, "H", "W"), channel_order="BGR", scale="1/255", mean=[0.1, 0.2, 0.3])
    np.testing.assert_allclose(values[0], (RGB[..., ::-1] / 255 - [0.1, 0.2, 0.3]).transpose(2, 0, 1), atol=1e-6)


@pytest.mark.parametrize("shape", [(1, 6, 8, 1), (1, 1, 6, 8), (1, 6, 8)])
def test_one_channel_is_luminance_or_the_deep_pixels(save, read, shape):
    np.testing.assert_allclose(read(save("a.png"), shape)[1].reshape(6, 8), RGB @ [0.299, 0.587, 0.114], atol=0.51)
    deep = RGB[..., 0].astype(np.uint16) * 200
    np.testing.assert_array_equal(read(save("deep.png", deep), shape)[1].reshape(6, 8), deep)


def test_resizing_must_be_asked_for(save, read):
    path = save("a.png", RGB.repeat(2, 0).repeat(2, 1))
    with pytest.raises(QonnxError, match="12 high and 16 wide, but the model takes 6 by 8"):
        read(path, (1, 6, 8, 3))
    np.testing.assert_array_equal(read(path, (1, 6, 8, 3), resize=True, interpolation="box")[1][0], RGB)
    cropped = read(path, (1, "H", "W", 3), resize=(6, 6), interpolation="nearest", center_crop=True)[1]
    np.testing.assert_array_equal(cropped[0], RGB[:, 1:7])


def test_numbered_class_folders_that_sort_otherwise_need_their_order(save, read, tmp_path):
    for name in ("0", "2", "10"):
        save(f"{name}/a.png")
    with pytest.raises(QonnxError, match="could be indices, or names to sort"):
        read(tmp_path, (1, 6, 8, 3))
    assert read(tmp_path, (1, 6, 8, 3), classes=list(range(11)))[0].labels.tolist() == [0, 2, 10]


def test_broken_images_and_empty_folders_are_named(save, read, tmp_path):
    with pytest.raises(QonnxError, match="holds no"):
        read(tmp_path, (1, 6, 8, 3))
    path = save("cut.png")
    path.write_bytes(path.read_bytes()[:80])
    with pytest.raises(QonnxError, match=r"cut\.png: not an image, or a truncated one"):
        read(tmp_path, (1, 6, 8, 3))


def png_of_16_bits(pixels, colour_type):
    """Pillow cannot write one with several channels."""

    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    header = struct.pack(">IIBBBBB", pixels.shape[1], pixels.shape[0], 16, colour_type, 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


def tiff_of_16_bits(pixels):
    height, width, channels = pixels.shape
    content = pixels.astype("<u2").tobytes()
    tags = {256: width, 257: height, 258: 16, 259: 1, 262: 2, 273: 8, 277: channels, 278: height, 279: len(content)}
    entries = b"".join(struct.pack("<HHIHxx", tag, 3, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<I", 8 + len(content)) + content + struct.pack("<H", len(tags)) + entries + bytes(4)


DEEP = RGB.astype(np.uint16) * 16


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("rgb.png", png_of_16_bits(DEEP, colour_type=2)),
        ("grey_alpha.png", png_of_16_bits(DEEP[..., :2], colour_type=4)),
        ("rgb.tif", tiff_of_16_bits(DEEP)),
        ("rgb.ppm", b"P6 8 6 4095\n" + DEEP.astype(">u2").tobytes()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_16_bit_colour_is_not_cut_to_8_bits(read, tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(QonnxError, match=f"{name}: has 16-bit colour"):
        read(tmp_path, (1, 6, 8, 3))


@pytest.mark.parametrize("largest", [4095, 65535])
def test_a_deep_pgm_keeps_its_values(read, tmp_path, largest):
    (tmp_path / "a.pgm").write_bytes(b"P5 8 6 %d\n" % largest + DEEP[..., 0].astype(">u2").tobytes())
    np.testing.assert_array_equal(read(tmp_path, (1, 6, 8))[1][0], DEEP[..., 0])


@pytest.mark.parametrize(
    ("name", "pixels"),
    [("a.tif", RGB), ("a.tif", DEEP[..., 0]), ("a.tif", DEEP[..., 0] / np.float32(7)), ("a.ppm", RGB), ("a.bmp", RGB)],
)
def test_other_formats_keep_their_values(save, read, name, pixels):
    np.testing.assert_array_equal(read(save(name, pixels), (1, *pixels.shape))[1][0], pixels)


@pytest.mark.parametrize("name", ["stack.tiff", "clip.gif", "clip.png", "clip.webp"])
def test_a_file_of_several_pages_is_not_read_as_its_first(read, tmp_path, name):
    Image.fromarray(RGB).save(tmp_path / name, save_all=True, append_images=[Image.fromarray(255 - RGB)])
    with pytest.raises(QonnxError, match=f"{name}: has several pages or frames"):
        read(tmp_path, (1, 6, 8, 3))


def test_a_photograph_with_a_preview_is_one_sample(read, tmp_path):
    Image.fromarray(RGB).save(tmp_path / "a.jpg", "MPO", save_all=True, append_images=[Image.fromarray(RGB[:2])])
    assert len(read(tmp_path, (1, 6, 8, 3))[0]) == 1
