"""The HTTP client."""

import os
import random
import ssl
import threading
import time
from typing import TypeVar
from urllib.parse import urlencode

import httpx
import msgspec

from deformserve.client.detector import Detector
from deformserve.client.result import Result
from deformserve.models.errors import DeformserveError
from deformserve.service.schemas.errors import ERROR_CLASS_BY_STATUS, ModelNotFoundError
from deformserve.service.schemas.model_info import Model, ModelList
from deformserve.service.schemas.params import Choices, convert_choices
from deformserve.service.schemas.results import ErrorBody

Body = TypeVar("Body")

_RETRIED_STATUSES = (429, 502, 503, 504)
# The server may have closed a keep-alive connection, as when a replica is replaced. These are retried with no delay.
_STALE_CONNECTION_ERRORS = (httpx.ReadError, httpx.WriteError, httpx.RemoteProtocolError)
_STALE_CONNECTION_ATTEMPTS = 3
_RETRIED_ERRORS = (httpx.NetworkError, httpx.ConnectTimeout, httpx.RemoteProtocolError)
# Until the first response, a connection error more likely means a wrong URL than a restart.
_FIRST_CONNECTION_TIMEOUT = 10


class ServiceError(DeformserveError):
    """There was no response, or it was not a deformserve response."""


class _SingleImageResponse(msgspec.Struct):
    results: tuple[Result]


def _encode_query(choices: Choices) -> str:
    values = convert_choices(choices)
    if "detections" in values:
        values["detections"] = ",".join(map(str, values["detections"]))
    pixels = [] if choices.get("pixels") is None else [("pixel", f"{x},{y}") for x, y in values.pop("pixel")]
    return urlencode([*values.items(), *pixels])


def _build_error(response: httpx.Response) -> DeformserveError:
    url = response.url.copy_with(query=None, userinfo=b"")
    status_message = f"{url} returned {response.status_code} {response.reason_phrase}"
    error_class = ERROR_CLASS_BY_STATUS.get(response.status_code)
    # This client names no model, so a 404 means a wrong URL.
    if error_class is None or error_class is ModelNotFoundError:
        return ServiceError(status_message)
    try:
        detail = msgspec.json.decode(response.content, type=ErrorBody).error
    except msgspec.DecodeError:  # The response is from a proxy.
        return error_class("refused", status_message)
    return error_class(detail.code, detail.message, parameter=detail.parameter or None)


class Client(Detector):
    def __init__(
        self,
        url: str = "http://127.0.0.1:8000",
        *,
        api_key: str | None = None,
        timeout: float = 600,
        patience: float = 300,
        concurrency: int = 32,
    ) -> None:
        """Create a client of the service at `url`. It connects at the first request.

        Args:
            api_key: by default, the environment's DEFORMSERVE_API_KEY.
            timeout: seconds to wait for a response.
            patience: seconds to keep retrying after a 429, 502, 503, 504 or connection error. Until this client has
                had a response, connection errors are retried for at most 10 seconds.
            concurrency: the number of images that `detect_many` keeps in flight.
        """
        key = (os.environ.get("DEFORMSERVE_API_KEY", "") if api_key is None else api_key).strip()
        if not (key.isascii() and key.isprintable()):
            raise ServiceError("the API key must be printable ASCII characters")
        self.concurrency, self._retry_timeout, self._closed = concurrency, patience, threading.Event()
        self._has_connected = False
        base_url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1/detect")
        try:
            self._http = httpx.Client(
                base_url=base_url,
                # Loading the CA certificates is slow. Plain HTTP gets a context that trusts none.
                verify=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT) if base_url.startswith("http://") else True,
                headers={"Authorization": f"Bearer {key}"} if key else None,
                timeout=httpx.Timeout(timeout, connect=10),
                limits=httpx.Limits(max_connections=None, max_keepalive_connections=concurrency),
            )
        except httpx.InvalidURL as error:
            raise ServiceError(f"url {url!r} is invalid: {error}") from error

    def model(self) -> Model:
        return self._fetch_json(self._http.build_request("GET", "/v1/models"), ModelList).models[0]

    def close(self) -> None:
        self._closed.set()
        self._http.close()

    def _detect_encoded(self, encoded_image: bytes, choices: Choices) -> Result:
        # Multipart, so that a file that contains JSON is not parsed as a JSON request.
        request = self._http.build_request(
            "POST", f"/v1/detect?{_encode_query(choices)}", files={"file": (None, encoded_image)}
        )
        return self._fetch_json(request, _SingleImageResponse).results[0]

    def _send_request(
        self, request: httpx.Request, remaining_attempts: int = _STALE_CONNECTION_ATTEMPTS
    ) -> httpx.Response:
        try:
            return self._http.send(request)
        except _STALE_CONNECTION_ERRORS:
            if remaining_attempts == 1:
                raise
            return self._send_request(request, remaining_attempts - 1)

    def _wait_to_retry(self, start_time: float, retry_after: str = "") -> bool:
        """Sleep for `retry_after` seconds (default 1), and return whether a call begun at `start_time` may retry."""
        timeout = self._retry_timeout if self._has_connected else min(self._retry_timeout, _FIRST_CONNECTION_TIMEOUT)
        # The jitter keeps rejected clients from retrying simultaneously.
        delay = max(0.1, int(retry_after) if retry_after.isdecimal() else 1) * random.uniform(1, 1.5)
        return time.monotonic() + delay <= start_time + timeout and not self._closed.wait(delay)

    def _send_with_retries(self, request: httpx.Request) -> httpx.Response:
        start_time = time.monotonic()
        while True:
            try:
                response = self._send_request(request)
            except httpx.RequestError as error:
                if isinstance(error, _RETRIED_ERRORS) and self._wait_to_retry(start_time):
                    continue
                raise ServiceError(
                    f"no response from {request.url.netloc.decode()} in {time.monotonic() - start_time:.0f} s:"
                    f" {str(error) or repr(error)}. Check the URL, and that the service is running"
                ) from error
            self._has_connected = True
            retry_after = response.headers.get("retry-after", "")
            if response.status_code not in _RETRIED_STATUSES or not self._wait_to_retry(start_time, retry_after):
                return response

    def _fetch_json(self, request: httpx.Request, body_type: type[Body]) -> Body:
        response = self._send_with_retries(request)
        if not response.is_success:
            raise _build_error(response)
        try:
            return msgspec.json.decode(response.content, type=body_type)
        except msgspec.DecodeError as error:
            raise ServiceError(
                f"the response from {request.url.netloc.decode()} is not a deformserve response: {error}"
            ) from error
