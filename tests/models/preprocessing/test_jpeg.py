"""The scaled JPEG decoder, against Pillow's full-size decode and resize."""

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageCms

from deformserve.models.preprocessing.decode import EncodedImage
from deformserve.models.preprocessing.jpeg_header import read_jpeg_header
from deformserve.models.spec import InputSpec
from tests.support.image_errors import allow_image_errors, expect_image_error
from tests.support.images import compute_mean_error, decode_image, encode_image, encode_with_orientation, make_image

MAX_PIXELS = 10_000_000
NOISE_IMAGE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (123, 167, 3), np.uint8))


def decode_resized(data, **spec_fields):
    return EncodedImage(data, MAX_PIXELS).decode_resized(InputSpec(**spec_fields))[0]


def resize_with_pillow(data, long_side):
    image = decode_image(data).convert("RGB")
    size = InputSpec(long_side).compute_resize(*image.size).resized_size
    return np.asarray(image.resize(size, Image.Resampling.BILINEAR))


def compute_centroid(pixels):
    """Return the intensity-weighted x and y of `pixels` [height, width, 3], in pixels."""
    weights = pixels.sum(axis=2, dtype=float)
    return np.array([np.average(np.arange(len(sums)), weights=sums) for sums in (weights.sum(0), weights.sum(1))])


@settings(max_examples=60)
@given(st.integers(200, 700), st.integers(200, 700), st.floats(0.07, 1.5), st.sampled_from([0.2, 0.8]))
def test_decode_resized_keeps_the_position_of_a_blob(width, height, scale, position):
    long_side = max(48, round(max(width, height) * scale))
    y, x = (np.ogrid[:height, :width][axis] / length - position for axis, length in enumerate((height, width)))
    blob = 255 * np.exp(-(x**2 + y**2) / 0.006)
    data = encode_image(Image.fromarray(blob.astype(np.uint8)).convert("RGB"), "JPEG", quality=100)
    actual, expected = decode_resized(data, long_side=long_side), resize_with_pillow(data, long_side)
    assert actual.shape == expected.shape
    assert np.abs(compute_centroid(actual) - compute_centroid(expected)).max() < 0.05


@pytest.mark.parametrize("ratio", [1.9, 3.9, 6.25, 7.9, 12, 24])
def test_decode_resized_attenuates_stripes_that_would_alias(ratio):
    # The frequency is 0.8 cycles per output pixel, and the Nyquist limit is 0.5. The input's amplitude is 100.
    stripes = 128 + 100 * np.sin(2 * np.pi * 0.8 / ratio * np.arange(round(64 * ratio)))
    data = encode_image(Image.fromarray(np.tile(stripes.astype(np.uint8), (64, 1))), "JPEG", quality=100)
    assert decode_resized(data, long_side=64)[0, 2:-2, 0].std() * np.sqrt(2) < 25


@settings(max_examples=100)
@given(st.integers(1, 40), st.integers(1, 40), st.integers(1, 50), st.sampled_from(["L", "RGB", "CMYK"]))
def test_decode_resized_keeps_the_color_of_a_tiny_jpeg(width, height, long_side, mode):
    data = encode_image(Image.new("RGB", (width, height), (200, 90, 30)).convert(mode), "JPEG", quality=100)
    actual, expected = decode_resized(data, long_side=long_side), resize_with_pillow(data, long_side)
    assert actual.shape == expected.shape
    assert np.abs(actual.astype(int) - expected).max() <= 1


@pytest.mark.parametrize("mode", ["L", "RGB", "CMYK"])
@pytest.mark.parametrize("options", [{"subsampling": 0}, {"subsampling": 1}, {"subsampling": 2}, {"progressive": True}])
def test_decode_resized_without_reduced_decode_equals_pillow(mode, options):
    data = encode_image(NOISE_IMAGE.convert(mode), "JPEG", **options)
    expected = decode_image(data).resize((50, 37), Image.Resampling.BILINEAR).convert("RGB")
    assert np.array_equal(decode_resized(data, long_side=50, reduced_decode=False), expected)


@given(st.integers(90, 400), st.sampled_from(["L", "RGB", "CMYK"]))
def test_decode_resized_by_less_than_half_is_equal_for_a_jpeg_and_its_lossless_copy(long_side, mode):
    data = encode_image(NOISE_IMAGE.convert(mode), "JPEG")
    lossless_copy = encode_image(decode_image(data), "TIFF")
    assert np.array_equal(decode_resized(data, long_side=long_side), decode_resized(lossless_copy, long_side=long_side))


@pytest.mark.parametrize("orientation", [1, 6])
@pytest.mark.parametrize("subsampling", [0, 1, 2])
def test_decode_resized_for_an_imported_model_equals_opencv(subsampling, orientation):
    data = encode_with_orientation(NOISE_IMAGE, orientation, "JPEG", subsampling=subsampling)
    expected = cv2.resize(cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR)[..., ::-1], (50, 37))
    assert np.array_equal(decode_resized(data, long_side=50, resize="opencv"), expected)


def test_decode_resized_accepts_lossless_jpeg():
    data = bytes(pytest.importorskip("imagecodecs").jpeg8_encode(np.asarray(make_image()), lossless=True))
    actual, expected = decode_resized(data, long_side=40), resize_with_pillow(data, 40)
    assert compute_mean_error(Image.fromarray(actual), Image.fromarray(expected)) < 1


@pytest.mark.parametrize("sampling_factors", [0x31, 0x13, 0x12, 0x42])
def test_decode_resized_accepts_uncommon_chroma_subsampling(sampling_factors):
    # No encoder here writes these factors, so the frame and the scan of a gray image are replaced.
    data = bytearray(encode_image(Image.new("RGB", (192, 96), (128, 128, 128)), "JPEG", subsampling=0))
    data[data.index(b"\xff\xc0") + 11] = sampling_factors
    block_count = (sampling_factors >> 4) * (sampling_factors & 15)
    # In the standard Huffman tables, a block of zeros is 001010 in luminance and 0000 in chrominance.
    bits = ("001010" * block_count + "0000" * 2) * (24 * 12 // block_count)
    data[data.index(b"\xff\xda") + 14 : -2] = int(bits, 2).to_bytes(len(bits) // 8)
    assert np.array_equal(decode_resized(bytes(data), long_side=40), np.full((20, 40, 3), 128))


def test_decode_resized_accepts_extraneous_bytes_between_segments():
    data = encode_image(make_image(), "JPEG")
    padded_data = data.replace(b"\xff\xdb", b"extra\xff\xdb", 1)
    assert np.array_equal(decode_resized(padded_data, long_side=70), decode_resized(data, long_side=70))


def test_decode_resized_applies_icc_profile_of_several_segments():
    # The sRGB profile with its red and blue primaries exchanged, padded beyond one segment's 64 kB.
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes() + bytes(150_000)
    profile = profile.replace(b"rXYZ", b"temp").replace(b"bXYZ", b"rXYZ").replace(b"temp", b"bXYZ")
    data = encode_image(make_image(), "JPEG", icc_profile=profile)
    assert read_jpeg_header(data).icc_profile == profile
    expected = decode_resized(encode_image(make_image(), "JPEG"), long_side=70)[..., ::-1]
    assert np.abs(decode_resized(data, long_side=70).astype(int) - expected).max() <= 1


def test_encoded_image_checks_max_pixels_from_the_jpeg_header():
    with expect_image_error(413, "too_many_pixels", "160 x 120"):
        EncodedImage(encode_image(make_image(), "JPEG")[:700], max_pixels=160 * 120 - 1)


def test_encoded_image_rejects_a_second_frame_segment():
    data = encode_image(make_image(), "JPEG")
    frame = data[data.index(b"\xff\xc0") :][:19]
    with expect_image_error(400, "damaged_image", "exactly one complete frame segment"):
        EncodedImage(data.replace(frame, frame + frame[:5] + b"\x70\x00\x70\x00" + frame[9:]), MAX_PIXELS)


@settings(max_examples=300)
@given(st.integers(3, 700), st.binary(min_size=1, max_size=3), st.booleans())
def test_decode_resized_of_corrupt_jpeg_header_has_the_reported_size_or_is_a_client_error(offset, corruption, inserts):
    data = encode_with_orientation(make_image(size=(40, 30)), 6, "JPEG")
    data = data[:offset] + corruption + data[offset + (0 if inserts else len(corruption)) :]
    with allow_image_errors():
        pixels, size = EncodedImage(data, 1_000_000).decode_resized(spec := InputSpec(long_side=12))
        assert pixels.shape == (*spec.compute_resize(*size).resized_size[::-1], 3)
