"""The errors of one request. Each class has an HTTP status.

RequestError
├── BadRequestError            400  an invalid parameter, body or image
├── UnauthorizedError          401
├── ModelNotFoundError         404
├── NotAcceptableError         406  an image response was requested for several images
├── BodyTimeoutError           408
├── PayloadTooLargeError       413  too many bytes, images or pixels
├── UnsupportedMediaTypeError  415  an unsupported image format or content encoding
├── OverloadedError            429
├── ClientDisconnectedError    499  appears only in metrics and logs
├── InferenceError             500
├── NotReadyError              503
└── InferenceTimeoutError      504
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar

from deformserve.models.errors import (
    CorruptImageError,
    DeformserveError,
    ImageError,
    ImageTooLargeError,
    UnsupportedImageError,
)


class RequestError(DeformserveError):
    status: ClassVar[int]
    headers: ClassVar[dict[str, str]] = {}

    def __init__(self, code: str, message: str, **details: int | str | None) -> None:
        super().__init__(message)
        self.code, self.message, self.details = code, message, details


class BadRequestError(RequestError):
    status = 400


class UnauthorizedError(RequestError):
    status = 401
    headers: ClassVar = {"WWW-Authenticate": "Bearer"}


class ModelNotFoundError(RequestError):
    status = 404


class NotAcceptableError(RequestError):
    status = 406


class BodyTimeoutError(RequestError):
    status = 408
    headers: ClassVar = {"Connection": "close"}


class PayloadTooLargeError(RequestError):
    status = 413


class UnsupportedMediaTypeError(RequestError):
    status = 415


class OverloadedError(RequestError):
    status = 429
    headers: ClassVar = {"Retry-After": "1"}


class ClientDisconnectedError(RequestError):
    status = 499


class InferenceError(RequestError):
    status = 500


class NotReadyError(RequestError):
    status = 503
    headers: ClassVar = {"Retry-After": "5"}


class InferenceTimeoutError(RequestError):
    status = 504


ERROR_CLASS_BY_STATUS = {error_class.status: error_class for error_class in RequestError.__subclasses__()}

_ERROR_CLASS_BY_IMAGE_ERROR: dict[type[ImageError], type[RequestError]] = {
    CorruptImageError: BadRequestError,
    UnsupportedImageError: UnsupportedMediaTypeError,
    ImageTooLargeError: PayloadTooLargeError,
}


def build_parameter_error(name: str, reason: str) -> BadRequestError:
    """Return the error for an invalid value of the request parameter `name`."""
    return BadRequestError("bad_parameter", f"{name}: {reason}", parameter=name)


def build_internal_error() -> InferenceError:
    """Return the error for an unexpected exception. It includes no details of the exception."""
    return InferenceError("internal_error", "internal server error; see the server log")


@contextmanager
def translate_image_errors() -> Iterator[None]:
    """Raise each `ImageError` as the `RequestError` with its HTTP status."""
    try:
        yield
    except ImageError as error:
        raise _ERROR_CLASS_BY_IMAGE_ERROR[type(error)](error.code, error.message) from error
