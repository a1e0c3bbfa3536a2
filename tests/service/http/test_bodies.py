"""Request body parsing, and content negotiation."""

import base64
import json

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deformserve.service.http.accept import negotiate_image_format
from deformserve.service.http.bodies import MultipartReader, find_multipart_boundary, parse_body
from deformserve.service.schemas.errors import NotAcceptableError, RequestError

IMAGE_LISTS = st.lists(st.binary(max_size=300), min_size=1, max_size=4)
BASE64_ENCODERS = [
    lambda data: base64.b64encode(data).decode(),
    lambda data: base64.encodebytes(data).decode().replace("\n", "\r\n"),
    lambda data: base64.urlsafe_b64encode(data).decode().rstrip("="),
    lambda data: "data:image/png;base64," + base64.b64encode(data).decode(),
]


def build_multipart_request(files):
    request = httpx.Request("POST", "http://localhost", files=[("file", file) for file in files])
    return request.read(), request.headers["content-type"]


def read_uploads(body, content_type, chunk_size=1 << 16):
    if (boundary := find_multipart_boundary(content_type)) is None:
        return parse_body(body, content_type, 4)
    reader = MultipartReader(boundary, 4)
    for start in range(0, len(body), chunk_size):
        reader.write_chunk(body[start : start + chunk_size])
    return reader.get_uploads()


@given(IMAGE_LISTS, st.sampled_from(BASE64_ENCODERS), st.sampled_from(["utf-8", "utf-8-sig"]))
def test_parse_body_accepts_base64_variants(images, encode, encoding):
    body = json.dumps({"images": [encode(image) for image in images]}, indent=1).encode(encoding)
    assert [upload.data for upload in parse_body(body, "application/x-www-form-urlencoded", 4)] == images


@given(IMAGE_LISTS, st.sampled_from(["a.jpg", "été 写真.png", "a;b=c.jpg"]), st.integers(1, 2000))
def test_multipart_reader_preserves_filenames_bytes_and_order_at_any_chunk_size(images, filename, chunk_size):
    # The suffix is the start of a delimiter, which the parser must return as data even across chunks.
    files = [(filename, image + suffix) for image, suffix in zip(images, [b"", b"\r\n--", b"\r", b""], strict=False)]
    body, content_type = build_multipart_request(files)
    assert read_uploads(body, content_type, chunk_size) == read_uploads(body, content_type, 1) == files


@settings(max_examples=300)
@given(st.booleans(), st.integers(0, 250), st.integers(0, 250), st.binary(max_size=6), st.text(max_size=12))
def test_body_parsers_parse_corrupt_body_or_raise_400(is_json, start, length, replacement, header_suffix):
    body, content_type = (
        (b'{"images": ["aGVsbG8=", "aGk="]}', "") if is_json else build_multipart_request([("a", b"1"), ("b", b"2")])
    )
    content_type += header_suffix.encode().decode("latin-1")
    try:
        assert read_uploads(body[:start] + replacement + body[start + length :], content_type)
    except RequestError as error:
        assert error.status == 400


def test_multipart_reader_rejects_truncated_body():
    body, content_type = build_multipart_request([("a", b"1"), ("b", b"2" * 100)])
    with pytest.raises(RequestError, match="closing boundary"):
        read_uploads(body[:-60], content_type)


@pytest.mark.parametrize(
    ("accept_header", "expected_for_one_image", "expected_for_two_images"),
    [
        ("", None, None),
        ("*/*", None, None),
        ("application/json, image/png", None, None),
        ("image/png;q=0", None, None),
        ("text/html, image/gif, image/jpeg, *; q=.2, */*; q=.2", None, None),
        ("*/*, IMAGE/PNG", "png", None),
        ("image/png;q=0.5, image/jpeg, application/json;q=0.1", "jpeg", None),
    ],
)
def test_content_negotiation_selects_preferred_format(accept_header, expected_for_one_image, expected_for_two_images):
    assert negotiate_image_format(accept_header, 1) == expected_for_one_image
    assert negotiate_image_format(accept_header, 2) == expected_for_two_images


def test_content_negotiation_rejects_image_response_for_two_images():
    with pytest.raises(NotAcceptableError):
        negotiate_image_format("image/png", 2)
