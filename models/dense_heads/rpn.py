"""The region proposal network (Ren et al. 2015), on one feature map or on a pyramid."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from deformserve.models.boxes import clip, flatten_predictions, sample_raw_predictions, select_topk_padded, take
from deformserve.models.layers.anchors import AnchorGenerator
from deformserve.models.layers.box_coder import BoxCoder
from deformserve.models.layers.convs import ConvRelu
from deformserve.models.layers.nms_postprocessor import NmsPostprocessor
from deformserve.models.necks.build import FeatureInfo
from deformserve.models.spec import RpnSpec


class RpnPredictions(NamedTuple):
    """The predictions for one pyramid level."""

    anchors: Tensor
    """[M, 4]."""
    logits: Tensor
    """[N, M, 1]."""
    deltas: Tensor
    """[N, M, 4]."""


class RpnHead(nn.Module):
    def __init__(self, spec: RpnSpec, features: FeatureInfo) -> None:
        super().__init__()
        self.strides, self.pre_nms_topk = features.strides, spec.pre_nms_topk
        self.anchor_generator, self.box_coder = AnchorGenerator(spec.anchors), BoxCoder(spec.box_coder)
        self.nms = NmsPostprocessor(spec.nms)
        self.conv = ConvRelu(features.channels, spec.width, 3)
        self.cls_score = nn.Conv2d(spec.width, self.anchor_generator.anchors_per_cell, 1)
        self.bbox_pred = nn.Conv2d(spec.width, 4 * self.anchor_generator.anchors_per_cell, 1)

    def predict_objectness_and_deltas(self, feature_maps: list[Tensor]) -> list[RpnPredictions]:
        predictions: list[RpnPredictions] = []
        for level, stride in enumerate(self.strides):
            x = self.conv(feature_maps[level])
            anchors = self.anchor_generator(x, stride)
            logits, deltas = flatten_predictions(self.cls_score(x), 1), flatten_predictions(self.bbox_pred(x), 4)
            predictions.append(RpnPredictions(anchors, logits, deltas))
        return predictions

    def select_proposals(self, predictions: list[RpnPredictions], image_bounds: Tensor) -> tuple[Tensor, Tensor]:
        """Return proposals [N, R, 4] and the mask [N, R] of those that are valid. NMS applies within each level."""
        boxes, scores, levels = [], [], []
        for level, prediction in enumerate(predictions):
            logits, indices = select_topk_padded(prediction.logits.flatten(1), self.pre_nms_topk)
            boxes.append(self.box_coder(prediction.anchors[indices], take(prediction.deltas, indices)))
            scores.append(logits)
            levels.append(torch.full_like(indices, level))
        candidates = clip(torch.cat(boxes, 1), image_bounds)
        kept_indices, valid_mask = self.nms(candidates, torch.cat(scores, 1), torch.cat(levels, 1))
        return take(candidates, kept_indices), valid_mask

    def forward(self, feature_maps: list[Tensor], image_bounds: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the results of `select_proposals`, and a sample [N, W] of the raw predictions."""
        predictions = self.predict_objectness_and_deltas(feature_maps)
        proposals, valid_mask = self.select_proposals(predictions, image_bounds)
        samples: list[Tensor] = []
        for level in predictions:
            # Sampling first avoids a concatenation of every anchor's predictions.
            logits, deltas = sample_raw_predictions(level.logits), sample_raw_predictions(level.deltas)
            samples.append(torch.cat([logits[:, :, None], torch.unflatten(deltas, 1, (-1, 4))], 2).flatten(1))
        return proposals, valid_mask, torch.cat(samples, 1)

    def list_quantized_layers(self) -> list[nn.Module]:
        return [self.conv]
