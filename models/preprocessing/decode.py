"""Decodes an image file to 8-bit sRGB, with its EXIF orientation applied."""

import io
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError
from pillow_heif import open_heif, register_heif_opener

from deformserve.models.errors import CorruptImageError, ImageError, ImageTooLargeError, UnsupportedImageError
from deformserve.models.preprocessing import jpeg_header, png, tiff
from deformserve.models.preprocessing.cicp import CodePoints
from deformserve.models.preprocessing.color import convert_to_opaque_uint8, convert_to_srgb
from deformserve.models.preprocessing.icc import build_icc_transform, convert_array_to_image
from deformserve.models.preprocessing.jpeg import decode_jpeg
from deformserve.models.preprocessing.jpeg_header import JpegHeader
from deformserve.models.preprocessing.resize import Size, resize_region, resize_without_antialiasing
from deformserve.models.spec import InputSpec

FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "GIF", "BMP", "TIFF")
# libpng's default limit. Decoding and resizing have costs for each row and column, which `max_pixels` does not bound.
MAX_SIDE = 1_000_000

register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)
# `EncodedImage` enforces `max_pixels` instead, with an error message that states the limit.
Image.MAX_IMAGE_PIXELS = None
warnings.filterwarnings("ignore", module=r"PIL\.")

_EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_AXIS_SWAPPING_ORIENTATIONS = (5, 6, 7, 8)
_NON_IMAGE_DESCRIPTIONS = {
    b"%PDF": "a PDF document",
    b"<": "markup, such as SVG or HTML",
    b"http": "a URL, which is never fetched",
}


def _build_unidentified_image_error(data: bytes) -> ImageError:
    """Return the error for `data` that no decoder opens, with the type of content that its signature suggests."""
    prefix = data[:16]
    for image_format in FORMATS:
        if (matches_signature := Image.OPEN.get(image_format, (None, None))[1]) and matches_signature(prefix):
            return CorruptImageError(
                "damaged_image", f"the image has the {image_format} signature, but its header is corrupt or truncated"
            )
    description = next(
        (text for signature, text in _NON_IMAGE_DESCRIPTIONS.items() if prefix.lstrip().startswith(signature)),
        "data in an unrecognized format",
    )
    if prefix.startswith((b"@", b"./", b"~/")):
        description = "a file path; curl sends a file's contents with --data-binary @FILE"
    return UnsupportedImageError(
        "unsupported_image", f"expected an image ({', '.join(FORMATS)}), but got {description}"
    )


@contextmanager
def _translate_decode_errors(data: bytes) -> Iterator[None]:
    """Raise every exception from decoding `data`, except `MemoryError`, as an `ImageError`."""
    try:
        yield
    except (ImageError, MemoryError):
        raise
    except UnidentifiedImageError:
        raise _build_unidentified_image_error(data) from None
    except Exception as error:  # Decoders raise many exception types on corrupt input.
        raise CorruptImageError("damaged_image", f"the image is corrupt or truncated: {error}") from error


def _read_orientation(source: Image.Image | JpegHeader) -> int | None:
    """Return the EXIF orientation of `source`, or None if it needs no transpose.

    Call this after `Image.load()`, in which some decoders apply the orientation and clear the tag.
    """
    try:
        if isinstance(source, JpegHeader):
            (exif := Image.Exif()).load(source.exif)
        else:
            # Pillow would fall back on the orientation in XMP, which editors do not update and viewers ignore.
            for key in ("xmp", "XML:com.adobe.xmp"):
                source.info.pop(key, None)
            exif = source.getexif()
        orientation = exif.get(ExifTags.Base.Orientation)
    except Exception:  # An image with corrupt metadata and valid pixels is accepted.
        return None
    return orientation if orientation in _EXIF_TRANSPOSES else None


def _open_image(data: bytes) -> Image.Image | tiff.TiffPage | JpegHeader:
    """Read the header of `data`, and no pixels."""
    if data.startswith(jpeg_header.SIGNATURE):
        return jpeg_header.read_jpeg_header(data)
    if data.startswith(tiff.SIGNATURES):
        with suppress(UnidentifiedImageError):
            if not tiff.is_misread_by_pillow(image := Image.open(io.BytesIO(data), formats=["TIFF"])):
                return image
        return tiff.TiffPage(data)
    if data.startswith(png.SIGNATURE):
        data = png.remove_text_chunks(data)
    return Image.open(io.BytesIO(data), formats=FORMATS)


def _read_color_profile(image: Image.Image, data: bytes) -> object:
    """Return the ICC profile or the `CodePoints` of `image`, or None. In a PNG, `cICP` takes precedence."""
    if image.format == "PNG" and (code_points := png.read_code_points(data)) is not None:
        return code_points
    if icc_profile := image.info.get("icc_profile"):
        return icc_profile
    nclx = image.info.get("nclx_profile")
    if image.format == "AVIF":
        # Pillow does not report `nclx`. libheif reads the container, but rejects some that libavif accepts.
        with suppress(ValueError, SyntaxError, RuntimeError, EOFError):
            nclx = open_heif(data).info.get("nclx_profile")
    return CodePoints(nclx["color_primaries"], nclx["transfer_characteristics"]) if nclx else None


class EncodedImage:
    """An image file whose header is valid and within the size limits. An instance can be decoded only once."""

    def __init__(self, data: bytes, max_pixels: int) -> None:
        """Read the header of `data`.

        Raises:
            ImageError: if `data` is empty, corrupt or unsupported, or exceeds `max_pixels` or `MAX_SIDE`.
        """
        if not data:
            raise CorruptImageError("empty_image", "the image is empty (0 bytes)")
        self._data = data
        with _translate_decode_errors(data):
            self._source = source = _open_image(data)
        width, height = source.size
        self.pixel_cost = source.pixel_cost if isinstance(source, tiff.TiffPage) else width * height
        """The count that `max_pixels` limits: width times height, or more for a TIFF that takes more memory."""
        description = f"the image has {width} x {height} pixels"
        if max(width, height) > MAX_SIDE:
            raise ImageTooLargeError("too_many_pixels", f"{description}; the limit is {MAX_SIDE:,} pixels on each side")
        if self.pixel_cost > max_pixels:
            if self.pixel_cost > width * height:
                description += f", whose samples take the memory of {self.pixel_cost / 1e6:g} megapixels"
            raise ImageTooLargeError("too_many_pixels", f"{description}; max_megapixels is {max_pixels / 1e6:g}")

    def decode_resized(self, spec: InputSpec) -> tuple[NDArray[Any], Size]:
        """Decode the image and resize it as `spec` specifies.

        Returns:
            RGB uint8 [height, width, 3] with no padding, and the original size after orientation.
        """
        if spec.resize == "pillow":
            return self.decode_pixels(
                lambda *size: spec.compute_resize(*size).resized_size, allow_reduced_decode=spec.reduced_decode
            )
        pixels, original_size = self.decode_pixels(lambda *size: size, allow_reduced_decode=False)
        return resize_without_antialiasing(pixels, spec.compute_resize(*original_size).resized_size), original_size

    def decode_pixels(
        self, compute_output_size: Callable[[int, int], Size], *, allow_reduced_decode: bool
    ) -> tuple[NDArray[Any], Size]:
        """Decode the first frame, apply its orientation, resize it and convert it to sRGB.

        Args:
            compute_output_size: maps the oriented width and height to the output size.
            allow_reduced_decode: whether a JPEG may be decoded at a reduced scale that covers the output size, and
                then resized with a faster approximation of Pillow's bilinear filter.

        Returns:
            RGB uint8 [height, width, 3], and the original size after orientation.

        Raises:
            ImageError: if the pixel data is corrupt or unsupported.
        """
        # This frame then has the only reference, so the pixels are freed before their memory reservation is released.
        source = self._source
        del self._source
        color_profile: object
        with _translate_decode_errors(self._data):
            if isinstance(source, JpegHeader):
                orientation, color_profile = _read_orientation(source), source.icc_profile or None
                output_size = compute_output_size(*source.size)
                if orientation in _AXIS_SWAPPING_ORIENTATIONS:
                    output_size = compute_output_size(*source.size[::-1])[::-1]
                # Below twice the output size there is no reduced scale, and the result equals a lossless copy's.
                is_reduced = allow_reduced_decode and 2 * max(output_size) <= max(source.size)
                decoded_size = output_size if is_reduced else source.size
                pixels = resize_region(*decode_jpeg(self._data, source, decoded_size), decoded_size)
                if decoded_size == output_size and orientation is None and source.mode == "RGB":
                    transform = build_icc_transform(source.icc_profile, "RGB") if source.icc_profile else None
                    return pixels if transform is None else transform(pixels), source.size
                image = convert_array_to_image(pixels, source.mode)
                del pixels
            else:
                if isinstance(source, tiff.TiffPage):
                    source = source.load_image()
                source.load()
                orientation, color_profile = _read_orientation(source), _read_color_profile(source, self._data)
                image = convert_to_opaque_uint8(source)
            oriented_size = source.size[::-1] if orientation in _AXIS_SWAPPING_ORIENTATIONS else source.size
            if orientation is not None:
                image = image.transpose(_EXIF_TRANSPOSES[orientation])
            if image.size != (output_size := compute_output_size(*oriented_size)):
                image = image.resize(output_size, Image.Resampling.BILINEAR)
            return np.asarray(convert_to_srgb(image, color_profile)), oriented_size
