"""Content negotiation: selects a JSON or an image response from the `Accept` header."""

from contextlib import suppress
from functools import lru_cache

from python_multipart.multipart import parse_options_header

from deformserve.service.schemas.errors import NotAcceptableError
from deformserve.service.schemas.params import ImageFormat

_IMAGE_FORMAT_BY_MEDIA_TYPE: dict[bytes, ImageFormat] = {b"image/png": "png", b"image/jpeg": "jpeg", b"image/*": "jpeg"}
_JSON_MEDIA_TYPES = (b"application/json", b"application/*", b"*/*")
_SUPPORTED_MEDIA_TYPES = (*_IMAGE_FORMAT_BY_MEDIA_TYPE, *_JSON_MEDIA_TYPES)


@lru_cache(maxsize=64)
def _rank_media_types(accept_header: str) -> list[bytes]:
    """Return the supported media types in `accept_header`, sorted by quality, then specificity, then position."""
    sort_keys = []
    for index, entry in enumerate(accept_header.lower().split(",")):
        media_type, options = parse_options_header(entry.strip())
        with suppress(ValueError):
            if (quality := float(options.get(b"q", 1))) > 0 and media_type in _SUPPORTED_MEDIA_TYPES:
                sort_keys.append((-quality, media_type.count(b"*"), index, media_type))
    return [media_type for *_, media_type in sorted(sort_keys)]


def negotiate_image_format(accept_header: str, image_count: int) -> ImageFormat | None:
    """Return the image format of the response to a request with `image_count` images, or None for JSON.

    Raises:
        NotAcceptableError: The client accepts only image formats, and `image_count` is greater than 1.
    """
    media_types = _rank_media_types(accept_header)
    # Java's default header is "text/html, image/gif, image/jpeg, */*; q=.2", and browsers' defaults are similar.
    if not media_types or media_types[0] in _JSON_MEDIA_TYPES or "text/html" in accept_header:
        return None
    if image_count == 1:
        return _IMAGE_FORMAT_BY_MEDIA_TYPE[media_types[0]]
    if any(media_type in _JSON_MEDIA_TYPES for media_type in media_types):
        return None
    raise NotAcceptableError(
        "one_picture_only",
        f"request contains {image_count} images, but Accept: {media_types[0].decode()} requires exactly 1; "
        "accept application/json and set overlay=true",
    )
