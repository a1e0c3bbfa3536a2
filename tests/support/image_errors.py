"""Checks the decoder's errors as a client receives them."""

from contextlib import contextmanager

import pytest

from deformserve.service.schemas.errors import RequestError, translate_image_errors


@contextmanager
def expect_image_error(status, code, match=None):
    """Assert that the block raises an `ImageError` that the worker translates to the HTTP `status` and `code`."""
    with pytest.raises(RequestError, match=match) as exception_info, translate_image_errors():
        yield
    assert (exception_info.value.status, exception_info.value.code) == (status, code)


@contextmanager
def allow_image_errors():
    """Suppress an `ImageError`, and assert that the worker translates it to a client error."""
    try:
        with translate_image_errors():
            yield
    except RequestError as error:
        assert error.status in (400, 413, 415)
