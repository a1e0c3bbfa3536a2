"""Limits the images and the bytes in memory across all requests, from upload to response."""

from typing import Self

from deformserve.service.schemas.errors import OverloadedError
from deformserve.service.settings import MEGABYTE

# The last 1/8 of each limit is reserved for small single-image requests, so that large requests cannot starve them.
_RESERVE_DIVISOR = 8
_MAX_SMALL_REQUEST_BYTES = 16 * MEGABYTE


class AdmissionController:
    """`image_count` and `byte_count` are the totals of all reservations."""

    def __init__(self, max_images: int, max_bytes: int) -> None:
        self.max_images, self.max_bytes = max_images, max_bytes
        self.image_count = self.byte_count = 0

    def create_reservation(self) -> "Reservation":
        """Return an empty reservation."""
        return Reservation(self)


def _has_capacity(increase: int, own_usage: int, total_usage: int, limit: int, is_large: bool) -> bool:
    has_other_requests = total_usage > own_usage
    reserve = limit // _RESERVE_DIVISOR if is_large and has_other_requests else 0
    return increase <= 0 or total_usage + increase <= limit - reserve


def _build_overload_error(unit: str, total_usage: int, increase: int, setting: str, limit: int) -> OverloadedError:
    message = f"queue limit exceeded: {total_usage} {unit} queued and {increase} requested, {setting} is {limit}"
    return OverloadedError("overloaded", message)


class Reservation:
    """One request's usage, which tracks the size of its body and then of its response. Exiting releases it."""

    def __init__(self, admission: AdmissionController) -> None:
        self.admission, self._image_count, self._byte_count = admission, 0, 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def check_capacity(self, image_count: int = 0, byte_count: int = 0) -> None:
        """Raise `OverloadedError` if there is no capacity for `image_count` more images and `byte_count` more bytes."""
        admission = self.admission
        if not _has_capacity(
            image_count, self._image_count, admission.image_count, admission.max_images, image_count > 1
        ):
            raise _build_overload_error(
                "images", admission.image_count, image_count, "queue_images", admission.max_images
            )
        is_large = self._byte_count + byte_count > _MAX_SMALL_REQUEST_BYTES
        if not _has_capacity(byte_count, self._byte_count, admission.byte_count, admission.max_bytes, is_large):
            raise _build_overload_error(
                "bytes", admission.byte_count, byte_count, "queue_mb", admission.max_bytes // MEGABYTE
            )

    def reserve_capacity(self, image_count: int = 0, byte_count: int = 0) -> None:
        """Reserve `image_count` more images and `byte_count` more bytes, or raise `OverloadedError`."""
        self.check_capacity(image_count, byte_count)
        self.set_usage(self._image_count + image_count, self._byte_count + byte_count)

    def resize(self, byte_count: int) -> None:
        """Reserve `byte_count` bytes in total. Raise `OverloadedError` if that is an increase past the limit."""
        self.reserve_capacity(byte_count=byte_count - self._byte_count)

    def set_usage(self, image_count: int, byte_count: int) -> None:
        """Set the reservation's totals with no check, for memory that is already allocated."""
        self.admission.image_count += image_count - self._image_count
        self.admission.byte_count += byte_count - self._byte_count
        self._image_count, self._byte_count = image_count, byte_count

    def release(self) -> None:
        self.set_usage(0, 0)
