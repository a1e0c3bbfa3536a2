"""The options of a training run."""

from typing import Literal

from msgspec import Struct

PaperFamily = Literal["spp-net", "faster-rcnn", "r-fcn"]
BackboneName = Literal["resnet18", "resnet50"]


class TrainingConfig(Struct, frozen=True, kw_only=True):
    """With the labels, this determines the trained weights. Resume files store it by field name."""

    family: PaperFamily | Literal["default"]
    backbone: BackboneName
    long_side: int
    """In pixels, before scale augmentation."""
    disable_offsets: bool
    steps: int
    batch_size: int
    learning_rate: float
    """AdamW's peak learning rate for a newly initialized head."""
    seed: int
    horizontal_flip: bool
