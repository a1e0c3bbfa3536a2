"""The base class of the HTTP client and the local detectors."""

import io
import itertools
import os
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, Self, TypeVar, Unpack

from deformserve.client.daemon_executor import DaemonExecutor
from deformserve.client.result import Result
from deformserve.service.schemas.errors import NotReadyError, OverloadedError, RequestError, UnauthorizedError
from deformserve.service.schemas.model_info import Model
from deformserve.service.schemas.params import Choices

if TYPE_CHECKING:
    from PIL import Image

type ImageSource = str | os.PathLike[str] | bytes | BinaryIO | Image.Image
"""A file's path, its bytes, the open file, or a Pillow image."""
Source = TypeVar("Source", bound=ImageSource)

# Compression is slower than detection, so it is used only for images that might otherwise exceed `max_body_mb`.
_MAX_UNCOMPRESSED_PIXELS = 16_000_000


def format_path(path: "str | os.PathLike[str]") -> str:
    """Return `path` for use in JSON, with any bytes that are not UTF-8 escaped."""
    return os.fsencode(path).decode(errors="backslashreplace")


def _encode_image(image: "Image.Image") -> bytes:
    """Encode `image` losslessly and without its EXIF orientation, so that boxes match the caller's pixels."""
    stripped_image = image.copy()
    stripped_image.info = {key: value for key, value in image.info.items() if key in ("icc_profile", "transparency")}
    needs_png = "transparency" in image.info or image.width * image.height > _MAX_UNCOMPRESSED_PIXELS
    is_png = needs_png and image.mode not in ("CMYK", "YCbCr", "F", "I")
    stripped_image.save(buffer := io.BytesIO(), "PNG" if is_png else "TIFF", compress_level=1)
    return buffer.getvalue()


def _read_source(image: ImageSource) -> tuple[str | None, bytes]:
    """Return the name of `image`, if it is a path, and its encoded bytes."""
    if isinstance(image, str | os.PathLike):
        return format_path(image), Path(image).read_bytes()
    if isinstance(image, bytes | bytearray | memoryview):
        return None, bytes(image)
    if hasattr(image, "read"):
        return None, image.read()
    if not hasattr(image, "save"):
        raise TypeError(
            f"image must be a path, bytes, an open file or a Pillow image, not {type(image).__name__}."
            " An array may be RGB or BGR, so convert it explicitly: PIL.Image.fromarray(rgb)"
        )
    return None, _encode_image(image)


def _is_image_specific(error: RequestError | OSError) -> bool:
    is_service_error = isinstance(error, UnauthorizedError | OverloadedError | NotReadyError)
    return not is_service_error and getattr(error, "code", None) != "bad_parameter"


class Detector(ABC):
    """Thread-safe. Call `close`, or use it in a `with` block."""

    concurrency: int
    """The number of images that `detect_many` keeps in flight."""

    @abstractmethod
    def model(self) -> Model:
        """Return the model's labels, layers, views and workers."""

    @abstractmethod
    def close(self) -> None:
        """Release the connections or the loaded model."""

    @abstractmethod
    def _detect_encoded(self, encoded_image: bytes, choices: Choices) -> Result: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def detect(self, image: ImageSource, **choices: Unpack[Choices]) -> Result:
        """Detect objects in one image.

        Args:
            choices: the query parameters of `POST /v1/detect`, with sequences for `detections` and `pixels`.

        Returns:
            The result, whose `name` is the path if `image` is one.

        Raises:
            RequestError: if the request is rejected or fails.
        """
        name, encoded_image = _read_source(image)
        result = self._detect_encoded(encoded_image, choices)
        result.name = name
        return result

    def detect_many(
        self,
        images: Iterable[Source],
        on_error: Callable[[Source, RequestError | OSError], object] | None = None,
        **choices: Unpack[Choices],
    ) -> Iterator[tuple[Source, Result]]:
        """Yield each of `images` with its result, in order, while the next ones run concurrently.

        Args:
            on_error: called with each image that fails and its error; the image is then skipped. By default, the error
                is raised at that image's position. An error that would fail every image, such as an invalid API key,
                is always raised.
            choices: as for `detect`.
        """
        if isinstance(images, str | bytes):
            raise TypeError(f"images must be an iterable of images, not {type(images).__name__}; use `detect` for one")
        executor = DaemonExecutor(self.concurrency)
        submissions = ((image, executor.submit(partial(self.detect, image, **choices))) for image in images)
        pending: deque[tuple[Source, Future[Result]]] = deque()
        try:
            # Twice the concurrency, so that one slow image does not delay the start of the next ones.
            pending.extend(itertools.islice(submissions, 2 * self.concurrency))
            while pending:
                image, future = pending.popleft()
                try:
                    result = future.result()
                except (RequestError, OSError) as error:
                    if on_error is None or not _is_image_specific(error):
                        raise
                    on_error(image, error)
                else:
                    yield image, result
                pending.extend(itertools.islice(submissions, 1))
        finally:
            for _, future in pending:
                future.cancel()
