"""The MLPs of pyramid levels on each backend, against `nn.Sequential`."""

import pytest
import torch

from deformserve.models.layers.mlp import build_mlp
from deformserve.models.ops import level_mlps
from tests.support.operators import assert_close, export_to_onnx

LEVEL_COUNT = 3


@pytest.fixture
def mlps():
    return torch.nn.ModuleList(build_mlp([6, 5, 4, 2]) for _ in range(LEVEL_COUNT))


def run_each_region(mlps, features, levels):
    rows = zip(features.flatten(0, 1), levels.flatten().clamp(0, LEVEL_COUNT - 1), strict=True)
    return torch.stack([mlps[level](row) for row, level in rows]).unflatten(0, levels.shape)


@pytest.mark.parametrize("backend", ["cpu", "cuda kernel", "onnx"])
def test_run_level_mlps_runs_each_region_through_its_own_level(backend, mlps):
    parameters = list(mlps.requires_grad_(False).parameters())
    operator = level_mlps._run_without_synchronization if backend == "cuda kernel" else level_mlps.run_level_mlps

    def run_mlps(features, levels, *parameters):
        return operator(features, levels, list(parameters), LEVEL_COUNT)

    if backend == "onnx":
        example_inputs = torch.randn(2, 4, 6), torch.zeros(2, 4, dtype=torch.int64), *parameters
        run_mlps = export_to_onnx(run_mlps, example_inputs, [[0, 1], [0, 1], *[[]] * len(parameters)])
    for levels in (torch.randint(-1, LEVEL_COUNT + 1, (3, 7)), torch.tensor([[1]]), torch.tensor([[2, 0], [0, 0]])):
        features = torch.randn(*levels.shape, 6)
        assert_close(run_mlps(features, levels, *parameters), run_each_region(mlps, features, levels))


@pytest.mark.parametrize("use_autocast", [False, True])
def test_run_level_mlps_has_the_gradients_of_its_layers(mlps, use_autocast):
    features = torch.randn(2, 9, 6, dtype=torch.bfloat16 if use_autocast else torch.float32, requires_grad=True)
    levels, parameters = torch.arange(18).view(2, 9) % LEVEL_COUNT, list(mlps.parameters())
    with torch.autocast("cpu", enabled=use_autocast):
        outputs = (
            level_mlps.run_level_mlps(features, levels, parameters, LEVEL_COUNT),
            run_each_region(mlps, features, levels),
        )
    gradients = [torch.autograd.grad(output.square().sum(), [features, *parameters]) for output in outputs]
    for actual, expected in zip(*gradients, strict=True):
        assert_close(actual.to(features.dtype), expected)


@pytest.mark.parametrize(("levels_shape", "parameter_count", "message"), [((2, 3), 18, "levels"), ((2, 4), 16, "bias")])
def test_run_level_mlps_rejects_mismatched_arguments(mlps, levels_shape, parameter_count, message):
    levels, parameters = torch.zeros(levels_shape, dtype=torch.int64), list(mlps.parameters())[:parameter_count]
    with pytest.raises(ValueError, match=message):
        level_mlps.run_level_mlps(torch.randn(2, 4, 6), levels, parameters, LEVEL_COUNT)
