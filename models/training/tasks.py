"""The initial detector, the dataset and the loss for each trainable family."""

from functools import partial
from typing import NamedTuple

import torch

from deformserve.models.data.annotations import normalize_category_name
from deformserve.models.data.validation import ValidatedLabels
from deformserve.models.detector import Detector
from deformserve.models.errors import DeformserveError
from deformserve.models.spec import InputSpec
from deformserve.models.training.config import PaperFamily, TrainingConfig
from deformserve.models.training.dataset import DetectionDataset
from deformserve.models.training.initialization import (
    build_paper_spec,
    initialize_default_head,
    initialize_from_pretrained,
)
from deformserve.models.training.losses import compute_refinement_loss, compute_two_stage_loss
from deformserve.models.training.trainer import LossFunction

# The default detector's head is already trained, and the learning rate for a new head would degrade it.
_FINE_TUNING_LR_SCALE = 0.1


class TrainingTask(NamedTuple):
    detector: Detector
    dataset: DetectionDataset
    compute_loss: LossFunction
    lr_scale: float


def _build_two_stage_task(
    family: PaperFamily, config: TrainingConfig, labels: ValidatedLabels, max_pixels: int
) -> TrainingTask:
    label_by_category_id = {category.id: label for label, category in enumerate(labels.categories)}
    dataset = DetectionDataset(labels, label_by_category_id, max_pixels=max_pixels)
    label_names, input_spec = [category.name for category in labels.categories], InputSpec(config.long_side)
    box_sizes = dataset.compute_box_sizes(input_spec)
    spec = build_paper_spec(family, config.backbone, label_names, input_spec, box_sizes, config.disable_offsets)
    return TrainingTask(initialize_from_pretrained(spec, config.backbone), dataset, compute_two_stage_loss, 1.0)


def _build_refinement_task(config: TrainingConfig, labels: ValidatedLabels, max_pixels: int) -> TrainingTask:
    detector = initialize_default_head(config.long_side, config.disable_offsets)
    label_by_name = {normalize_category_name(name): label for label, name in enumerate(detector.spec.labels)}
    used_ids = {labeled_object.category_id for labeled_object in labels.objects}
    used_names = {category.id: category.name for category in labels.categories if category.id in used_ids}
    if unknown_names := [name for name in used_names.values() if normalize_category_name(name) not in label_by_name]:
        raise DeformserveError(
            "the default detector's head refines only boxes of COCO's classes, which do not include:"
            f" {', '.join(unknown_names)}. To learn new classes, train faster-rcnn, r-fcn or spp-net"
        )
    label_by_category_id = {
        category_id: label_by_name[normalize_category_name(name)] for category_id, name in used_names.items()
    }
    dataset = DetectionDataset(labels, label_by_category_id, max_pixels=max_pixels)
    compute_loss = partial(compute_refinement_loss, annotated_labels=label_by_category_id.values())
    return TrainingTask(detector, dataset, compute_loss, _FINE_TUNING_LR_SCALE)


def build_training_task(config: TrainingConfig, labels: ValidatedLabels, max_pixels: int) -> TrainingTask:
    """Return the task for `config.family`, with the detector initialized from `config.seed`."""
    torch.manual_seed(config.seed)
    if config.family == "default":
        return _build_refinement_task(config, labels, max_pixels)
    return _build_two_stage_task(config.family, config, labels, max_pixels)
