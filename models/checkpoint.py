"""A checkpoint is a safetensors file whose metadata holds the detector's spec."""

from pathlib import Path

import msgspec
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from deformserve.models.atomic_write import write_atomically
from deformserve.models.detector import Detector
from deformserve.models.detectors.architectures import build_detector
from deformserve.models.errors import CheckpointError
from deformserve.models.migrations import CHECKPOINT_FORMAT_VERSION, VersionHeader, migrate_checkpoint
from deformserve.models.spec import DetectorSpec

_METADATA_KEY = "deformserve"


class _Header(VersionHeader, frozen=True):
    spec: DetectorSpec


def build_from_state_dict(spec: DetectorSpec, state_dict: dict[str, Tensor]) -> Detector:
    """Return the detector of `spec` with the weights `state_dict`, in eval mode and with no gradients."""
    detector = build_detector(spec)
    detector.load_state_dict(state_dict)
    return detector.eval().requires_grad_(False)


def encode_checkpoint(detector: Detector) -> bytes:
    """Return the content of a checkpoint file for `detector`, in the current format."""
    state_dict = {key: tensor.contiguous() for key, tensor in detector.state_dict().items()}
    header = _Header(CHECKPOINT_FORMAT_VERSION, detector.spec)
    return save(state_dict, {_METADATA_KEY: msgspec.json.encode(header).decode()})


def save_checkpoint(detector: Detector, path: Path) -> None:
    """Write a checkpoint of `detector` to `path` atomically, overwriting any existing file."""
    write_atomically(Path(path), encode_checkpoint(detector))


def is_checkpoint(path: Path) -> bool:
    """Return whether `path` starts with a checkpoint's header, whatever its suffix and even if it is truncated."""
    with path.open("rb") as file:
        return file.read(64)[8:].startswith(b'{"__metadata__":{"%s"' % _METADATA_KEY.encode())


def load_checkpoint(path: Path) -> Detector:
    """Return the detector in the checkpoint `path`, of the current or an earlier format.

    Raises:
        CheckpointError: if the file is unreadable, has no spec, or has a newer format.
    """
    try:
        with safe_open(path, "pt") as file:
            header_json = (file.metadata() or {}).get(_METADATA_KEY)
            if header_json is None:
                raise CheckpointError(f"{path} has weights but no spec: its metadata has no key {_METADATA_KEY!r}")
            version = msgspec.json.decode(header_json, type=VersionHeader).format_version
            if version > CHECKPOINT_FORMAT_VERSION:
                raise CheckpointError(
                    f"{path} has format version {version}, and the newest supported version is"
                    f" {CHECKPOINT_FORMAT_VERSION}: upgrade deformserve to read it"
                )
            header = msgspec.json.decode(header_json)
            state_dict = migrate_checkpoint(header, file.get_tensors())
            return build_from_state_dict(msgspec.convert(header, _Header).spec, state_dict)
    except (OSError, SafetensorError, msgspec.DecodeError, KeyError, TypeError, RuntimeError) as error:
        raise CheckpointError(f"{path} is not a readable deformserve checkpoint: {error}") from error
