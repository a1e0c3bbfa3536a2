"""Reads a request body and extracts its encoded images: raw bytes, multipart, or base64 in JSON."""

import asyncio
import codecs
import io
from collections.abc import AsyncIterator, Callable
from functools import lru_cache

import msgspec
import pybase64
from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header
from starlette.requests import ClientDisconnect, Request

from deformserve.service.engine.admission import Reservation
from deformserve.service.engine.scheduler import Upload, add_image_context
from deformserve.service.http.compression import decompress_stream, is_compressed
from deformserve.service.schemas.errors import (
    BadRequestError,
    BodyTimeoutError,
    ClientDisconnectedError,
    PayloadTooLargeError,
)
from deformserve.service.settings import MEGABYTE, Settings

_URL_SAFE_TO_STANDARD = bytes.maketrans(b"-_", b"+/")
_MAX_EXTRA_JSON_VALUES = 1 << 16


class JsonBody(msgspec.Struct, forbid_unknown_fields=True):
    """Encoded images, each in base64 or as a data URL."""

    images: list[str]


def _check_body_size(byte_count: int, settings: Settings) -> None:
    if byte_count > settings.max_body_bytes:
        setting_name = "max_body_mb" if settings.max_body_mb <= settings.queue_mb else "queue_mb"
        raise PayloadTooLargeError(
            "body_too_large",
            f"request body is at least {byte_count} bytes; {setting_name} is {settings.max_body_bytes // MEGABYTE}",
        )


async def _limit_stream_size(stream: AsyncIterator[bytes], settings: Settings) -> AsyncIterator[bytes]:
    byte_count = 0
    async for chunk in stream:
        byte_count += len(chunk)
        _check_body_size(byte_count, settings)
        yield chunk


async def stream_body(
    request: Request, reservation: Reservation, settings: Settings, write_chunk: Callable[[bytes], None]
) -> None:
    """Pass each chunk of the decompressed body of `request` to `write_chunk`, and add its size to `reservation`.

    The size limits are checked against `Content-Length` before any byte is read, and again after each chunk.

    Raises:
        RequestError: The body exceeds `max_body_mb`, the queue's free capacity or `body_timeout`, its
            `Content-Encoding` is unsupported or invalid, or the client disconnects.
    """
    stream: AsyncIterator[bytes] = request.stream()
    if is_compressed(request.headers.get("content-encoding", "")):
        # The compressed size needs a limit too, because a gzip header of any length produces no output.
        stream = decompress_stream(_limit_stream_size(stream, settings))
    content_length = int(request.headers.get("content-length", 0))
    _check_body_size(content_length, settings)
    reservation.check_capacity(image_count=1, byte_count=content_length)
    byte_count = 0
    try:
        async with asyncio.timeout(settings.body_timeout):
            async for chunk in stream:
                if chunk:
                    byte_count += len(chunk)
                    _check_body_size(byte_count, settings)
                    reservation.reserve_capacity(byte_count=len(chunk))
                    write_chunk(chunk)
    except TimeoutError:
        raise BodyTimeoutError(
            "slow_body",
            f"request body timed out after {byte_count} bytes; body_timeout is {settings.body_timeout:g} s",
        ) from None
    except ClientDisconnect:
        raise ClientDisconnectedError("client_left", "client disconnected") from None


async def read_body(request: Request, reservation: Reservation, settings: Settings) -> bytes:
    """Return the whole body that `stream_body` reads."""
    # Joining chunks would need twice the body's size. `getvalue` returns this buffer without a copy.
    body = io.BytesIO()

    def write_chunk(chunk: bytes) -> None:
        nonlocal body
        if body.tell():
            body.write(chunk)
        else:
            # `BytesIO` shares its initial value until a write, so a body of one chunk is never copied.
            (body := io.BytesIO(chunk)).seek(0, io.SEEK_END)

    await stream_body(request, reservation, settings, write_chunk)
    return body.getvalue()


def check_image_count(image_count: int, max_images: int) -> None:
    """Raise `PayloadTooLargeError` if `image_count`, the number of images parsed so far, exceeds `max_images`."""
    if image_count > max_images:
        raise PayloadTooLargeError(
            "too_many_images",
            f"request contains at least {image_count} images; the lower of max_images and queue_images is {max_images}",
        )


def check_json_value_count(body: bytes, json_length: int, max_images: int) -> None:
    """Raise `msgspec.DecodeError` if `body[:json_length]` has so many values that decoding would multiply its size."""
    # Base64 has no commas, and a data URL has one.
    max_value_count = _MAX_EXTRA_JSON_VALUES + 2 * max_images
    if json_length > max_value_count and body.count(b",", 0, json_length) > max_value_count:
        raise msgspec.DecodeError(f"JSON contains more than {max_value_count} values")


class _MultipartCollector:
    """The callbacks of `MultipartParser`, which collect one `Upload` for each part."""

    def __init__(self, max_images: int) -> None:
        self.uploads: list[Upload] = []
        self.is_complete = False
        self._max_images = max_images
        self._header_name = self._header_value = self._content_disposition = b""
        self._part_content = io.BytesIO()

    def on_header_field(self, data: bytes, start: int, end: int) -> None:
        self._header_name += data[start:end]

    def on_header_value(self, data: bytes, start: int, end: int) -> None:
        self._header_value += data[start:end]

    def on_header_end(self) -> None:
        if self._header_name.lower() == b"content-disposition":
            self._content_disposition = self._header_value
        self._header_name = self._header_value = b""

    def on_part_data(self, data: bytes, start: int, end: int) -> None:
        self._part_content.write(memoryview(data)[start:end])

    def on_part_end(self) -> None:
        _, options = parse_options_header(self._content_disposition)
        part_name, filename = options.get(b"name", b"").decode(errors="replace"), options.get(b"filename")
        if part_name != "file" and filename is None:
            raise BadRequestError(
                "unknown_part",
                f"multipart part {part_name!r} is not a file; send images as `file`, and parameters in the URL",
            )
        upload_name = filename.decode(errors="replace") if filename else None
        self.uploads.append(Upload(upload_name, self._part_content.getvalue()))
        check_image_count(len(self.uploads), self._max_images)
        self._content_disposition, self._part_content = b"", io.BytesIO()

    def on_end(self) -> None:
        self.is_complete = True


def _check_has_images(uploads: list[Upload]) -> None:
    if not uploads:
        raise BadRequestError("no_images", "request contains no images")


@lru_cache(maxsize=64)
def find_multipart_boundary(content_type: str) -> bytes | None:
    """Return the boundary in `content_type`, or None unless it is a multipart type with a boundary."""
    media_type, options = parse_options_header(content_type)
    return options.get(b"boundary") if media_type.lower().startswith(b"multipart/") else None


class MultipartReader:
    """Parses a multipart body as its chunks arrive, so that only its parts are kept, and are copied once."""

    def __init__(self, boundary: bytes, max_images: int) -> None:
        self._collector = collector = _MultipartCollector(max_images)
        try:
            self._parser = MultipartParser(
                boundary,
                {
                    "on_header_field": collector.on_header_field,
                    "on_header_value": collector.on_header_value,
                    "on_header_end": collector.on_header_end,
                    "on_part_data": collector.on_part_data,
                    "on_part_end": collector.on_part_end,
                    "on_end": collector.on_end,
                },
            )
        except FormParserError as error:
            raise BadRequestError("bad_multipart", f"multipart boundary is invalid: {error}") from error

    def write_chunk(self, chunk: bytes) -> None:
        """Parse the next `chunk` of the body. Raise `RequestError` if it is malformed or has too many images."""
        try:
            self._parser.write(chunk)
        except FormParserError as error:
            raise BadRequestError("bad_multipart", f"multipart body is malformed: {error}") from error

    def get_uploads(self) -> list[Upload]:
        """Return the 1 to `max_images` images in request order, after the last chunk, or raise `BadRequestError`."""
        if not self._collector.is_complete:
            raise BadRequestError("bad_multipart", "multipart body is truncated before its closing boundary")
        _check_has_images(self._collector.uploads)
        return self._collector.uploads


def _decode_base64(text: str) -> bytes:
    if text.startswith(("http://", "https://")):
        raise BadRequestError("bad_base64", "value is a URL, which is never fetched; send the image's bytes in base64")
    encoded = (text.partition(",")[2] if text.startswith("data:") else text).encode()
    try:
        return pybase64.b64decode(encoded, validate=True)
    except ValueError:
        # Line breaks, the URL-safe alphabet and missing padding are unambiguous, so they are normalized.
        encoded = encoded.translate(_URL_SAFE_TO_STANDARD, b" \t\r\n")
    # Each step rebinds `encoded`, so at most two copies are in memory.
    encoded = encoded.rstrip(b"=")
    encoded += b"=" * (-len(encoded) % 4)
    try:
        return pybase64.b64decode(encoded, validate=True)
    except ValueError as error:
        raise BadRequestError("bad_base64", f"invalid base64: {error}") from error


def decode_base64_uploads(base64_images: list[str], max_images: int) -> list[Upload]:
    """Decode base64 strings or data URLs to unnamed uploads. An error names the index of the invalid string."""
    check_image_count(len(base64_images), max_images)
    uploads = []
    for index, text in enumerate(base64_images):
        try:
            uploads.append(Upload(None, _decode_base64(text)))
        except BadRequestError as error:
            raise add_image_context(error, index, None, len(base64_images)) from error
    return uploads


def _parse_json(body: bytes, max_images: int) -> list[Upload]:
    try:
        check_json_value_count(body, len(body), max_images)
        base64_images = msgspec.json.decode(body.removeprefix(codecs.BOM_UTF8), type=JsonBody).images
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise BadRequestError("bad_json", f'expected JSON like {{"images": [base64, ...]}}: {error}') from error
    return decode_base64_uploads(base64_images, max_images)


def parse_body(body: bytes, content_type: str, max_images: int) -> list[Upload]:
    """Return the 1 to `max_images` encoded images of a JSON or raw `body`, in request order.

    JSON is detected from the first bytes, because clients often send an incorrect `content_type`, and no image format
    starts with `{` or `[`.
    """
    if body[:256].removeprefix(codecs.BOM_UTF8).lstrip().startswith((b"{", b"[")):
        uploads = _parse_json(body, max_images)
    elif body.startswith(b"--"):
        raise BadRequestError(
            "bad_multipart", f"request body is multipart, but Content-Type {content_type!r} has no multipart boundary"
        )
    else:
        uploads = [Upload(None, body)]
    _check_has_images(uploads)
    return uploads
