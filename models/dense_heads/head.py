"""The base class of the heads in which every cell of a feature pyramid predicts a detection."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from deformserve.models.boxes import clip, flatten_predictions, sample_raw_predictions, select_topk_padded, take
from deformserve.models.geometry import DeformableLayer
from deformserve.models.layers.convs import list_plain_convs
from deformserve.models.layers.nms_postprocessor import NmsPostprocessor
from deformserve.models.layers.shared_layers import add_level_outputs
from deformserve.models.necks.build import FeatureInfo
from deformserve.models.spec import NmsSpec


class LevelPredictions(NamedTuple):
    """The predictions of one level, each fp32 [N, channels, H, W]. Positions are in input pixels."""

    confidences: Tensor
    """One channel for each class, from 0 to 1."""
    boxes: Tensor
    """x1, y1, x2 and y2."""
    raw_maps: list[Tensor]
    """The outputs of the last layers, which the parity check compares."""
    score_factors: Tensor | None = None
    """One channel, such as centerness. It multiplies a confidence after the score threshold."""
    points: Tensor | None = None
    """(x, y) pairs: the points that determine the box."""


def compute_cell_grid(feature_map: Tensor) -> Tensor:
    """Return fp32 [1, 2, H, W]: the column and the row of each cell of `feature_map` [N, C, H, W]."""
    _, _, rows, columns = feature_map.shape
    x = torch.arange(columns, device=feature_map.device).float()[None].expand(rows, -1)
    y = torch.arange(rows, device=feature_map.device).float()[:, None].expand(-1, columns)
    return torch.stack([x, y])[None]


def convert_distances_to_boxes(centers: Tensor, distances: Tensor) -> Tensor:
    """Return boxes [N, 4, H, W] from `centers` [1, 2, H, W] and `distances` to the left, top, right and bottom."""
    return torch.cat([centers - distances[:, :2], centers + distances[:, 2:]], 1)


def map_points_to_input(points: Tensor, stride: int) -> Tensor:
    """Map (x, y) `points` [N, 2 * P, H, W], in cells and relative to their own cell, to input pixels."""
    return (points + compute_cell_grid(points).repeat(1, points.shape[1] // 2, 1, 1)) * stride


def _gather_cells(predictions: Tensor, cells: Tensor) -> Tensor:
    """Return [N, K, channels] from `predictions` [N, channels, H, W], at the flat indices `cells` [N, K]."""
    return take(flatten_predictions(predictions, predictions.shape[1]), cells)


class PyramidHead(nn.Module):
    """A subclass implements `predict_level` if the levels share its layers, and otherwise `predict_levels`."""

    def __init__(self, features: FeatureInfo, class_count: int, pre_nms_topk: int, nms: NmsSpec) -> None:
        super().__init__()
        self.strides, self.class_count, self.pre_nms_topk = features.strides, class_count, pre_nms_topk
        self.nms = NmsPostprocessor(nms)
        self.has_box_points, self.clips_boxes = False, True
        # In pixels, from the right and bottom edges.
        self.clip_inset = 0

    def predict_level(self, x: Tensor, level: int, outputs: dict[str, Tensor]) -> LevelPredictions:
        """Predict from the feature map `x`, and add the offsets of the layers in `list_branches` to `outputs`."""
        raise NotImplementedError

    def predict_levels(self, feature_maps: list[Tensor], outputs: dict[str, Tensor]) -> list[LevelPredictions]:
        predictions: list[LevelPredictions] = []
        for level, x in enumerate(feature_maps):
            level_outputs: dict[str, Tensor] = {}
            predictions.append(self.predict_level(x, level, level_outputs))
            add_level_outputs(outputs, level_outputs, "head", level)
        return predictions

    def select_candidates(self, confidences: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the confidences, cells and labels, each [N, K], that NMS gets from one level's `confidences`."""
        flat_confidences = flatten_predictions(confidences, self.class_count).flatten(1)
        top_confidences, flat_indices = select_topk_padded(flat_confidences, self.pre_nms_topk)
        cells = flat_indices // self.class_count
        return top_confidences, cells, flat_indices - cells * self.class_count

    def clip_boxes(self, boxes: Tensor, confidences: Tensor, image_bounds: Tensor) -> Tensor:
        clipped = clip(boxes, image_bounds - self.clip_inset)
        if self.clips_boxes:
            return clipped
        # A background cell's box can be huge, and ONNX's NMS loses precision in proportion to the largest coordinate.
        return torch.where(confidences[:, :, None] > self.nms.score_threshold, boxes, clipped)

    def forward(self, feature_maps: list[Tensor], image_bounds: Tensor, outputs: dict[str, Tensor]) -> Tensor:
        """Add the detections with their levels, units, points and offsets to `outputs`.

        Returns:
            A sample [N, W] of the raw predictions.
        """
        boxes, scores, labels, confidences, levels, units, points, samples = [], [], [], [], [], [], [], []
        for level, prediction in enumerate(self.predict_levels(feature_maps, outputs)):
            level_confidences, cells, level_labels = self.select_candidates(prediction.confidences)
            level_scores, score_factors, level_points = level_confidences, prediction.score_factors, prediction.points
            if score_factors is not None:
                level_scores = level_scores * _gather_cells(score_factors, cells)[:, :, 0]
                level_scores = level_scores.masked_fill(level_confidences == -math.inf, -math.inf)
            if level_points is not None:
                points.append(_gather_cells(level_points, cells))
            boxes.append(_gather_cells(prediction.boxes, cells))
            scores.append(level_scores)
            labels.append(level_labels)
            confidences.append(level_confidences)
            levels.append(torch.full_like(cells, level))
            units.append(flatten_predictions(compute_cell_grid(prediction.boxes) * self.strides[level], 2)[0][cells])
            for raw_map in prediction.raw_maps:
                samples.append(sample_raw_predictions(flatten_predictions(raw_map, raw_map.shape[1])))
        all_confidences = torch.cat(confidences, 1)
        all_boxes = self.clip_boxes(torch.cat(boxes, 1), all_confidences, image_bounds)
        detections, indices = self.nms.select_detections(
            all_boxes, torch.cat(scores, 1), torch.cat(labels, 1), all_confidences
        )
        outputs.update(detections)
        outputs["levels"], outputs["units"] = take(torch.cat(levels, 1), indices), take(torch.cat(units, 1), indices)
        if len(points) > 0:
            outputs["box_points"] = torch.unflatten(take(torch.cat(points, 1), indices), 2, (-1, 2))
        return torch.cat(samples, 1)

    def list_branches(self) -> list[list[DeformableLayer]]:
        """Return the deformable layers, as the `branches` of `LayerGraph.add_shared_layers`."""
        return []

    def list_quantized_layers(self) -> list[nn.Module]:
        return list_plain_convs(self)
