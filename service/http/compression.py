"""Decompresses a gzip or deflate request body in bounded chunks, so that its size can be checked as it grows."""

import asyncio
import zlib
from collections.abc import AsyncIterator

from deformserve.service.schemas.errors import BadRequestError, UnsupportedMediaTypeError

_MAX_OUTPUT_CHUNK_BYTES = 1 << 18
_GZIP_WBITS, _ZLIB_WBITS, _RAW_DEFLATE_WBITS = 16 + zlib.MAX_WBITS, zlib.MAX_WBITS, -zlib.MAX_WBITS


def is_compressed(content_encoding: str) -> bool:
    """Return whether `content_encoding` is gzip or deflate. Raise `UnsupportedMediaTypeError` for an unknown one."""
    encoding = content_encoding.lower()
    if encoding not in ("", "identity", "gzip", "x-gzip", "deflate"):
        raise UnsupportedMediaTypeError(
            "unsupported_encoding",
            f"unsupported Content-Encoding {content_encoding!r}; expected gzip, deflate or identity",
        )
    return encoding not in ("", "identity")


def _detect_wbits(first_byte: int) -> int:
    """Return zlib's `wbits` for a stream. Clients send both zlib and raw deflate streams as `deflate`."""
    if first_byte == 0x1F:
        return _GZIP_WBITS
    return _ZLIB_WBITS if first_byte & 0x0F == zlib.DEFLATED else _RAW_DEFLATE_WBITS


async def decompress_stream(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """Yield the decompressed bytes of `chunks`, at most 256 kB at a time, including all concatenated gzip members.

    Raises:
        BadRequestError: The compressed data is corrupt or truncated.
    """
    decompressor = None
    async for compressed in chunks:
        has_pending_output = False
        while compressed or has_pending_output:
            decompressor = decompressor or zlib.decompressobj(_detect_wbits(compressed[0]))
            try:
                output = decompressor.decompress(compressed, _MAX_OUTPUT_CHUNK_BYTES)
            except zlib.error as error:
                raise BadRequestError(
                    "bad_encoding", f"request body does not match its Content-Encoding: {error}"
                ) from None
            if decompressor.eof:
                compressed, has_pending_output, decompressor = decompressor.unused_data, False, None
            else:
                compressed, has_pending_output = decompressor.unconsumed_tail, len(output) == _MAX_OUTPUT_CHUNK_BYTES
            yield output
            # One input chunk can expand by a factor of 1,000, which must not block the event loop.
            await asyncio.sleep(0)
    if decompressor is not None:
        raise BadRequestError("bad_encoding", "compressed request body is truncated")
