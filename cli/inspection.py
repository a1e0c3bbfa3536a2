"""The summary of a checkpoint or a bundle that `inspect` prints."""

import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import asdict, astuple
from rich.console import Console
from rich.table import Table

from deformserve.cli.terminal import escape_control_characters
from deformserve.export.bundle import Artifact, open_verified_snapshot, read_manifest
from deformserve.models.errors import DeformserveError
from deformserve.models.geometry import DeformableLayer
from deformserve.models.outputs import OutputSchema
from deformserve.models.spec import (
    CascadeHeadSpec,
    CspBackboneSpec,
    DetectorSpec,
    InputSpec,
    PyramidPoolerSpec,
    RefinementHeadSpec,
    RoiPoolerSpec,
)


# Each `rename` keeps the key that `inspect --json` prints.
class LayerSummary(Struct, frozen=True, rename={"output_stride": "stride"}):
    """A deformable convolution. Strides and the receptive field are in input pixels, before offsets."""

    name: str
    version: int
    """2 if the layer is modulated, and otherwise 1."""
    offset_groups: int
    dilation: int
    input_stride: int
    output_stride: int
    receptive_field: int


class ModelSummary(Struct, frozen=True):
    name: str
    family: str
    labels: tuple[str, ...]
    threshold: float
    input: InputSpec
    pooling: str | None
    layers: list[LayerSummary]
    attention_layers: tuple[str, ...]


class BundleSummary(ModelSummary, frozen=True, rename={"artifacts": "graphs"}):
    format_version: int
    digest: str
    artifacts: tuple[Artifact, ...]


_LAYER_COLUMNS = "layer", "DCN", "groups", "dilation", "input\nstride", "output\nstride", "receptive\nfield"


def _describe_pooling(spec: DetectorSpec) -> str | None:
    if isinstance(spec.backbone, CspBackboneSpec):
        return f"none; the backbone's SPP block has windows of {', '.join(map(str, spec.backbone.spp_kernels))} cells"
    match spec.roi_head:
        case RefinementHeadSpec(bins=bins, levels=levels):
            return f"deformable, {bins} x {bins} bins, then SPP at levels {', '.join(map(str, levels))}"
        case CascadeHeadSpec(PyramidPoolerSpec(levels)):
            return f"SPP over mapped windows, at levels {', '.join(map(str, levels))}"
        case CascadeHeadSpec(RoiPoolerSpec() as pooler):
            options = {
                "modulated": pooler.modulated,
                "deformable": pooler.deformable,
                "position-sensitive": pooler.position_sensitive,
            }
            variant = " ".join(name for name, is_enabled in options.items() if is_enabled) or "plain"
            level_suffix = f", from {pooler.num_levels} levels" if pooler.num_levels > 1 else ""
            return f"{variant}, {pooler.bins} x {pooler.bins} bins, {pooler.convention} sampling{level_suffix}"
    return None


def _summarize_layer(layer: DeformableLayer) -> LayerSummary:
    return LayerSummary(
        name=layer.name,
        version=2 if layer.modulated else 1,
        offset_groups=layer.groups,
        dilation=layer.kernel_geometry.dilation,
        input_stride=layer.input_field.stride,
        output_stride=layer.output_field.stride,
        receptive_field=layer.output_field.size,
    )


def _summarize_model(spec: DetectorSpec, output_schema: OutputSchema) -> ModelSummary:
    layers = [_summarize_layer(layer) for layer in output_schema.layers]
    attention_layers = output_schema.attention.layer_names if output_schema.attention else ()
    return ModelSummary(
        spec.name,
        spec.family,
        spec.labels,
        spec.threshold,
        spec.input,
        _describe_pooling(spec),
        layers,
        attention_layers,
    )


def summarize_source(source: Path | None, config_path: Path | None) -> ModelSummary:
    """Summarize a model.

    Args:
        source: a bundle directory, a checkpoint file, or None for the default detector.
        config_path: an MMDetection config that overrides the one in the checkpoint.
    """
    if source is None or not source.is_dir():
        # Imported here, so that inspecting a bundle does not import torch, which takes seconds.
        from deformserve.models.importers.load import load_detector

        detector = load_detector(source, config_path)
        return _summarize_model(detector.spec, detector.output_schema)
    if config_path is not None:
        raise DeformserveError(f"--config applies only to an MMDetection checkpoint, but {source} is a directory")
    manifest = read_manifest(source)
    # Verify the digests, so that the stored parity results are known to describe these files.
    with open_verified_snapshot(source, manifest, targets=[]):
        return BundleSummary(
            **asdict(_summarize_model(manifest.spec, manifest.output_schema)),
            format_version=manifest.format_version,
            digest=manifest.digest,
            artifacts=manifest.artifacts,
        )


def print_json(summary: ModelSummary) -> None:
    """Print `summary` as one line of JSON."""
    sys.stdout.buffer.write(msgspec.json.encode(summary) + b"\n")


def _build_table(columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> Table:
    table = Table(box=None, pad_edge=False)
    for column in columns:
        table.add_column(column, overflow="fold")
    for row in rows:
        table.add_row(*map(str, row))
    return table


def _print_artifact(console: Console, artifact: Artifact) -> None:
    console.print(f"\n{artifact.file} ({artifact.format}; {', '.join(artifact.precisions)}) passed the parity check")
    for precision, ap_loss in artifact.ap_losses.items():
        restriction = (
            "" if precision in artifact.checked_precisions else f", so only --precision {precision} selects it"
        )
        console.print(f"{precision} loses an estimated {ap_loss:.2f} AP{restriction}")
    if rows := [[name, f"{error:.2g}", f"{limit:.2g}"] for name, (error, limit) in artifact.parity.items()]:
        console.print(_build_table(["output", f"error in {artifact.precisions[0]}", "limit"], rows))


def _describe_input(spec: InputSpec) -> str:
    size = f"long side {spec.long_side}" + ("" if spec.short_side is None else f" or short side {spec.short_side}")
    if spec.fixed_size is not None:
        size = "{} x {}".format(*spec.fixed_size)
    steps = [size if spec.upscale else f"original size, up to {size}"]
    if spec.canvas is not None:
        steps.append(f"on a canvas of RGB {', '.join(f'{value:g}' for value in spec.canvas.fill)}")
    return ", ".join([*steps, f"padded to a multiple of {spec.pad_to}" if spec.pad_to > 1 else "with no padding"])


def print_tables(summary: ModelSummary) -> None:
    """Print `summary` as text and tables."""
    console = Console(markup=False, highlight=False, emoji=False)
    fields = {
        "Name": summary.name,
        "Family": summary.family,
        f"Labels ({len(summary.labels)})": ", ".join(summary.labels),
        "Threshold": summary.threshold,
        "Input": _describe_input(summary.input),
        "RoI pooling": summary.pooling or "none",
    }
    if summary.attention_layers:
        fields["Deformable attention"] = ", ".join(summary.attention_layers)
    if isinstance(summary, BundleSummary):
        fields["Digest"] = summary.digest
    for name, value in fields.items():
        console.print(f"{name}: {escape_control_characters(value)}", soft_wrap=True)
    if summary.layers:
        console.print("\nDeformable layers, in input pixels and before offsets")
        console.print(_build_table(_LAYER_COLUMNS, map(astuple, summary.layers)))
    else:
        console.print("Deformable layers: none reported")
    if isinstance(summary, BundleSummary):
        for artifact in summary.artifacts:
            _print_artifact(console, artifact)
