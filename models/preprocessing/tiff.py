"""Reads, with tifffile, the TIFF layouts that Pillow misreads or cannot open."""

import io
import logging
import math

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, TiffImagePlugin

from deformserve.models.errors import UnsupportedImageError
from deformserve.models.preprocessing.samples import infer_white_level, scale_to_uint8

SIGNATURES = tuple(TiffImagePlugin.PREFIXES)
_GRAY_PHOTOMETRICS = (0, 1)
_MODE_BY_PHOTOMETRIC = {"MINISWHITE": "L", "MINISBLACK": "L", "RGB": "RGB", "SEPARATED": "CMYK"}
# These decompress into a buffer of the size that the header states. An embedded image codec states its own size.
_SUPPORTED_COMPRESSIONS = ("NONE", "LZW", "ADOBE_DEFLATE", "DEFLATE", "PACKBITS", "LZMA", "ZSTD")
_ALPHA_SUFFIXES = {1: "a", 2: "A"}  # By ExtraSamples: premultiplied, and straight.
# The peak for 16-bit RGBA and its 8-bit copy. At the default `max_pixels` it is the documented 2.5 GB.
_MAX_BYTES_PER_PIXEL = 12

# tifffile logs warnings about clients' files. Its errors are raised, and reach the client in the response.
logging.getLogger("tifffile").disabled = True


def is_misread_by_pillow(image: Image.Image) -> bool:
    """Return whether `image` is a TIFF that Pillow opens but cannot decode correctly.

    Pillow ignores the range and polarity of signed samples and of those over 8 bits, and all gray bands after the
    first. Its libtiff has no decoder for WebP compression.
    """
    if not isinstance(image, TiffImagePlugin.TiffImageFile):
        return False
    tags = image.tag_v2
    is_gray = tags.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) in _GRAY_PHOTOMETRICS
    return bool(
        max(tags.get(TiffImagePlugin.BITSPERSAMPLE, (1,))) > 8
        or max(tags.get(TiffImagePlugin.SAMPLEFORMAT, (1,))) > 1
        or (is_gray and tags.get(TiffImagePlugin.SAMPLESPERPIXEL, 1) > 2)
        or image.info["compression"] == "webp"
    )


def _format_tag_value(value: object) -> str:
    """Return the name of `value` if tifffile parsed it as an enum member, and otherwise its number."""
    return str(getattr(value, "name", value))


class TiffPage:
    """The header of the first page of a TIFF file."""

    def __init__(self, data: bytes) -> None:
        import tifffile

        # Without these flags tifffile reads every page of a microscope's file.
        tiff_file = tifffile.TiffFile(io.BytesIO(data), is_lsm=False, is_ndpi=False, is_scanimage=False)
        self._page = page = tiff_file.pages.first
        self.size = int(page.imagewidth), int(page.imagelength)
        end_offsets = [offset + length for offset, length in zip(page.dataoffsets, page.databytecounts, strict=True)]
        # tifffile would fill absent strips with zeros.
        if not all(self.size) or len(end_offsets) < math.prod(page.chunked) or max(end_offsets) > len(data):
            raise OSError("the TIFF file does not contain all of its strips or tiles")

        self._photometric, compression = _format_tag_value(page.photometric), _format_tag_value(page.compression)
        # ExtraSamples describes the last samples of a pixel, so these indices are negative.
        extra_samples = enumerate(page.extrasamples, -len(page.extrasamples))
        alpha_bands = ((index, _ALPHA_SUFFIXES[code]) for index, code in extra_samples if code in _ALPHA_SUFFIXES)
        self._alpha_index, self._alpha_suffix = next(alpha_bands, (0, ""))
        band_count = page.samplesperpixel - len(self._alpha_suffix)
        mode = _MODE_BY_PHOTOMETRIC.get(self._photometric)
        if mode == "L" and band_count > 2:
            # GDAL and array libraries label RGB as three gray bands. More bands have no standard order.
            mode = "RGB" if band_count == 3 else None
        if (
            mode is None
            or band_count < len(mode)
            or (mode == "CMYK" and self._alpha_suffix)
            or compression not in _SUPPORTED_COMPRESSIONS
            or page.dtype is None
            or page.dtype.kind not in "buif"
            or page.imagedepth != 1
            or not isinstance(page.bitspersample, int)
        ):
            raise UnsupportedImageError(
                "unsupported_image",
                f"unsupported TIFF layout: PhotometricInterpretation={self._photometric},"
                f" SamplesPerPixel={page.samplesperpixel}, BitsPerSample={page.bitspersample}, type={page.dtype},"
                f" ImageDepth={page.imagedepth}, Compression={compression};"
                " save it as gray or RGB, with LZW, Deflate or no compression",
            )
        self._mode = mode
        # The samples coexist first with a decompressed strip or tile, which can exceed the image, and then with the
        # 8-bit pixels.
        pixel_count, sample_size = math.prod(self.size), page.dtype.itemsize
        byte_count = int(page.size * sample_size + max(math.prod(page.chunks) * sample_size, 4 * pixel_count))
        self.pixel_cost = max(pixel_count, byte_count // _MAX_BYTES_PER_PIXEL)
        """The pixel count, or the decode's peak memory divided by `_MAX_BYTES_PER_PIXEL` if that is greater."""

    def _read_pixels(self) -> NDArray[np.uint8]:
        page = self._page
        # [planes, depth, height, width, interleaved samples], in which either the first or the last is 1.
        planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]
        samples = planes[0] if len(planes) == 1 else np.moveaxis(planes[..., 0], 0, -1)
        pixels = np.empty((*samples.shape[:2], len(self._mode + self._alpha_suffix)), np.uint8)
        color, scaled_color = samples[..., : len(self._mode)], pixels[..., : len(self._mode)]
        scale_to_uint8(color, infer_white_level(color, page.bitspersample), out=scaled_color)
        if self._photometric == "MINISWHITE":
            np.invert(scaled_color, out=scaled_color)
        if self._alpha_suffix:
            alpha = samples[..., self._alpha_index]
            scale_to_uint8(alpha, infer_white_level(alpha, page.bitspersample), out=pixels[..., -1])
        return pixels

    def load_image(self) -> Image.Image:
        """Return the pixels at 8 bits, with the page's ICC profile and orientation tag."""
        mode = self._mode + self._alpha_suffix
        image = Image.frombytes(mode, self.size, self._read_pixels().data)
        image.info["icc_profile"] = self._page.iccprofile
        image.getexif()[ExifTags.Base.Orientation] = self._page.tags.valueof(ExifTags.Base.Orientation.value, 1)
        return image
