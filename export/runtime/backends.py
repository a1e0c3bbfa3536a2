"""The tables of export formats, and of the backends that execute them."""

from typing import Literal, NamedTuple

FormatName = Literal["onnx", "pt2", "torchscript"]
# Each format has a backend of the same name, on which export checks its files.
BackendName = Literal["openvino", "onnx", "pt2", "torchscript"]
# Fastest first, on a device that supports them.
Precision = Literal["int8", "fp16", "bf16", "fp32"]
DeviceType = Literal["cpu", "cuda"]


class ExportFormat(NamedTuple):
    title: str
    min_version: str | None
    """The minimum version of its own backend's library. None means the version that exported the file."""
    files: dict[str, tuple[Precision, ...]]
    """The precisions that each file can run at. Export checks a file at its first."""
    exporter: str
    """`module:function` of an `Exporter`, which is imported on first use."""


class Backend(NamedTuple):
    format: FormatName
    library: str
    """The module that executes the format's files."""
    priorities: dict[DeviceType, dict[Precision, int]]
    """The supported devices and precisions. Among backends at one precision, `auto` tries the lowest value first."""
    loader: str
    """`module:function` of a `Loader`, which is imported on first use."""
    source_precisions: dict[Precision, Precision] = {}  # noqa: RUF012  It is never modified.
    """For a precision that no file has, the precision of the file that the loader converts."""


FORMATS: dict[FormatName, ExportFormat] = {
    "onnx": ExportFormat(
        title="ONNX",
        # The first version with DeformConv.
        min_version="1.25",
        files={"model.onnx": ("fp32",), "model.fp16.onnx": ("fp16",), "model.int8.onnx": ("int8",)},
        exporter="deformserve.export.exporters.onnx.artifacts:export_artifacts",
    ),
    "pt2": ExportFormat(
        title="pt2",
        # torch reads the archives of earlier versions, but not those of later ones.
        min_version=None,
        files={"model.pt2": ("fp32", "fp16", "bf16")},
        exporter="deformserve.export.exporters.pt2:export_artifacts",
    ),
    "torchscript": ExportFormat(
        title="TorchScript",
        min_version="2.11",
        files={"model.pt": ("fp32", "fp16", "bf16")},
        exporter="deformserve.export.exporters.torchscript:export_artifacts",
    ),
}

BACKENDS: dict[BackendName, Backend] = {
    "openvino": Backend(
        format="onnx",
        library="openvino",
        priorities={"cpu": {"int8": 0, "bf16": 0, "fp32": 0}},
        loader="deformserve.export.runtime.openvino:open_runtime",
        source_precisions={"bf16": "fp16"},
    ),
    "onnx": Backend(
        format="onnx",
        library="onnxruntime",
        priorities={"cpu": {"int8": 1, "fp32": 1}, "cuda": {"fp16": 3, "fp32": 0}},
        loader="deformserve.export.runtime.onnx:open_runtime",
    ),
    "pt2": Backend(
        format="pt2",
        library="torch",
        priorities={"cpu": {"bf16": 1, "fp32": 2}, "cuda": {"fp16": 1, "bf16": 1, "fp32": 1}},
        loader="deformserve.export.pt2:open_runtime",
    ),
    "torchscript": Backend(
        format="torchscript",
        library="torch",
        priorities={"cpu": {"bf16": 2, "fp32": 3}, "cuda": {"fp16": 2, "bf16": 2, "fp32": 2}},
        loader="deformserve.export.torchscript:open_runtime",
    ),
}
