"""Image formats, conversions and progress reporting."""

import io
import sys
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image
from support.images import GRAY, RGB

from trainables import progress
from trainables.data.files import decoding
from trainables.data.files.decoding import decode_image
from trainables.data.files.ranges import PixelRange, choose_ranges


def encode_and_decode(image, image_format="PNG", split_version=2, **options):
    image.save(file := io.BytesIO(), image_format, **options)
    content = file.getvalue()
    ranges = choose_ranges(filter(None, [decode_image(content, 24, {}).bounds]))
    ranges = None if split_version == 1 else ranges
    return decode_image(content, 24, ranges).planes.transpose(1, 2, 0).squeeze().astype(int)


def create_transparent_image(gray_level):
    return Image.fromarray(np.stack([*[np.full_like(GRAY, gray_level)] * 3, GRAY], 2))


@pytest.mark.parametrize(
    ("image", "image_format", "expected"),
    [
        (Image.fromarray(GRAY), "BMP", GRAY),
        (Image.fromarray(GRAY).convert("RGB"), "PNG", GRAY),
        (Image.fromarray(GRAY).convert("P"), "GIF", GRAY),
        (Image.fromarray(GRAY).convert("LA"), "PNG", GRAY),
        (Image.fromarray(GRAY > 99), "TIFF", 255 * (GRAY > 99)),
        (Image.fromarray(GRAY.astype(np.uint16) * 257), "PNG", GRAY),
        (Image.fromarray((GRAY.astype(np.uint16) * 257).astype(">u2")), "TIFF", GRAY),
        (Image.fromarray(GRAY.astype(np.uint16) * 16), "TIFF", GRAY),
        (Image.fromarray(GRAY / np.float32(255)), "TIFF", GRAY),
        (Image.fromarray(RGB).convert("RGBA"), "PNG", RGB),
        (Image.fromarray(RGB).convert("CMYK"), "TIFF", RGB),
        (create_transparent_image(0), "PNG", 255 - GRAY),
        (create_transparent_image(255), "PNG", GRAY),
    ],
)
@pytest.mark.parametrize("split_version", [1, 2])
def test_decode_converts_every_pixel_format(image, image_format, expected, split_version):
    assert np.abs(encode_and_decode(image, image_format, split_version) - expected).max() <= 1


def test_decode_does_not_invert_cmyk_jpeg():
    cmyk = Image.fromarray(RGB).convert("CMYK")
    assert np.abs(encode_and_decode(cmyk, "JPEG", quality=100, subsampling=0) - RGB).max() < 5


def test_decode_applies_exif_rotation():
    (exif := Image.Exif())[0x0112] = 6
    rotated = Image.fromarray(RGB).transpose(Image.Transpose.ROTATE_90)
    assert (encode_and_decode(rotated, exif=exif) == RGB).all()


def encode_tiff(values, **options):
    tifffile.imwrite("image.tif", values, **options)
    return Path("image.tif").read_bytes()


@pytest.mark.parametrize(
    ("encode", "expected"),
    [
        (imagecodecs.png_encode, RGB),
        (lambda x: imagecodecs.png_encode(np.dstack([x, np.full_like(x[..., 0], 65535)])), RGB),
        (lambda x: imagecodecs.jpeg2k_encode(x, reversible=True), RGB),
        (lambda x: encode_tiff(x, compression="lzw"), RGB),
        (lambda x: encode_tiff(x.astype("f4"), photometric="rgb"), RGB),
        (lambda x: encode_tiff(x.transpose(2, 0, 1), photometric="rgb", planarconfig=2), RGB),
        (lambda x: encode_tiff(np.rot90(x), extratags=[(274, "H", 1, 6)]), RGB),
        (lambda x: encode_tiff(x[..., 0], photometric="miniswhite"), 255 - GRAY),
        (lambda x: b"P5 24 24 65535\n" + x[..., 0].astype(">u2").tobytes(), GRAY),
    ],
)
def test_decode_reads_the_low_bits_of_16_bit_files(encode, expected):
    ranges = dict.fromkeys(("integer", "float"), PixelRange(0, 255))
    planes = decode_image(encode(RGB.astype("u2")), 24, ranges).planes
    assert np.array_equal(planes.transpose(1, 2, 0).squeeze(), expected)


@pytest.fixture
def measure_files():
    """Return a function that maps `len` over 20 files, and checks the results."""
    paths = [str(index) for index in range(20)]
    for path in paths:
        Path(path).write_bytes(bytes(int(path)))

    def measure():
        chunks = decoding.map_image_files(len, paths, 24, "Decoding")
        assert [pair for chunk in chunks for pair in chunk] == [(path, int(path)) for path in paths]

    return measure


def test_progress_is_silent_for_a_short_job(measure_files, capsys):
    measure_files()
    assert capsys.readouterr() == ("", "")


def test_progress_prints_plain_lines_without_a_terminal(measure_files, capsys, monkeypatch):
    monkeypatch.setattr(progress, "PROGRESS_LINE_INTERVAL_SECONDS", 0)
    measure_files()
    expected = "".join(f"Decoding: {count} of 20 images\n" for count in (8, 16, 20))
    assert capsys.readouterr() == ("", expected)


def test_progress_bar_is_erased_from_a_terminal(measure_files, capsys, monkeypatch):
    monkeypatch.setattr(progress, "PROGRESS_BAR_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    measure_files()
    stdout, stderr = capsys.readouterr()
    assert stdout == ""
    assert "20/20" in stderr
    assert "\x1b[?25h" in stderr  # shows the cursor again
    assert stderr.endswith("\x1b[2K")  # erases the line
