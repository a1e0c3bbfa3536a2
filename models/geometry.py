"""Maps coordinates between an image, the network's input and a feature map's cells.

Points are (x, y) and sizes are (width, height). The arithmetic accepts numbers and arrays alike.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeVar

from msgspec import Struct

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

Position = TypeVar("Position", float, "NDArray[np.float64]")


def compute_padded_size(width: int, height: int, size_divisibility: int) -> tuple[int, int]:
    """Return `width` and `height`, each rounded up to a multiple of `size_divisibility`."""
    return width + -width % size_divisibility, height + -height % size_divisibility


class ResizeTransform(Struct, frozen=True):
    """An image's size, the size that it is resized to, and that size padded on the right and at the bottom."""

    original_size: tuple[int, int]
    resized_size: tuple[int, int]
    padded_size: tuple[int, int]
    canvas_origin: tuple[int, int] = (0, 0)
    """Where the model moves the image's top left corner. Receptive fields are positions on that canvas."""

    def map_to_original(self, points: NDArray[np.float64]) -> NDArray[np.float64]:
        """Map `points` from input pixels to image pixels. The last axis holds one or more (x, y) pairs."""
        scale = self.original_size[0] / self.resized_size[0], self.original_size[1] / self.resized_size[1]
        scaled: NDArray[np.float64] = points * (scale * (points.shape[-1] // 2))
        return scaled


class KernelGeometry(Struct, frozen=True):
    """The geometry of a square convolution or pooling layer."""

    kernel: int
    stride: int = 1
    padding: int = 0
    dilation: int = 1

    def locate_tap(self, cell: Position, index: Position) -> Position:
        """Return the input position that tap `index` of output `cell` reads, along one axis, with no offset."""
        return cell * self.stride - self.padding + index * self.dilation


# Each `rename` keeps the key that manifests store.
class ReceptiveField(Struct, frozen=True, rename={"stride": "jump", "center_offset": "start"}):
    """The position of a feature map's cells in the network's input. The default describes the input itself."""

    stride: int = 1
    """Pixels between adjacent cells."""
    center_offset: float = 0.0
    """The pixel at the center of cell 0."""
    size: int = 1
    """Pixels that one cell depends on, along one axis."""

    def apply_kernels(self, *kernels: KernelGeometry) -> ReceptiveField:
        """Return the receptive field after the layers `kernels`, in order."""
        field = self
        for geometry in kernels:
            field = ReceptiveField(
                stride=field.stride * geometry.stride,
                center_offset=field.map_to_input(geometry.locate_tap(0.0, (geometry.kernel - 1) / 2)),
                size=field.size + geometry.dilation * (geometry.kernel - 1) * field.stride,
            )
        return field

    def upsample(self) -> ReceptiveField:
        """Return the receptive field after a transposed convolution with kernel 4, stride 2 and padding 1."""
        return ReceptiveField(self.stride // 2, self.center_offset - self.stride / 4, self.size + self.stride)

    def map_to_input(self, cells: Position) -> Position:
        return self.center_offset + cells * self.stride

    def map_to_cells(self, pixels: Position) -> Position:
        return (pixels - self.center_offset) / self.stride


class DeformableLayer(Struct, frozen=True, rename={"kernel_geometry": "window", "input_field": "reads"}):
    """The geometry that maps a deformable convolution's offsets to positions in the input."""

    name: str
    """Its public name, in the API and in the names of its outputs."""
    kernel_geometry: KernelGeometry
    input_field: ReceptiveField
    groups: int = 1
    """Offset groups. Each one moves the samples of its own range of input channels."""
    modulated: bool = True

    @property
    def output_field(self) -> ReceptiveField:
        return self.input_field.apply_kernels(self.kernel_geometry)

    @property
    def offset_output(self) -> str:
        return f"{self.name}.offsets"

    @property
    def modulation_output(self) -> str:
        return f"{self.name}.masks"


class AttentionGeometry(Struct, frozen=True):
    """The decoder layers and feature levels of multi-scale deformable attention."""

    layer_names: tuple[str, ...]
    """In execution order."""
    strides: tuple[int, ...]


class SppGeometry(Struct, frozen=True):
    """An SPP block, which pools a square window of each side in `kernels` around every cell of `field`."""

    field: ReceptiveField
    kernels: tuple[int, ...]
