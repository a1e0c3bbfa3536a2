"""The service's settings. Each can be set with the environment variable DEFORMSERVE_<NAME>."""

from pathlib import Path
from typing import Annotated, Literal

from platformdirs import user_cache_path
from pydantic import (
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    ValidationError,
    ValidationInfo,
    field_validator,
)
from pydantic_settings import BaseSettings, SettingsConfigDict

from deformserve.export.runtime.backends import BackendName, Precision
from deformserve.models.errors import DeformserveError
from deformserve.models.spec import MAX_LONG_SIDE, MIN_LONG_SIDE
from deformserve.service.observability.logs import LogFormat

MEGABYTE = 1 << 20
# The largest phone camera sensors have 200 megapixels.
DEFAULT_MAX_MEGAPIXELS = 210.0
DEFAULT_MAX_PIXELS = int(DEFAULT_MAX_MEGAPIXELS * 1e6)


class Settings(BaseSettings):
    """Timeouts and delays are in seconds."""

    model_config = SettingsConfigDict(env_prefix="DEFORMSERVE_", env_ignore_empty=True, frozen=True)

    bundle: Path | None = None
    size: Annotated[int, Field(ge=MIN_LONG_SIDE, le=MAX_LONG_SIDE)] | None = None
    """The long side, in pixels, that the default detector resizes images to."""
    default_bundle: Path | None = None
    """An existing export of the default detector, which replaces the export into `cache`."""
    cache: Path = Field(default_factory=lambda: user_cache_path("deformserve"))
    host: str = "127.0.0.1"
    # Not `port`, because Kubernetes sets DEFORMSERVE_PORT to a URL.
    http_port: Annotated[int, Field(ge=0, le=65535)] = 8000
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    log_format: LogFormat | None = None
    """None selects JSON for `serve` when stderr is not a terminal, and text otherwise."""
    api_key: SecretStr | None = None

    device: str = "auto"
    runtime: Literal["auto", BackendName] = "auto"
    precision: Literal["auto", Precision] = "auto"
    workers: PositiveInt | None = None
    max_batch: PositiveInt | None = None

    max_body_mb: PositiveInt = 128
    max_megapixels: PositiveFloat = DEFAULT_MAX_MEGAPIXELS
    max_images: PositiveInt = 128
    queue_images: PositiveInt = 512
    queue_mb: PositiveInt = 1024
    queue_seconds: PositiveFloat = 25

    body_timeout: PositiveFloat = 120
    request_timeout: PositiveFloat = 300
    worker_timeout: PositiveFloat = 120
    heartbeat_timeout: PositiveFloat = 20
    start_timeout: PositiveFloat = 900
    # Longer than the typical 60 s idle timeout of a load balancer, which would otherwise reuse a closing connection.
    idle_timeout: PositiveInt = 75
    drain_delay: NonNegativeInt = 5

    @field_validator("size")
    @classmethod
    def _validate_size(cls, size: int | None, validation: ValidationInfo) -> int | None:
        if size is not None and (bundle := validation.data.get("bundle")) is not None:
            raise ValueError(
                f"it applies only to the default detector, and bundle is {bundle};"
                " set a bundle's size with `deformserve export --size`"
            )
        return size

    @field_validator("device")
    @classmethod
    def _validate_device(cls, device: str) -> str:
        device_type, _, indices = device.partition(":")
        if device in ("auto", "cpu", "cuda") or (device_type == "cuda" and all(map(str.isdecimal, indices.split(",")))):
            return device
        raise ValueError("expected auto, cpu, cuda or cuda:N,N,...")

    @field_validator("api_key")
    @classmethod
    def _validate_api_key(cls, key: SecretStr | None) -> SecretStr | None:
        if key is None:
            return None
        # A key read from a file often ends in a newline, which is not valid in an HTTP header.
        text = key.get_secret_value().strip()
        if not (text and text.isascii() and text.isprintable()):
            raise ValueError("expected printable ASCII characters")
        return SecretStr(text)

    @property
    def max_pixels(self) -> int:
        """The limit on the pixels of one image."""
        return int(self.max_megapixels * 1e6)

    @property
    def max_request_images(self) -> int:
        """The effective limit on images in one request. A request larger than the queue could never be admitted."""
        return min(self.max_images, self.queue_images)

    @property
    def max_body_bytes(self) -> int:
        """The effective limit on the size of a request body."""
        return min(self.max_body_mb, self.queue_mb) * MEGABYTE


def read_settings(**overrides: object) -> Settings:
    """Read the settings from the environment, and apply the `overrides` that are not None.

    Raises:
        DeformserveError: A value is invalid. The message never contains the API key.
    """
    try:
        return Settings(**{name: value for name, value in overrides.items() if value is not None})  # type: ignore[arg-type]
    except ValidationError as error:
        first_error = error.errors()[0]
        name = str(first_error["loc"][0])
        reason = first_error["msg"].removeprefix("Value error, ")
        value = "invalid" if name == "api_key" else repr(first_error["input"])
        raise DeformserveError(f"{name} (DEFORMSERVE_{name.upper()}) is {value}: {reason}") from None
