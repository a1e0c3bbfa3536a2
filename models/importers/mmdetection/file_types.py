"""Identifies a file that could not be loaded as a checkpoint, for the error message."""

import mmap
import re
import zipfile
from pathlib import Path, PurePosixPath

from deformserve.models.importers.mmdetection.legacy_format import is_legacy_checkpoint

_EXPECTED_FILE_HINT = "expected a checkpoint from MMDetection or from `deformserve train`"
_PADDLE_FILE_TYPE = "a PaddlePaddle parameter file"
_PICKLE_FILE_TYPE = "a plain pickle file, such as Detectron's or Detectron2's weights"
_FILE_TYPES_BY_SIGNATURE = {
    rb"\Z": "an empty file",
    # ModelProto begins with ir_version, then producer_name or a later field.
    rb"\x08[\x01-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]": "an ONNX model",
    rb"\x12\x01\0{6}": "an MXNet parameter file",
    rb"\x89HDF": "an HDF5 file",
    rb"\x1f\x8b\x08": "a gzip archive",
    rb"version https://git-lfs": "a Git LFS pointer to a file that `git lfs pull` downloads",
    rb"(?i)\s*<(!doctype|html|\?xml)": "an HTML or XML page, which a failed download can leave",
}
# For the files that have no signature: pickles of protocol 0 or 1, and truncated ones.
_FILE_TYPES_BY_SUFFIX = {
    ".onnx": "an ONNX model",
    ".pdparams": _PADDLE_FILE_TYPE,
    ".pkl": _PICKLE_FILE_TYPE,
    ".py": "a config, which --config takes",
}
_FILE_TYPES_BY_ZIP_MEMBER = {"archive_format": "a torch.export archive", "constants.pkl": "a TorchScript model"}


def _describe_zip(path: Path) -> str | None:
    with zipfile.ZipFile(path) as archive:
        members = {PurePosixPath(name).name: name for name in archive.namelist()}
        file_type = next((file_type for name, file_type in _FILE_TYPES_BY_ZIP_MEMBER.items() if name in members), None)
        if file_type or "data.pkl" not in members:
            return f"it is {file_type or 'a zip archive that torch.save did not write'}; {_EXPECTED_FILE_HINT}"
        with archive.open(members["data.pkl"]) as file:
            header = file.read(2)
    if header not in (b"\x80\x04", b"\x80\x05"):
        return None
    return (
        f"it was saved with pickle protocol {header[1]}, which torch's restricted unpickler does not read:"
        " in the environment that trained it, load it and save it again with torch.save's default pickle_protocol"
    )


def _identify_file_type(path: Path) -> str | None:
    with path.open("rb") as file:
        header = file.read(64)
        # A safetensors file begins with a length, which can match any short signature.
        if header[8:10] == b'{"' or is_legacy_checkpoint(path):
            return None
        if re.match(rb"\x80[\x02-\x05]", header):
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                if content.rfind(b"StructuredToParameterName@@") >= 0:
                    return _PADDLE_FILE_TYPE
                if content[-1:] == b".":
                    return _FILE_TYPES_BY_SUFFIX.get(path.suffix.lower(), _PICKLE_FILE_TYPE)
    matches = (file_type for signature, file_type in _FILE_TYPES_BY_SIGNATURE.items() if re.match(signature, header))
    return next(matches, _FILE_TYPES_BY_SUFFIX.get(path.suffix.lower()))


def describe_unsupported_file(path: Path) -> str | None:
    """Return what the file is and what is expected, or None if it may be a corrupt checkpoint."""
    try:
        return _describe_zip(path)
    except Exception:  # zipfile and zlib raise many error classes for a corrupt archive.
        file_type = _identify_file_type(path)
    return file_type and f"it is {file_type}; {_EXPECTED_FILE_HINT}"
