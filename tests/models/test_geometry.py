import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from deformserve.models.backbones.resnet import ResNet
from deformserve.models.geometry import KernelGeometry, ReceptiveField
from deformserve.models.spec import InputSpec, ResNetSpec

KERNEL_GEOMETRIES = st.builds(
    KernelGeometry, st.integers(1, 5), st.integers(1, 3), st.integers(0, 3), st.integers(1, 3)
)


@given(st.lists(KERNEL_GEOMETRIES, min_size=1, max_size=4))
def test_receptive_field_matches_the_pixels_with_nonzero_gradient(layers):
    x = pixels = torch.ones(1, 1, 4000, requires_grad=True)
    for layer in layers:
        x = F.conv1d(x, torch.ones(1, 1, layer.kernel), None, layer.stride, layer.padding, layer.dilation)
    cell = x.shape[2] // 2
    pixel_indices = torch.autograd.grad(x[0, 0, cell], pixels)[0].flatten().nonzero()
    field = ReceptiveField().apply_kernels(*layers)
    assert field.size == pixel_indices.max() - pixel_indices.min() + 1
    assert field.map_to_input(cell) == (pixel_indices.max() + pixel_indices.min()) / 2
    assert field.map_to_cells(field.map_to_input(cell)) == cell


def test_resnet_receptive_fields_center_cell_zero_on_pixel_zero():
    fields = ResNet(ResNetSpec(width=4)).receptive_fields
    assert [(field.stride, field.center_offset) for field in fields] == [(4, 0), (8, 0), (16, 0), (32, 0)]


@given(st.integers(1, 20000), st.integers(1, 20000))
def test_compute_resize_scales_pads_and_maps_corners_back_to_the_original(width, height):
    transform = InputSpec().compute_resize(width, height)
    assert max(transform.resized_size) == 640
    assert all(
        padded % 32 == 0 and 0 <= padded - resized < 32
        for padded, resized in zip(transform.padded_size, transform.resized_size, strict=True)
    )
    corners = transform.map_to_original(np.array([0.0, 0.0, *transform.resized_size]))
    np.testing.assert_allclose(corners, [0, 0, width, height])
