"""Valid files that Pillow alone misreads or rejects, and the corrupt files that resemble them."""

import io
import struct
import zlib

import cv2
import numpy as np
import pillow_heif
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageCms, PngImagePlugin

from deformserve.models.preprocessing.decode import MAX_SIDE, EncodedImage
from tests.support.image_errors import allow_image_errors, expect_image_error
from tests.support.images import (
    SHARED_DIRECTORY,
    compute_mean_error,
    decode_image,
    encode_image,
    make_image,
    requires_shared_data,
)

# GPU test hosts lack these.
imagecodecs = pytest.importorskip("imagecodecs")
tifffile = pytest.importorskip("tifffile")

REGRESSION_DIRECTORY = SHARED_DIRECTORY / "regressions" / "images"
RGB_PIXELS = np.asarray(make_image())
GRAY_PIXELS = np.asarray(make_image().convert("L"))
TRAILER = b"\x00\x00\x01\x0aImage_UTC_Data" + bytes(range(256)) + b"SEFT"


def decode_pixels(data, max_pixels=10_000_000, divisor=1):
    pixels, _ = EncodedImage(data, max_pixels).decode_pixels(
        lambda width, height: (width // divisor, height // divisor), allow_reduced_decode=True
    )
    return pixels


def compute_max_error(actual, expected):
    return np.abs(actual.astype(int) - np.atleast_3d(expected)).max()


def encode_tiff(samples, **options):
    tifffile.imwrite(buffer := io.BytesIO(), samples, **options)
    return buffer.getvalue()


def scale_samples(pixels, white_level, dtype):
    scaled = pixels / 255 * white_level
    return (scaled if white_level == 1 else scaled.round()).astype(dtype)


def encode_png_chunk(chunk_type, payload):
    return struct.pack(">I", len(payload)) + chunk_type + payload + struct.pack(">I", zlib.crc32(chunk_type + payload))


def insert_png_chunks(data, chunks, next_chunk_type=b"IDAT"):
    offset = data.index(next_chunk_type) - 4
    return data[:offset] + chunks + data[offset:]


def request_overlay(service, name):
    data = (REGRESSION_DIRECTORY / name).read_bytes()
    response = service.detect(data, headers={"Accept": "image/png"}, view="photo", legend=False)
    assert response.status_code == 200, response.text
    return decode_image(response.content)


@requires_shared_data
@pytest.mark.parametrize("name", ["no_end_marker.jpg", "no_end_marker_with_trailer.jpg"])
def test_decode_regression_jpeg_without_end_marker_matches_complete_file(service, name):
    assert compute_mean_error(request_overlay(service, name), Image.open(REGRESSION_DIRECTORY / "whole.jpg")) == 0


@requires_shared_data
@pytest.mark.parametrize("name", ["rgb_float32.tif", "three_bands_minisblack.tif"])
def test_decode_regression_color_tiff_matches_jpeg(service, name):
    assert compute_mean_error(request_overlay(service, name), Image.open(REGRESSION_DIRECTORY / "whole.jpg")) <= 3


@requires_shared_data
@pytest.mark.parametrize(
    ("name", "is_inverted"),
    [("grey12_packed.tif", False), ("grey_alpha16.tif", False), ("grey16_miniswhite.tif", True)],
)
def test_decode_regression_gray_tiff_matches_opencv(service, name, is_inverted):
    # At 16 bits OpenCV ignores WhiteIsZero.
    samples = cv2.imread(str(REGRESSION_DIRECTORY / name), cv2.IMREAD_UNCHANGED)
    expected = samples / np.iinfo(samples.dtype).max * 255
    actual = np.asarray(request_overlay(service, name))
    assert compute_max_error(actual, 255 - expected if is_inverted else expected) <= 1


@requires_shared_data
def test_decode_regression_pq_heic_has_full_red_and_white(service):
    overlay = np.asarray(request_overlay(service, "hdr_pq.heic"))
    assert np.abs(overlay[10, [10, 36]] - np.array([[255, 0, 0], [255, 255, 255]])).max() <= 20


@pytest.mark.parametrize("compression", [None, "lzw"])
@pytest.mark.parametrize("photometric", ["minisblack", "miniswhite", "rgb"])
@pytest.mark.parametrize(
    ("dtype", "white_level"),
    [
        *[(dtype, 255) for dtype in ("u1", "u2", "i2", "u4", "i4", "i8", "f4", "f8")],
        *[(dtype, 65535) for dtype in ("u2", ">u2", "u4", "i4", "f4")],
        *[(dtype, 1) for dtype in ("f2", "f4", ">f4", "f8")],
        ("i2", 32767),
        ("u4", 2**32 - 1),
    ],
)
def test_decode_gives_the_same_pixels_for_every_tiff_sample_type(dtype, white_level, photometric, compression):
    expected = RGB_PIXELS if photometric == "rgb" else GRAY_PIXELS
    samples = scale_samples(255 - expected if photometric == "miniswhite" else expected, white_level, dtype)
    data = encode_tiff(samples, photometric=photometric, compression=compression)
    assert compute_max_error(decode_pixels(data), expected) == 0


@pytest.mark.parametrize("bit_depth", [10, 12, 14])
@pytest.mark.parametrize("expected", [GRAY_PIXELS, RGB_PIXELS], ids=["gray", "rgb"])
def test_decode_scales_packed_tiff_by_bit_depth(expected, bit_depth):
    data = encode_tiff(scale_samples(expected, 2**bit_depth - 1, "u2"), bitspersample=bit_depth)
    assert compute_max_error(decode_pixels(data), expected) == 0


@pytest.mark.parametrize("options", [{}, {"tile": (48, 64), "compression": "zlib"}], ids=["strips", "tiles"])
@pytest.mark.parametrize("planarconfig", ["contig", "separate"])
def test_decode_reads_three_gray_tiff_bands_as_rgb(planarconfig, options):
    samples = RGB_PIXELS if planarconfig == "contig" else np.moveaxis(RGB_PIXELS, 2, 0)
    data = encode_tiff(samples, photometric="minisblack", planarconfig=planarconfig, **options)
    assert compute_max_error(decode_pixels(data), RGB_PIXELS) == 0


@pytest.mark.parametrize(("dtype", "white_level"), [("u2", 65535), ("f4", 1)])
@pytest.mark.parametrize("alpha_type", ["unassalpha", "assocalpha"])
@pytest.mark.parametrize(
    ("photometric", "color"), [("minisblack", GRAY_PIXELS), ("rgb", RGB_PIXELS)], ids=["gray", "rgb"]
)
def test_decode_composites_high_bit_depth_tiff_over_white(photometric, color, alpha_type, dtype, white_level):
    color, alpha = np.atleast_3d(color), np.asarray(make_image(1))[..., :1] / 255
    bands = np.dstack([color * alpha if alpha_type == "assocalpha" else color, alpha * 255, 0 * alpha])
    samples = scale_samples(bands, white_level, dtype)
    data = encode_tiff(samples, photometric=photometric, extrasamples=[alpha_type, "unspecified"])
    assert compute_max_error(decode_pixels(data), color * alpha + 255 * (1 - alpha)) <= 2


def test_decode_applies_orientation_and_icc_profile_of_16_bit_tiff():
    # The sRGB profile with its red and blue primaries exchanged.
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    profile = profile.replace(b"rXYZ", b"temp").replace(b"bXYZ", b"rXYZ").replace(b"temp", b"bXYZ")
    samples = scale_samples(np.rot90(RGB_PIXELS[..., ::-1]), 65535, "u2")
    data = encode_tiff(samples, iccprofile=profile, extratags=[(274, "H", 1, 6)])
    assert compute_max_error(decode_pixels(data), RGB_PIXELS) <= 1


@pytest.mark.parametrize(
    ("samples", "options", "cause"),
    [
        (
            np.dstack([RGB_PIXELS, RGB_PIXELS]),
            {"photometric": "minisblack", "planarconfig": "contig"},
            "SamplesPerPixel=6",
        ),
        (GRAY_PIXELS.astype("c8"), {}, "complex64"),
        (RGB_PIXELS.astype("u2"), {"photometric": "cielab"}, "CIELAB"),
        (RGB_PIXELS, {"compression": "webp"}, "Compression=WEBP"),
        (RGB_PIXELS, {"compression": "jpeg2000"}, "Compression=JPEG2000"),
        (scale_samples(GRAY_PIXELS, 4095, "u4"), {}, "cannot infer a white level for uint32 samples"),
        (GRAY_PIXELS.astype("i2") - 200, {}, "cannot infer a white level for int16 samples"),
        (GRAY_PIXELS / np.float32(7), {}, "cannot infer a white level for float32 samples"),
        (np.float32([[0.5, np.nan]]), {}, "nan"),
    ],
)
def test_decode_rejects_unsupported_tiff_and_names_the_cause(samples, options, cause):
    with expect_image_error(415, "unsupported_image", cause):
        decode_pixels(encode_tiff(samples, **options))


@pytest.mark.parametrize("compression", [None, "lzw"])
def test_decode_rejects_truncated_float32_tiff(compression):
    with expect_image_error(400, "damaged_image", "corrupt or truncated"):
        decode_pixels(encode_tiff(GRAY_PIXELS.astype("f4"), compression=compression, rowsperstrip=8)[:-100])


def test_encoded_image_counts_tiff_sample_and_tile_memory_against_max_pixels():
    assert decode_pixels(encode_tiff(RGB_PIXELS.astype("u2")), max_pixels=GRAY_PIXELS.size).shape == RGB_PIXELS.shape
    for data in (
        encode_tiff(RGB_PIXELS.astype("f8"), photometric="rgb"),
        encode_tiff(RGB_PIXELS.astype("u2"), tile=(512, 512), compression="zlib"),
    ):
        with expect_image_error(413, "too_many_pixels", "samples take the memory of"):
            EncodedImage(data, max_pixels=GRAY_PIXELS.size)


UINT16_TIFF_FILES = [
    encode_tiff(RGB_PIXELS[:20, :20].astype("u2"), **options)
    for options in ({}, {"compression": "lzw", "tile": (16, 16)})
]


@settings(max_examples=300)
@given(st.sampled_from(UINT16_TIFF_FILES), st.integers(4, 300), st.binary(min_size=1, max_size=3))
def test_decode_of_corrupt_tiff_header_succeeds_or_is_a_client_error(data, offset, corruption):
    with allow_image_errors():
        assert decode_pixels(data[:offset] + corruption + data[offset + len(corruption) :]).shape[2] == 3


def encode_with_code_points(image_format, pixels, primaries, transfer):
    image = Image.fromarray(pixels)
    if image_format == "PNG":
        return insert_png_chunks(encode_image(image), encode_png_chunk(b"cICP", bytes([primaries, transfer, 0, 1])))
    if image_format == "AVIF":
        return bytes(imagecodecs.avif_encode(pixels, level=100, primaries=primaries, transfer=transfer, speed=10))
    options = {"color_primaries": primaries, "transfer_characteristics": transfer, "matrix_coefficients": 0}
    pillow_heif.from_pillow(image).save(buffer := io.BytesIO(), quality=-1, chroma=444, **options)
    return buffer.getvalue()


# Signals from 0 to 1, and their sRGB levels. CSS Color 4 gives sRGB's red in Display P3. ITU-R BT.2111 gives BT.709's
# colors and the reference white in PQ and HLG, as 10-bit narrow-range levels.
@pytest.mark.parametrize("image_format", ["HEIF", "AVIF", "PNG"])
@pytest.mark.parametrize(
    ("primaries", "transfer", "signal", "expected"),
    [
        (12, 13, (0.9175, 0.2003, 0.1386), (255, 0, 0)),
        (12, 13, (0.5, 0.5, 0.5), (128, 128, 128)),
        (9, 16, (np.array([531, 351, 257]) - 64) / 876, (255, 0, 0)),
        (9, 16, (0.58, 0.58, 0.58), (255, 255, 255)),
        (9, 16, (0.38, 0.38, 0.38), (101, 101, 101)),  # 26 nits
        (9, 16, (0.9, 0.9, 0.9), (255, 255, 255)),
        (9, 18, (0.75, 0.75, 0.75), (255, 255, 255)),
        (9, 18, (0.38, 0.38, 0.38), (101, 101, 101)),  # 26 nits
        (1, 8, (0.2158, 0.2158, 0.2158), (128, 128, 128)),
        (2, 2, (0.2, 0.4, 0.6), (51, 102, 153)),
    ],
)
def test_decode_converts_code_points_to_srgb(image_format, primaries, transfer, signal, expected):
    pixels = np.full((64, 64, 3), np.round(np.multiply(signal, 255)), np.uint8)
    actual = decode_pixels(encode_with_code_points(image_format, pixels, primaries, transfer))
    # One 8-bit step of the signal moves a channel that cancels to 0 by several of sRGB's levels.
    assert (np.abs(actual - np.array(expected)) <= np.where(expected, 4, 12)).all(), actual[0, 0]


def test_decode_rejects_unsupported_code_points():
    with expect_image_error(415, "unsupported_image", "color_primaries=10, transfer_characteristics=17"):
        decode_pixels(encode_with_code_points("HEIF", RGB_PIXELS, 10, 17))


JPEG_FILES = {
    "baseline": encode_image(make_image(), "JPEG", quality=95),
    "progressive": encode_image(make_image(), "JPEG", quality=95, progressive=True),
    "restart_markers": encode_image(make_image(), "JPEG", quality=95, restart_marker_rows=1),
    "gray": encode_image(make_image().convert("L"), "JPEG", quality=95),
    "cmyk": encode_image(make_image().convert("CMYK"), "JPEG", quality=95),
    "mid_gray_border": encode_image(
        Image.fromarray(np.pad(RGB_PIXELS, ((0, 40), (0, 0), (0, 0)), constant_values=128)), "JPEG"
    ),
}


@pytest.mark.parametrize("suffix", [b"", b"\xff", TRAILER, bytes(5000)], ids=["none", "half", "trailer", "zeros"])
@pytest.mark.parametrize("name", JPEG_FILES)
def test_decode_accepts_complete_jpeg_without_end_marker(name, suffix):
    for divisor in (1, 3):
        expected = decode_pixels(JPEG_FILES[name], divisor=divisor)
        assert compute_max_error(decode_pixels(JPEG_FILES[name][:-2] + suffix, divisor=divisor), expected) == 0


@pytest.mark.parametrize("name", JPEG_FILES)
def test_decode_rejects_jpeg_truncated_at_any_marker_or_within_a_scan(name):
    data = JPEG_FILES[name]
    marker_offsets = [offset for offset in range(20, len(data) - 2) if data[offset] == 0xFF and data[offset + 1]]
    for length in [*marker_offsets, *range(20, len(data) - 2, 97), len(data) - 3]:
        with expect_image_error(400, "damaged_image", "corrupt or truncated"):
            decode_pixels(data[:length])


@pytest.mark.parametrize("suffix", [b"\xff\xd9", TRAILER, bytes(50_000)], ids=["end_marker", "trailer", "zeros"])
@pytest.mark.parametrize("name", ["baseline", "restart_markers", "gray", "cmyk"])
def test_decode_rejects_truncated_jpeg_with_trailing_bytes(name, suffix):
    with expect_image_error(400, "damaged_image", "corrupt or truncated"):
        decode_pixels(JPEG_FILES[name][: len(JPEG_FILES[name]) // 2] + suffix)


@pytest.mark.parametrize("next_chunk_type", [b"IDAT", b"IEND"])
@pytest.mark.parametrize(("chunk_type", "header"), [(b"zTXt", b"\0\0"), (b"iTXt", b"\0\x01\0\0\0")])
def test_decode_ignores_png_text_of_any_size(chunk_type, header, next_chunk_type):
    chunk = encode_png_chunk(chunk_type, b"workflow" + header + zlib.compress(bytes(20 << 20), 1))
    data = insert_png_chunks(encode_image(make_image()), chunk * 4, next_chunk_type)
    assert compute_max_error(decode_pixels(data), RGB_PIXELS) == 0


def test_decode_applies_png_orientation_from_large_exif_text():
    exif, text = Image.Exif(), PngImagePlugin.PngInfo()
    exif[0x0112] = 6
    payload = exif.tobytes() + bytes(1 << 20)
    text.add_text("Raw profile type exif", f"\nexif\n{len(payload)}\n{payload.hex()}", zip=True)
    data = encode_image(Image.fromarray(np.rot90(RGB_PIXELS)), pnginfo=text)
    assert compute_max_error(decode_pixels(data), RGB_PIXELS) == 0


def test_decode_accepts_png_with_large_icc_profile():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes() + bytes(2 << 20)
    assert compute_max_error(decode_pixels(encode_image(make_image(), icc_profile=profile)), RGB_PIXELS) == 0


@pytest.mark.parametrize("size", [(140_000_000, 1), (1, 100_000_000), (MAX_SIDE + 1, 1), (1, MAX_SIDE + 1)])
def test_detect_route_rejects_side_over_the_limit_from_the_header(service, size):
    header = encode_png_chunk(b"IHDR", struct.pack(">IIBBBBB", *size, 8, 2, 0, 0, 0))
    response = service.detect(b"\x89PNG\r\n\x1a\n" + header + encode_png_chunk(b"IDAT", b""))
    error = response.json()["error"]
    assert (response.status_code, error["code"]) == (413, "too_many_pixels")
    assert "1,000,000 pixels on each side" in error["message"]


@pytest.mark.parametrize("size", [(MAX_SIDE, 1), (1, MAX_SIDE)])
def test_detect_route_accepts_side_at_the_limit(service, size):
    result = service.detect_one(encode_image(Image.new("L", size)), overlay=True)
    assert (result["width"], result["height"]) == size
