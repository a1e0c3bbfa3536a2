"""ICC transforms, against Little CMS."""

import io
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageCms

from deformserve.models.preprocessing import icc

SRGB_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
# More than one strip of rows.
PIXELS = np.random.default_rng(1).integers(0, 256, (600, 500, 3), np.uint8)
ADOBE_RGB_COLORANTS = {
    b"rXYZ": (0.60974, 0.31111, 0.01947),
    b"gXYZ": (0.20528, 0.62567, 0.06087),
    b"bXYZ": (0.14919, 0.06322, 0.74457),
}


def encode_fixed_point(values):
    return b"".join(struct.pack(">i", round(value * 65536)) for value in values)


def encode_table_curve(values):
    return struct.pack(f">4s4xI{len(values)}H", b"curv", len(values), *values)


def encode_parametric_curve(function_type, *parameters):
    return struct.pack(">4s4xH2x", b"para", function_type) + encode_fixed_point(parameters)


def build_profile(curve):
    """Return a profile with Adobe RGB's primaries, and the tag `curve` for each channel."""
    tags = {name: b"XYZ \0\0\0\0" + encode_fixed_point(xyz) for name, xyz in ADOBE_RGB_COLORANTS.items()}
    tags |= dict.fromkeys((b"rTRC", b"gTRC", b"bTRC"), curve)
    table, body = b"", b""
    for name, tag in tags.items():
        table += struct.pack(">4sII", name, 132 + 12 * len(tags) + len(body), len(tag))
        body += tag + bytes(-len(tag) % 4)
    content = SRGB_PROFILE[4:128] + struct.pack(">I", len(tags)) + table + body
    return struct.pack(">I", 4 + len(content)) + content


def convert_with_little_cms(pixels, profile):
    image = Image.fromarray(pixels)
    return np.asarray(ImageCms.profileToProfile(image, io.BytesIO(profile), ImageCms.createProfile("sRGB")))


CURVES = {
    "linear": encode_table_curve([]),
    "gamma": encode_table_curve([563]),
    "table": encode_table_curve([round(65535 * (index / 1023) ** 1.8) for index in range(1024)]),
    "parametric_gamma": encode_parametric_curve(0, 2.2),
    "parametric_srgb": encode_parametric_curve(3, 2.4, 1 / 1.055, 0.055 / 1.055, 1 / 12.92, 0.04045),
}


@pytest.mark.parametrize("name", CURVES)
def test_icc_transform_of_curves_and_matrix_matches_little_cms_without_calling_it(name, monkeypatch):
    profile = build_profile(CURVES[name])
    transform, expected = icc.build_icc_transform(profile, "RGB"), convert_with_little_cms(PIXELS, profile)
    monkeypatch.delattr(ImageCms.ImageCmsTransform, "apply")
    assert np.abs(transform(PIXELS).astype(int) - expected).max() <= 1


def test_icc_transform_of_another_curve_type_equals_little_cms():
    profile = build_profile(encode_parametric_curve(1, 2.0, 1.25, -0.25))
    assert np.array_equal(icc.build_icc_transform(profile, "RGB")(PIXELS), convert_with_little_cms(PIXELS, profile))


def test_build_icc_transform_returns_none_for_srgb():
    assert icc.build_icc_transform(SRGB_PROFILE, "RGB") is None


@settings(max_examples=50)
@given(st.integers(128, 300), st.binary(min_size=1, max_size=3))
def test_icc_transform_of_corrupt_profile_is_none_or_matches_little_cms(offset, corruption):
    profile = build_profile(CURVES["parametric_srgb"])
    profile = profile[:offset] + corruption + profile[offset + len(corruption) :]
    if (transform := icc.build_icc_transform(profile, "RGB")) is not None:
        assert np.abs(transform(PIXELS[:2]).astype(int) - convert_with_little_cms(PIXELS[:2], profile)).max() <= 1
