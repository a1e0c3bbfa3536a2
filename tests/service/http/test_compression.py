"""Request bodies with a gzip or deflate `Content-Encoding`."""

import asyncio
import gzip
import zlib

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deformserve.service.http.compression import decompress_stream
from deformserve.service.schemas.errors import BadRequestError
from tests.support.images import make_encoded_image
from tests.support.server import start_server

COMPRESSOR_BY_ENCODING = {
    "gzip": gzip.compress,
    "GZIP": lambda data: gzip.compress(data[:7]) + gzip.compress(data[7:]),
    "deflate": zlib.compress,
    "Deflate": lambda data: zlib.compress(data, wbits=-zlib.MAX_WBITS),
}


def decompress_in_chunks(data, chunk_size):
    async def generate_chunks():
        for start in range(0, len(data), chunk_size):
            yield data[start : start + chunk_size]

    async def collect_chunks():
        return [chunk async for chunk in decompress_stream(generate_chunks())]

    return b"".join(asyncio.run(collect_chunks()))


@given(
    st.sampled_from(list(COMPRESSOR_BY_ENCODING.values())),
    st.binary(max_size=64),
    st.sampled_from([1, 4096, 1 << 14]),
    st.sampled_from([1, 50, 1 << 20]),
)
def test_decompress_stream_round_trips_at_any_chunk_size(compress, pattern, repeat_count, chunk_size):
    assert decompress_in_chunks(compress(pattern * repeat_count), chunk_size) == pattern * repeat_count


@settings(max_examples=300)
@given(st.sampled_from([gzip.compress, zlib.compress]), st.integers(1, 60), st.binary(max_size=3), st.booleans())
def test_decompress_stream_returns_original_or_rejects_corrupt_input(compress, offset, replacement, is_truncated):
    original = bytes(range(40)) * 3
    compressed = compress(original)
    suffix = b"" if is_truncated else compressed[offset + len(replacement) :]
    try:
        assert decompress_in_chunks(compressed[:offset] + replacement + suffix, 16) == original
    except BadRequestError as error:
        assert error.code == "bad_encoding"


@pytest.mark.parametrize("content_encoding", COMPRESSOR_BY_ENCODING)
def test_detect_returns_same_result_for_compressed_body(service, content_encoding):
    image = make_encoded_image()
    actual = service.detect_one(
        COMPRESSOR_BY_ENCODING[content_encoding](image), headers={"Content-Encoding": content_encoding}
    )
    assert actual == service.detect_one(image)


def test_max_body_mb_limits_compressed_and_decompressed_size(bundle):
    with start_server(bundle, device="cpu", workers=1, max_body_mb=1) as service:
        initial_rss = psutil.Process(service.process.pid).memory_info().rss
        compressed_gigabyte = gzip.compress(bytes(1 << 24)) * 60
        unterminated_gzip_header = iter([b"\x1f\x8b\x08\x08" + bytes(6), b"a" * (2 << 20)])
        for body in (compressed_gigabyte, unterminated_gzip_header):
            response = service.detect(body, {"Content-Encoding": "gzip"})
            assert (response.status_code, response.json()["error"]["code"]) == (413, "body_too_large")
        assert psutil.Process(service.process.pid).memory_info().rss < initial_rss + (30 << 20)
