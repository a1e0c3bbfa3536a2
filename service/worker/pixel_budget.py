"""Limits the memory that a worker's threads use for full-size decoded images."""

from collections.abc import Iterator
from contextlib import contextmanager

from deformserve.models.preprocessing.decode import EncodedImage
from deformserve.service.worker.semaphore import WeightedSemaphore

# A PNG of this size takes about 0.3 s to decode, and a 12-megapixel phone image is smaller.
_LARGE_IMAGE_PIXELS = 4096 * 4096


class PixelBudget:
    """Limits the pixels that are decoded concurrently to 1.25 times `max_pixels`, the limit for one image."""

    def __init__(self, max_pixels: int, has_decode_pool: bool = False) -> None:
        self.max_pixels = max_pixels
        # Large images cannot use the headroom, so a small image never waits for one.
        headroom = max_pixels // 4
        # By default this fits a 1080p image in each of 16 processes, and leaves `_LARGE_IMAGE_PIXELS` of headroom.
        self.decode_pool_pixels = 2 * headroom // 3 if has_decode_pool else 0
        """The part of the limit that is reserved for the processes of a `DecodePool`."""
        headroom -= self.decode_pool_pixels
        self._total_semaphore = WeightedSemaphore(max_pixels + headroom)
        self._large_image_semaphore = WeightedSemaphore(max_pixels)
        self._large_image_threshold = min(headroom, _LARGE_IMAGE_PIXELS)

    def is_large_image(self, image: EncodedImage) -> bool:
        """Return whether `image` is large enough to delay other images."""
        return image.pixel_cost > self._large_image_threshold

    @contextmanager
    def reserve_pixels(self, image: EncodedImage) -> Iterator[None]:
        """Wait until `image` fits in the budget, and count it until the context exits."""
        with (
            self._large_image_semaphore.acquire(image.pixel_cost if self.is_large_image(image) else 0),
            self._total_semaphore.acquire(image.pixel_cost),
        ):
            yield
