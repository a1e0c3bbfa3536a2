"""Pixel normalization, a detector's first step."""

import torch
from torch import Tensor, nn

from deformserve.models.boxes import take
from deformserve.models.spec import CanvasSpec, InputSpec


def _compute_masks(height: int, width: int, sizes: Tensor) -> tuple[Tensor, Tensor]:
    """Return fp32 masks [N, height] and [N, width] of the rows and the columns within `sizes` [N, 2]."""
    row_mask = torch.arange(height, device=sizes.device) < sizes[:, :1]
    return row_mask.float(), (torch.arange(width, device=sizes.device) < sizes[:, 1:]).float()


def _shift_rows(rows: Tensor, shifts: Tensor) -> Tensor:
    """Move each image of `rows` [N, M, ...] forward by its entry of `shifts` [N, 1], with wraparound."""
    indices = torch.arange(rows.shape[1], device=rows.device) - shifts
    return take(rows, torch.where(indices < 0, indices + rows.shape[1], indices))


class Canvas(nn.Module):
    """Applies a `CanvasSpec` to normalized images. Every size is [N, 2] as height and width."""

    fill: Tensor
    min_size: Tensor

    def __init__(self, spec: CanvasSpec, normalized_fill: Tensor) -> None:
        super().__init__()
        self.square, self.margin, self.size_divisor = spec.square, spec.margin, spec.size_divisor
        self.centered, self.bounds_boxes = spec.centered, spec.bounds_boxes
        self.register_buffer("fill", normalized_fill, persistent=False)
        self.register_buffer("min_size", torch.tensor(spec.min_size[::-1]), persistent=False)

    def compute_sizes(self, image_sizes: Tensor) -> Tensor:
        sizes = torch.maximum(image_sizes + self.margin, self.min_size)
        if self.square:
            sizes = torch.maximum(sizes, sizes.flip(1))
        return (sizes + self.size_divisor - 1) // self.size_divisor * self.size_divisor

    def compute_origins(self, image_sizes: Tensor) -> Tensor:
        """Return the position of each image on its canvas."""
        return self.compute_sizes(image_sizes) // 2 - image_sizes // 2 if self.centered else image_sizes * 0

    def forward(self, rows: Tensor, image_sizes: Tensor, width: int) -> Tensor:
        """Return the canvases [N, H, width * 3]. `rows` has that shape: each image minus `fill`, and zero padding."""
        if self.centered:
            origins = self.compute_origins(image_sizes)
            columns = torch.unflatten(_shift_rows(rows, origins[:, :1]), 2, (width, 3)).transpose(1, 2)
            rows = _shift_rows(columns, origins[:, 1:]).transpose(1, 2).flatten(2)
        row_mask, column_mask = _compute_masks(rows.shape[1], width, self.compute_sizes(image_sizes))
        return rows + (column_mask[:, :, None] * self.fill).flatten(1)[:, None] * row_mask[:, :, None]


class Normalise(nn.Module):
    mean: Tensor
    scale: Tensor

    def __init__(self, spec: InputSpec) -> None:
        super().__init__()
        mean, scale = 255 * torch.tensor(spec.mean), 1 / (255 * torch.tensor(spec.std))
        self.canvas: Canvas | None = None
        if spec.canvas is not None:
            # The fill is subtracted from the image, and then added to the whole canvas.
            fill = torch.tensor(spec.canvas.fill, dtype=torch.float32)
            self.canvas, mean = Canvas(spec.canvas, (fill - mean) * scale), fill
        self.register_buffer("mean", mean, persistent=False)
        self.register_buffer("scale", scale, persistent=False)

    def forward(self, pixels: Tensor, sizes: Tensor) -> Tensor:
        """Normalize RGB uint8 `pixels` [N, H, W, 3], whose images have the heights and widths `sizes` [N, 2].

        Returns:
            fp32 [N, 3, H, W], channels last. It is zero outside each image or canvas, whatever the padding held.
        """
        _, height, width, _ = pixels.shape
        row_mask, column_mask = _compute_masks(height, width, sizes)
        # Whole rows at a time: runtimes broadcast slowly over an axis of three.
        row_scale = (column_mask[:, :, None] * self.scale).flatten(1)
        rows = (pixels.flatten(2) - self.mean.repeat(width)) * row_scale[:, None] * row_mask[:, :, None]
        if self.canvas is not None:
            rows = self.canvas(rows, sizes, width)
        return torch.unflatten(rows, 2, (width, 3)).permute(0, 3, 1, 2)

    def compute_bounds(self, sizes: Tensor) -> Tensor:
        """Return the bounds of boxes, fp32 [N, 1, 4] as width, height, width, height."""
        if self.canvas is not None:  # noqa: SIM102 - TorchScript compiles the body only if this is a separate test.
            if self.canvas.bounds_boxes:
                sizes = self.canvas.compute_sizes(sizes)
        return sizes.flip(1).repeat(1, 2).float()[:, None]

    def map_from_canvas(self, boxes: Tensor, sizes: Tensor) -> Tensor:
        """Map `boxes` [N, K, 4] from the canvas to input pixels."""
        if self.canvas is not None:
            boxes = boxes - self.canvas.compute_origins(sizes).flip(1).repeat(1, 2)[:, None]
        return boxes
