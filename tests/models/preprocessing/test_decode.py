"""Decoding of common files: orientation, transparency, bit depth, limits and corrupt data."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from deformserve.models.preprocessing.decode import FORMATS, EncodedImage
from deformserve.models.spec import InputSpec
from tests.support.image_errors import allow_image_errors, expect_image_error
from tests.support.images import (
    SHARED_DIRECTORY,
    compute_mean_error,
    encode_image,
    encode_with_orientation,
    make_image,
    requires_shared_data,
)

IMAGE_DIRECTORY = SHARED_DIRECTORY / "images"
MAX_PIXELS = 210_000_000


def parametrize_from_manifest(category):
    entries = [{"file": "absent"}]
    if IMAGE_DIRECTORY.is_dir():
        entries = json.loads((IMAGE_DIRECTORY / "manifest.json").read_text())[category]
    return pytest.mark.parametrize("entry", entries, ids=lambda entry: entry["file"])


def decode_full_size(data):
    pixels, _ = EncodedImage(data, MAX_PIXELS).decode_pixels(lambda *size: size, allow_reduced_decode=True)
    return Image.fromarray(pixels)


@requires_shared_data
@parametrize_from_manifest("ok")
def test_decode_matches_reference_image(entry):
    actual = decode_full_size((IMAGE_DIRECTORY / entry["file"]).read_bytes())
    assert compute_mean_error(actual, Image.open(IMAGE_DIRECTORY / entry["reference"])) <= entry["max_mean_error"]


@requires_shared_data
@parametrize_from_manifest("odd")
def test_detect_route_accepts_edge_case_image(service, entry):
    result = service.detect_one((IMAGE_DIRECTORY / entry["file"]).read_bytes(), overlay=True, offsets=True, threshold=0)
    assert (result["width"], result["height"]) == (entry["width"], entry["height"])


EXPECTED_ERRORS = {
    "truncated": (400, "damaged_image", "corrupt or truncated"),
    "empty": (400, "empty_image", "empty"),
    "text": (415, "unsupported_image", "expected an image"),
    "document": (415, "unsupported_image", "PDF"),
    "drawing": (415, "unsupported_image", "SVG"),
    "huge_30000x30000": (413, "too_many_pixels", "max_megapixels is 210"),
}


@requires_shared_data
@parametrize_from_manifest("refuse")
def test_detect_route_rejects_invalid_file_and_names_the_cause(service, entry):
    path = IMAGE_DIRECTORY / entry["file"]
    status, code, cause = EXPECTED_ERRORS[path.stem]
    response = service.detect(path.read_bytes())
    error = response.json()["error"]
    assert (response.status_code, error["code"]) == (status, code)
    assert cause in error["message"]


@requires_shared_data
def test_decode_accepts_pngsuite_and_the_orientation_suite():
    pngsuite_images = [decode_full_size(path.read_bytes()) for path in IMAGE_DIRECTORY.glob("public/pngsuite/**/*.png")]
    assert len(pngsuite_images) == 161
    images = [decode_full_size(path.read_bytes()) for path in sorted(IMAGE_DIRECTORY.glob("public/orientation/*.jpg"))]
    assert [compute_mean_error(image, images[0]) <= 3 for image in images] == [True] * 8


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("image_format", ["PNG", "TIFF", "JPEG"])
def test_decode_resized_applies_exif_orientation(image_format, orientation):
    image = make_image(size=(1003, 701))
    options = {"quality": 98, "subsampling": 0} if image_format == "JPEG" else {}
    data = encode_with_orientation(image, orientation, image_format, **options)
    pixels, original_size = EncodedImage(data, MAX_PIXELS).decode_resized(InputSpec(long_side=96))
    assert original_size == image.size
    expected = image.resize((96, 67), Image.Resampling.BILINEAR)
    assert compute_mean_error(Image.fromarray(pixels), expected) <= (0.8 if image_format == "JPEG" else 0)


def test_decode_composites_alpha_over_white():
    image = Image.new("RGBA", (3, 1))
    image.putdata([(200, 0, 0, 255), (200, 0, 0, 0), (0, 0, 0, 128)])
    actual = np.asarray(decode_full_size(encode_image(image)))
    assert actual.tolist() == [[[200, 0, 0], [255, 255, 255], [127, 127, 127]]]


@pytest.mark.parametrize(
    ("samples", "image_format", "expected"),
    [(np.uint16([[0, 25700, 65535]]), "PNG", [0, 100, 255]), (np.float32([[0, 0.2, 1]]), "TIFF", [0, 51, 255])],
)
def test_decode_scales_high_bit_depth_gray(samples, image_format, expected):
    actual = np.asarray(decode_full_size(encode_image(Image.fromarray(samples), image_format)))
    assert actual[0, :, 0].tolist() == expected


def test_decode_rejects_samples_with_unknown_white_level():
    with expect_image_error(415, "unsupported_image", "cannot infer a white level"):
        decode_full_size(encode_image(Image.fromarray(np.float32([[-40, 900]])), "TIFF"))


def test_decode_ignores_corrupt_icc_profile():
    actual = decode_full_size(encode_image(make_image(), icc_profile=b"not a profile"))
    assert compute_mean_error(actual, make_image()) == 0


def test_encoded_image_checks_max_pixels_from_the_header():
    with expect_image_error(413, "too_many_pixels", "160 x 120"):
        EncodedImage(encode_image(make_image())[:100], max_pixels=160 * 120 - 1)


def test_decode_rejects_unlisted_format():
    with expect_image_error(415, "unsupported_image"):
        decode_full_size(encode_image(make_image(), "PPM"))


VALID_FILES = [encode_image(make_image(size=(40, 30)), image_format) for image_format in FORMATS]


@settings(max_examples=300)
@given(st.sampled_from(VALID_FILES), st.floats(0, 1), st.binary(max_size=4), st.booleans())
def test_decode_of_corrupt_file_succeeds_or_is_a_client_error(valid_data, position, corruption, is_truncated):
    offset = int(position**3 * len(valid_data))
    data = valid_data[:offset] + corruption + (b"" if is_truncated else valid_data[offset + len(corruption) :])
    with allow_image_errors():
        assert Image.fromarray(EncodedImage(data, 1_000_000).decode_resized(InputSpec(long_side=32))[0]).mode == "RGB"
