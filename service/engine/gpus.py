"""Queries the NVIDIA driver for the GPUs that are visible to this process."""

import ctypes
import subprocess
import sys
import uuid

import msgspec

_DRIVER_LIBRARY = "libcuda.so.1"


class VisibleGpus(msgspec.Struct):
    """The result of a driver query."""

    uuids: list[str]
    """In CUDA index order, in NVML's format."""
    unavailable_reason: str = ""
    """The reason why `uuids` is empty."""
    has_driver: bool = True


def _query_driver() -> VisibleGpus:
    try:
        driver = ctypes.CDLL(_DRIVER_LIBRARY)
    except OSError:
        return VisibleGpus([], f"no NVIDIA driver is installed ({_DRIVER_LIBRARY} cannot be loaded)", has_driver=False)
    device_count = ctypes.c_int()
    if status := driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(device_count)):
        driver.cuGetErrorString(status, ctypes.byref(error_string := ctypes.c_char_p()))
        description = (error_string.value or b"unknown error").decode()
        return VisibleGpus([], f"the NVIDIA driver returned CUDA error {status}: {description}")
    uuids = []
    for index in range(device_count.value):
        driver.cuDeviceGet(ctypes.byref(device := ctypes.c_int()), index)
        driver.cuDeviceGetUuid(physical_uuid := ctypes.create_string_buffer(16), device)
        # On a MIG instance, only this version returns the instance's own UUID.
        driver.cuDeviceGetUuid_v2(visible_uuid := ctypes.create_string_buffer(16), device)
        prefix = "GPU" if visible_uuid.raw == physical_uuid.raw else "MIG"
        uuids.append(f"{prefix}-{uuid.UUID(bytes=visible_uuid.raw)}")
    return VisibleGpus(uuids, "" if uuids else "the NVIDIA driver reports no GPU")


def discover_gpus() -> VisibleGpus:
    """Query the driver in a subprocess, because the driver never frees the memory that it allocates."""
    process = subprocess.run([sys.executable, "-P", "-m", __name__], stdout=subprocess.PIPE, check=False)
    if process.returncode:
        return VisibleGpus([], f"the NVIDIA driver query exited with status {process.returncode}")
    return msgspec.json.decode(process.stdout, type=VisibleGpus)


if __name__ == "__main__":
    sys.stdout.buffer.write(msgspec.json.encode(_query_driver()))
