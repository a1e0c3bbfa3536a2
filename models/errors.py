"""The root of the exception hierarchy.

DeformserveError                    an error that the user can act on; the command line prints it with no traceback
├── CheckpointError                 weights that cannot be downloaded, read or imported
├── ImageError                      an image that cannot be decoded
│   ├── CorruptImageError
│   ├── UnsupportedImageError
│   └── ImageTooLargeError
├── BundleError                     export.bundle: a bundle that is missing, corrupt or of a newer format
├── ParityError                     export.parity: an exported model whose outputs differ from the eager model's
├── UnavailableError                export.runtime.target: a device, backend or precision that is not available
├── RequestError                    service.schemas.errors: a failed request, with its HTTP status
│   ├── BadRequestError
│   ├── UnauthorizedError
│   ├── NotAcceptableError
│   ├── BodyTimeoutError
│   ├── PayloadTooLargeError
│   ├── UnsupportedMediaTypeError
│   ├── OverloadedError
│   ├── ClientDisconnectedError
│   ├── InferenceError
│   ├── NotReadyError
│   └── InferenceTimeoutError
└── ServiceError                    client.remote: no response, or a response that is not deformserve's
"""


class DeformserveError(Exception):
    pass


class CheckpointError(DeformserveError):
    pass


class ImageError(DeformserveError):
    """An image that cannot be decoded. `code` is the API's error code."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code, self.message = code, message


class CorruptImageError(ImageError):
    pass


class UnsupportedImageError(ImageError):
    pass


class ImageTooLargeError(ImageError):
    pass
