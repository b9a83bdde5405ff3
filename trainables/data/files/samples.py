"""Readers for files whose samples are not unsigned bytes, which Pillow would truncate or reject."""

import io
import logging
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from PIL import ExifTags, Image

from trainables.data.files.ranges import PixelRange

if TYPE_CHECKING:
    from tifffile import TiffFile, TiffPage

TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
PNG_SIGNATURE, PNG_BIT_DEPTH_OFFSET = b"\x89PNG", 24
J2K_SIGNATURE, JP2_SIGNATURE, J2K_BIT_DEPTH_OFFSET = b"\xff\x4f\xff\x51", b"\0\0\0\x0cjP  ", 42
PGM_SIGNATURES = (b"P2", b"P5", b"Pf")
NO_DATA_MAGNITUDE = 1e30  # float rasters mark missing samples with the type's extreme values

logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # it logs each unusual tag of each file


class Samples(NamedTuple):
    """An image's sample values at full precision."""

    values: np.ndarray  # [H, W, 1 or 3]; NaN where a float sample is missing
    alpha: np.ndarray | None  # uint8 [H, W]
    orientation: int  # as in EXIF
    is_inverted: bool  # the lowest value is white

    def to_image(self, pixel_range: PixelRange) -> Image.Image:
        """Map `pixel_range` linearly to 0..255, and clip what lies outside it."""
        levels = (self.values - np.float64(pixel_range.low)) * (255 / pixel_range.span)
        pixels = np.nan_to_num(levels, copy=False).clip(0, 255).round().astype(np.uint8)
        pixels = 255 - pixels if self.is_inverted else pixels
        image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
        if self.alpha is not None:
            image.putalpha(Image.fromarray(self.alpha))
        image.getexif()[ExifTags.Base.Orientation] = self.orientation
        return image


def read_samples(content: bytes) -> Samples | None:
    """Return the samples in the file `content`, or None if Pillow can read it without loss."""
    if content.startswith(TIFF_SIGNATURES):
        return _read_tiff(content)
    if content.startswith(PNG_SIGNATURE) and content.startswith(b"\x10", PNG_BIT_DEPTH_OFFSET):
        from imagecodecs import png_decode

        orientation = Image.open(io.BytesIO(content)).getexif().get(ExifTags.Base.Orientation, 1)
        return _split_channels(png_decode(content), orientation)
    if content.startswith((J2K_SIGNATURE, JP2_SIGNATURE)):
        from imagecodecs import jpeg2k_decode

        Image.open(io.BytesIO(content))  # checks the header and the pixel count
        # This byte stores the bit depth minus one, and a sign bit.
        if content[content.index(J2K_SIGNATURE) + J2K_BIT_DEPTH_OFFSET] > 7:
            return _split_channels(jpeg2k_decode(content))
    if (
        content.startswith(PGM_SIGNATURES)
        and (image := Image.open(io.BytesIO(content))).mode != "L"
    ):
        return _split_channels(np.asarray(image))
    return None


def check_page_count(content: bytes) -> None:
    """Raise ValueError if `content` is a TIFF file with several pages."""
    if content.startswith(TIFF_SIGNATURES):
        from tifffile import TiffFile

        with TiffFile(io.BytesIO(content)) as tiff:
            _get_only_page(tiff)


def _get_only_page(tiff: "TiffFile") -> "TiffPage":
    """Return the only page of `tiff`. Thumbnails, pyramid levels and masks do not count."""
    pages = [page.aspage() for page in tiff.pages]
    if not pages:
        raise ValueError("a truncated or empty TIFF")
    pages = [page for page in pages if not (page.is_reduced or page.is_mask)] or pages[:1]
    if (page_count := sum(page.imagedepth for page in pages)) > 1:
        raise ValueError(f"a TIFF with {page_count:,} pages; save each page as a separate file")
    return pages[0]


def _read_tiff(content: bytes) -> Samples | None:
    from tifffile import EXTRASAMPLE, PHOTOMETRIC, TiffFile

    with TiffFile(io.BytesIO(content)) as tiff:
        page = _get_only_page(tiff)
        linear_modes = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.RGB)
        if page.dtype in (np.uint8, np.bool_) or page.photometric not in linear_modes:
            return None
        pixel_count = page.imagelength * page.imagewidth
        if Image.MAX_IMAGE_PIXELS and pixel_count > 2 * Image.MAX_IMAGE_PIXELS:
            raise ValueError(f"{pixel_count:,} pixels; the limit is {2 * Image.MAX_IMAGE_PIXELS:,}")
        has_alpha = any(extra != EXTRASAMPLE.UNSPECIFIED for extra in page.extrasamples[-1:])
        if (channel_count := page.samplesperpixel - has_alpha) not in (1, 3):
            raise ValueError(f"a TIFF with {channel_count} channels; save 1 or 3 of them")
        values = page.asarray(maxworkers=1)
        if page.axes.startswith("S"):
            values = np.moveaxis(values, 0, -1)
        if values.dtype.kind == "f" and "GDAL_NODATA" in page.tags:
            values = np.where(values == page.nodata, np.nan, values)
        orientation = int(page.tags.valueof("Orientation", 1))
        return _split_channels(values, orientation, page.photometric == PHOTOMETRIC.MINISWHITE)


def _split_channels(values: np.ndarray, orientation: int = 1, is_inverted: bool = False) -> Samples:
    """Separate the alpha channel of `values`, [H, W] or [H, W, C]: the last of 2 or 4 channels."""
    if values.dtype.kind not in "iuf":
        raise ValueError(f"samples of type {values.dtype}; save them as integers or floats")
    values, alpha, is_float = np.atleast_3d(values), None, values.dtype.kind == "f"
    if values.shape[2] in (2, 4):
        opacity = values[..., -1] / (1 if is_float else np.iinfo(values.dtype).max)
        values, alpha = values[..., :-1], (255 * opacity.clip(0, 1)).round().astype(np.uint8)
    if is_float:
        values = np.where(np.abs(values) < np.float64(NO_DATA_MAGNITUDE), values, np.nan)
    return Samples(values, alpha, orientation, is_inverted)
