"""An execution target: the backend, precision and device that run a bundle."""

from msgspec import Struct

from deformserve.export.runtime.backends import BackendName, DeviceType, Precision
from deformserve.models.errors import DeformserveError


class UnavailableError(DeformserveError):
    """The bundle, the installed libraries or the hardware cannot run the requested target."""


class ExecutionTarget(Struct, frozen=True):
    runtime: BackendName
    precision: Precision
    gpu: int | None = None
    """The CUDA device's index, or None for the CPU."""

    @property
    def device(self) -> str:
        return format_device_name(self.gpu)

    def __str__(self) -> str:
        return f"{self.runtime} {self.precision} on {self.device}"


def get_device_type(gpu: int | None) -> DeviceType:
    """Return the device type for CUDA device index `gpu`, where None means the CPU."""
    return "cpu" if gpu is None else "cuda"


def format_device_name(gpu: int | None) -> str:
    """Return `cuda:<gpu>`, or `cpu` if `gpu` is None."""
    return "cpu" if gpu is None else f"cuda:{gpu}"
