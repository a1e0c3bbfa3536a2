"""Names and links the deformable layers that the levels of a feature pyramid share. Each level has its own offsets."""

from collections.abc import Sequence

from msgspec.structs import replace
from torch import Tensor

from deformserve.models.geometry import DeformableLayer, ReceptiveField


def add_level_outputs(outputs: dict[str, Tensor], level_outputs: dict[str, Tensor], prefix: str, level: int) -> None:
    """Add `level_outputs` to `outputs`, with the names that `LayerGraph.add_shared_layers` gives their layers."""
    for name, tensor in level_outputs.items():
        outputs[prefix + ".levels." + str(level) + "." + name] = tensor


class LayerGraph:
    """Builds the `layers`, `predecessors` and `trace_starts` of an output schema."""

    def __init__(
        self, layers: Sequence[DeformableLayer], trace_starts: Sequence[int], fields: Sequence[ReceptiveField]
    ) -> None:
        """Start from a backbone's `layers`. `fields` has each level's receptive field, as has any `trace_starts`."""
        self.layers, self._fields = list(layers), fields
        self.trace_starts = list(trace_starts) or [len(layers) - 1] * len(fields)
        self.predecessors = list(range(-1, len(layers) - 1))

    def add_shared_layers(self, prefix: str, branches: Sequence[Sequence[DeformableLayer]]) -> None:
        """Add parallel `branches` of consecutive layers to every level. Traces then start from the last branch."""
        # The finest level is last, because requests default to the last layer.
        for level, field in reversed(list(enumerate(self._fields))):
            branch_start = self.trace_starts[level]
            for branch in branches:
                predecessor = branch_start
                for layer in branch:
                    self.predecessors.append(predecessor)
                    self.trace_starts[level] = predecessor = len(self.layers)
                    self.layers.append(replace(layer, name=f"{prefix}.levels.{level}.{layer.name}", input_field=field))
