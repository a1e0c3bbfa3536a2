"""Loads modules from another library's state dict. Errors name a weight by its key in that library."""

import re
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from deformserve.models.backbones.backbone import Backbone
from deformserve.models.backbones.resnet import BasicBlock, Bottleneck
from deformserve.models.errors import CheckpointError
from deformserve.models.layers.convs import ConvNorm, DeformConvRelu, GuidedDeformConv
from deformserve.models.layers.global_context import GlobalContextBlock


class WeightLoader:
    """A state dict that tracks which of its keys have not been loaded."""

    def __init__(self, state_dict: dict[str, Tensor]) -> None:
        self._unused_tensors = {
            key: tensor for key, tensor in state_dict.items() if not key.endswith("num_batches_tracked")
        }

    def __contains__(self, key: str) -> bool:
        return key in self._unused_tensors

    def add_tensor(self, key: str, tensor: Tensor) -> None:
        self._unused_tensors[key] = tensor

    def rename_keys(self, renames: Mapping[str, str]) -> None:
        """Apply each regular expression in `renames`, in order, to every key."""
        for pattern, replacement in renames.items():
            self._unused_tensors = {
                re.sub(pattern, replacement, key): tensor for key, tensor in self._unused_tensors.items()
            }

    def discard_keys(self, *prefixes: str) -> bool:
        """Remove the keys that start with any of `prefixes`, and return whether there were any."""
        keys = [key for key in self._unused_tensors if key.startswith(prefixes)]
        for key in keys:
            del self._unused_tensors[key]
        return bool(keys)

    def pop_tensor(self, key: str, expected_shape: Sequence[int]) -> Tensor:
        """Remove the tensor `key`, and return it in float64.

        Raises:
            CheckpointError: if it is missing, does not have `expected_shape`, or is not finite.
        """
        if (tensor := self._unused_tensors.pop(key, None)) is None:
            raise CheckpointError(f"the weight {key} is missing")
        if tensor.shape != tuple(expected_shape):
            raise CheckpointError(f"the weight {key} has shape {list(tensor.shape)}, expected {list(expected_shape)}")
        if not tensor.isfinite().all():
            raise CheckpointError(f"the weight {key} is not finite, so its training diverged")
        return tensor.double()

    def load_module(self, module: nn.Module, prefix: str) -> None:
        """Load each parameter of `module` from the key `<prefix>.<parameter name>`."""
        for name, parameter in module.named_parameters():
            parameter.data.copy_(self.pop_tensor(f"{prefix}.{name}", parameter.shape))

    def load_conv(
        self,
        conv: nn.Module,
        prefix: str,
        norm_prefix: str = "",
        epsilon: float | None = None,
        load_offsets: bool = True,
    ) -> Tensor:
        """Load `conv` from the keys under `prefix`, and its norm from those under `norm_prefix`.

        Args:
            epsilon: if set, the norm is a batch norm with this `eps`, and is folded into `conv`.
            load_offsets: whether to load the layer that predicts a deformable convolution's offsets.

        Returns:
            The bias, which `conv` itself may lack.
        """
        assert isinstance(conv, nn.Conv2d | nn.ConvTranspose2d)
        weight, bias = self.pop_tensor(f"{prefix}.weight", conv.weight.shape), torch.zeros(conv.out_channels)
        group_norm = conv.norm if isinstance(conv, ConvNorm) else None
        is_bias_optional = epsilon is not None or group_norm is not None or isinstance(conv, GuidedDeformConv)
        if f"{prefix}.bias" in self or not is_bias_optional:
            bias = self.pop_tensor(f"{prefix}.bias", bias.shape)
        if group_norm is not None:
            self.load_module(group_norm, norm_prefix)
        elif epsilon is not None:
            gamma, beta, mean, variance = (
                self.pop_tensor(f"{norm_prefix}.{name}", bias.shape)
                for name in ("weight", "bias", "running_mean", "running_var")
            )
            scale = gamma / (variance + epsilon).sqrt()
            weight = weight * (scale.view(1, -1, 1, 1) if conv.transposed else scale.view(-1, 1, 1, 1))
            bias = beta + (bias - mean) * scale
        conv.weight.data.copy_(weight)
        if conv.bias is not None:
            conv.bias.data.copy_(bias)
        if load_offsets and isinstance(conv, DeformConvRelu):
            self.load_module(conv.offset, f"{prefix}.conv_offset")
        return bias

    def check_unexpected_keys(self) -> None:
        """Raise `CheckpointError` if a key has been neither loaded nor discarded."""
        if len(keys := list(self._unused_tensors)) == 1:
            raise CheckpointError(f"checkpoint has the unexpected state_dict key {keys[0]!r}")
        if keys:
            raise CheckpointError(f"checkpoint has {len(keys)} unexpected state_dict keys; the first is {keys[0]!r}")


def _load_context_block(block: GlobalContextBlock, weights: WeightLoader, prefix: str) -> None:
    weights.load_module(block.attention, f"{prefix}.conv_mask")
    # mmcv's layers act on 1 x 1 feature maps.
    for name, parameter in block.transform.named_parameters():
        shape = parameter.shape if name in ("0.bias", "3.bias") else (*parameter.shape, 1, 1)
        parameter.copy_(weights.pop_tensor(f"{prefix}.channel_add_conv.{name}", shape).view(parameter.shape))


@torch.no_grad()
def load_resnet_weights(
    backbone: Backbone, weights: WeightLoader, prefix: str, epsilon: float | None = 1e-5, load_offsets: bool = True
) -> None:
    """Load the ResNet `backbone` from torchvision's keys, which timm and MMDetection also use.

    Args:
        prefix: the start of every key, including any final dot.
        epsilon: the `eps` of the batch norms, which are folded in, or None for group norms.
        load_offsets: whether to load the layers that predict sampling offsets. If false, they are not overwritten.
    """
    norm = "gn" if epsilon is None else "bn"
    weights.load_conv(backbone.stem, f"{prefix}conv1", f"{prefix}{norm}1", epsilon)
    for stage_number, blocks in enumerate(backbone.stages, 1):
        for block_index, block in enumerate(blocks.children()):
            assert isinstance(block, BasicBlock | Bottleneck)
            name = f"{prefix}layer{stage_number}.{block_index}"
            for number in (1, 2, 3) if isinstance(block, Bottleneck) else (1, 2):
                conv = block.get_submodule(f"conv{number}")
                weights.load_conv(conv, f"{name}.conv{number}", f"{name}.{norm}{number}", epsilon, load_offsets)
            if isinstance(block.shortcut, nn.Conv2d):
                bias = weights.load_conv(block.shortcut, f"{name}.downsample.0", f"{name}.downsample.1", epsilon)
                if block.shortcut.bias is None:
                    block.last_conv.bias.add_(bias)
            if isinstance(block, Bottleneck) and block.context_block is not None:
                _load_context_block(block.context_block, weights, f"{name}.context_block")
