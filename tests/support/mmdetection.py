"""A small two-stage detector with MMDetection's config and weight names, computed on torchvision's operators.

It is the oracle for what no real checkpoint covers, and at full size it is a benchmark's baseline.
"""

import copy
import math
import operator
from functools import reduce
from itertools import pairwise, product

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torchvision import ops

from deformserve.export.reference_cases import create_batch


def build_config(
    width=4, depth=50, channels=8, hidden_width=16, class_count=3, roi_layer_type="RoIAlign", scale=(160, 96),
    proposal_count=50, **backbone_options,
):  # fmt: skip
    """Return the 3.x config of a Faster R-CNN with an FPN. From `depth` 50, its last three stages are deformable."""
    box_coder = {"type": "DeltaXYWHBBoxCoder", "target_stds": [0.1, 0.1, 0.2, 0.2]}
    roi_layer = {"type": roi_layer_type, "output_size": 7}
    if roi_layer_type != "RoIAlign":
        roi_layer["deform_fc_channels"] = hidden_width
    dcn_options = {"dcn": {"type": "DCN"}, "stage_with_dcn": (False, True, True, True)} if depth >= 50 else {}
    model = {
        "type": "FasterRCNN",
        "data_preprocessor": {
            "type": "DetDataPreprocessor", "mean": [120, 110, 100], "std": [60, 55, 50], "bgr_to_rgb": True,
            "pad_size_divisor": 32,
        },
        "backbone": {"type": "ResNet", "depth": depth, "base_channels": width} | dcn_options | backbone_options,
        "neck": {
            "type": "FPN", "in_channels": [(4 if depth >= 50 else 1) * width << stage for stage in range(4)],
            "out_channels": channels, "num_outs": 5,
        },
        "rpn_head": {
            "type": "RPNHead", "in_channels": channels, "feat_channels": channels,
            "anchor_generator": {
                "type": "AnchorGenerator", "scales": [8], "ratios": [0.5, 1.0, 2.0], "strides": [4, 8, 16, 32, 64],
            },
        },
        "roi_head": {
            "type": "StandardRoIHead",
            "bbox_roi_extractor": {
                "type": "SingleRoIExtractor", "roi_layer": roi_layer, "out_channels": channels,
                "featmap_strides": [4, 8, 16, 32], "finest_scale": 56 if max(scale) > 500 else 14,
            },
            "bbox_head": {
                "type": "Shared2FCBBoxHead", "in_channels": channels, "fc_out_channels": hidden_width,
                "num_classes": class_count, "bbox_coder": box_coder,
            },
        },
        "test_cfg": {
            "rpn": {"nms_pre": proposal_count, "max_per_img": proposal_count,
                    "nms": {"type": "nms", "iou_threshold": 0.7}},
            "rcnn": {"score_thr": 0.05, "nms": {"type": "nms", "iou_threshold": 0.5},
                     "max_per_img": proposal_count // 10},
        },
    }  # fmt: skip
    pipeline = [{"type": "LoadImageFromFile"}, {"type": "Resize", "scale": scale, "keep_ratio": True}]
    return {"model": model, "test_dataloader": {"dataset": {"type": "CocoDataset", "pipeline": pipeline}}}


def format_config(config):
    return "".join(f"{name} = {value!r}\n" for name, value in config.items())


def copy_config_with(config, key_path, value):
    """Return a copy of `config` with `value` at the dotted `key_path`, in which a number is a list index."""
    config = copy.deepcopy(config)
    *parent_keys, last_key = [int(key) if key.isdigit() else key for key in key_path.split(".")]
    reduce(operator.getitem, parent_keys, config)[last_key] = value
    return config


def _build_module_dict(**modules):
    return nn.ModuleDict(modules)


class _DeformConvPack(ops.DeformConv2d):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.conv_offset = nn.Conv2d(self.in_channels, 18, 3, self.stride, self.padding, self.dilation)

    def forward(self, x):
        return super().forward(x, self.conv_offset(x))


class _ResidualBlock(nn.Module):
    def __init__(self, in_channels, width, stride, dilation, depth, is_deformable):
        super().__init__()
        out_channels = 4 * width if depth >= 50 else width
        geometry = 3, stride, dilation, dilation
        convs = [nn.Conv2d(in_channels, width, *geometry, bias=False), nn.Conv2d(width, width, 3, 1, 1, bias=False)]
        if depth >= 50:
            conv2 = (_DeformConvPack if is_deformable else nn.Conv2d)(width, width, *geometry, bias=False)
            convs = [nn.Conv2d(in_channels, width, 1, bias=False), conv2, nn.Conv2d(width, out_channels, 1, bias=False)]
        self.conv_norm_pairs = [(conv, nn.BatchNorm2d(conv.out_channels)) for conv in convs]
        for number, (conv, norm) in enumerate(self.conv_norm_pairs, 1):
            self.add_module(f"conv{number}", conv)
            self.add_module(f"bn{number}", norm)
        self.downsample = nn.Sequential()
        if stride > 1 or in_channels != out_channels:
            self.downsample.extend(
                [nn.Conv2d(in_channels, out_channels, 1, stride, bias=False), nn.BatchNorm2d(out_channels)]
            )

    def forward(self, x):
        residual = x
        for conv, norm in self.conv_norm_pairs[:-1]:
            residual = norm(conv(residual)).relu_()
        conv, norm = self.conv_norm_pairs[-1]
        return (norm(conv(residual)) + self.downsample(x)).relu_()


def _decode_boxes(boxes, deltas, image_size):
    cx, cy, w, h = ops.box_convert(boxes, "xyxy", "cxcywh").unbind(-1)
    dx, dy, (dw, dh) = deltas[..., 0], deltas[..., 1], deltas[..., 2:].clamp(-math.log(62.5), math.log(62.5)).unbind(-1)
    decoded = torch.stack([cx + dx * w, cy + dy * h, w * dw.exp(), h * dh.exp()], -1)
    return ops.clip_boxes_to_image(ops.box_convert(decoded, "cxcywh", "xyxy"), image_size)


def _build_mlp(*widths):
    return nn.Sequential(*[layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())][:-1])


class FasterRcnn(nn.Module):
    """The model of `config`, from `build_config`, with random weights."""

    def __init__(self, config, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.model_config = model = config["model"]
        depth, width = model["backbone"]["depth"], model["backbone"]["base_channels"]
        channels, head = model["neck"]["out_channels"], model["roi_head"]["bbox_head"]
        stage_channels = [width, *model["neck"]["in_channels"]]
        hidden_width, class_count = head["fc_out_channels"], head["num_classes"]
        self.backbone = _build_module_dict(conv1=nn.Conv2d(3, width, 7, 2, 3, bias=False), bn1=nn.BatchNorm2d(width))
        for stage, block_count in enumerate({18: (2, 2, 2, 2), 50: (3, 4, 6, 3), 101: (3, 4, 23, 3)}[depth]):
            dilation = model["backbone"].get("dilations", [1] * 4)[stage]
            has_fallback = stage == 1 and model["backbone"].get("dcn", {}).get("fallback_on_stride")
            stride, planes = 2 if stage else 1, width << stage
            blocks = [
                _ResidualBlock(stage_channels[stage], planes, stride, dilation, depth, stage > 0 and not has_fallback)
            ]
            blocks += [
                _ResidualBlock(stage_channels[stage + 1], planes, 1, dilation, depth, stage > 0)
                for _ in range(block_count - 1)
            ]
            self.backbone[f"layer{stage + 1}"] = nn.Sequential(*blocks)
        self.neck = _build_module_dict(
            lateral_convs=nn.ModuleList(
                _build_module_dict(conv=nn.Conv2d(in_channels, channels, 1)) for in_channels in stage_channels[1:]
            ),
            fpn_convs=nn.ModuleList(
                _build_module_dict(conv=nn.Conv2d(channels, channels, 3, padding=1)) for _ in range(4)
            ),
        )
        self.rpn_head = _build_module_dict(
            rpn_conv=nn.Conv2d(channels, channels, 3, padding=1),
            rpn_cls=nn.Conv2d(channels, 3, 1),
            rpn_reg=nn.Conv2d(channels, 12, 1),
        )
        roi_layer_type = model["roi_head"]["bbox_roi_extractor"]["roi_layer"]["type"]
        roi_layers = nn.ModuleList(_build_module_dict() for _ in range(4))
        for layer in roi_layers:
            if "Deform" in roi_layer_type:
                layer["offset_fc"] = _build_mlp(49 * channels, hidden_width, hidden_width, 98)
            if "Modulated" in roi_layer_type:
                layer["mask_fc"] = _build_mlp(49 * channels, hidden_width, 49)
        self.roi_head = _build_module_dict(
            bbox_roi_extractor=_build_module_dict(roi_layers=roi_layers),
            bbox_head=_build_module_dict(
                shared_fcs=nn.ModuleList(
                    [nn.Linear(49 * channels, hidden_width), nn.Linear(hidden_width, hidden_width)]
                ),
                fc_cls=nn.Linear(hidden_width, class_count + 1),
                fc_reg=nn.Linear(hidden_width, 4 * class_count),
            ),
        )
        self.eval().requires_grad_(False)
        for key, tensor in self.state_dict().items():
            if tensor.dim() > 1:
                gain = 0.1 if "rpn_reg" in key else 0.3 if "conv3" in key or "conv_offset" in key else 1
                tensor.normal_(0, gain * (2 if "fc" in key else 1) ** 0.5 / tensor[0].numel() ** 0.5)
            elif tensor.dim() == 1:
                tensor.uniform_(0.7, 1.3) if key.endswith(("weight", "var")) else tensor.normal_(0, 0.1)

    def extract_features(self, x):
        stage_maps = [F.max_pool2d(self.backbone.bn1(self.backbone.conv1(x)).relu_(), 3, 2, 1)]
        for stage in range(1, 5):
            stage_maps.append(self.backbone[f"layer{stage}"](stage_maps[-1]))
        laterals = [
            layer.conv(features) for layer, features in zip(self.neck.lateral_convs, stage_maps[1:], strict=True)
        ]
        for level in (2, 1, 0):
            laterals[level] += F.interpolate(laterals[level + 1], laterals[level].shape[2:])
        feature_maps = [layer.conv(features) for layer, features in zip(self.neck.fpn_convs, laterals, strict=True)]
        return [*feature_maps, feature_maps[-1][:, :, ::2, ::2]]

    def generate_proposals(self, feature_maps, image_size):
        test_cfg, candidates = self.model_config["test_cfg"]["rpn"], []
        for level, features in enumerate(feature_maps):
            x, stride = self.rpn_head.rpn_conv(features).relu_(), 4 << level
            logits = self.rpn_head.rpn_cls(x)[0].permute(1, 2, 0).float()
            top_logits, indices = logits.flatten().topk(min(test_cfg["nms_pre"], logits.numel()))
            row, column, ratio_index = torch.unravel_index(indices, logits.shape)
            sqrt_ratio = 2 ** ((ratio_index - 1) / 2)
            anchors = torch.stack([column, row, 8 / sqrt_ratio, 8 * sqrt_ratio], 1) * stride
            deltas = self.rpn_head.rpn_reg(x)[0].permute(1, 2, 0).reshape(-1, 4)[indices].float()
            boxes = _decode_boxes(ops.box_convert(anchors, "cxcywh", "xyxy"), deltas, image_size)
            candidates.append((boxes, top_logits, torch.full_like(indices, level)))
        boxes, logits, levels = map(torch.cat, zip(*candidates, strict=True))
        valid_mask = (boxes[:, 2:] > boxes[:, :2]).all(1)
        kept_indices = ops.batched_nms(boxes[valid_mask], logits[valid_mask], levels[valid_mask], 0.7)
        return boxes[valid_mask][kept_indices[: test_cfg["max_per_img"]]]

    def pool_rois(self, features, boxes, scale, layer):
        regular = ops.roi_align(features, [boxes], 7, scale, 0, aligned=True)
        if "offset_fc" not in layer:
            return regular
        offsets, pooled = layer.offset_fc(regular.flatten(1)).view(-1, 2, 7, 7), torch.empty_like(regular)
        for row, column in product(range(7), repeat=2):
            shift = 0.1 * offsets[:, :, row, column] * (boxes[:, 2:] - boxes[:, :2])
            shifted = ops.roi_align(features, [boxes + shift.repeat(1, 2)], 7, scale, 0, aligned=True)
            pooled[:, :, row, column] = shifted[:, :, row, column]
        return pooled * layer.mask_fc(regular.flatten(1)).sigmoid().view(-1, 1, 7, 7) if "mask_fc" in layer else pooled

    def forward(self, pixels):
        """Return boxes, scores and labels by descending score, for one resized image: RGB uint8 [height, width, 3]."""
        size, preprocessor = pixels.shape[:2], self.model_config["data_preprocessor"]
        mean, std = (torch.tensor(preprocessor[name], device=pixels.device) for name in ("mean", "std"))
        feature_maps = self.extract_features(
            F.pad(((pixels - mean) / std).permute(2, 0, 1), (0, -size[1] % 32, 0, -size[0] % 32))[None]
        )
        boxes = self.generate_proposals(feature_maps, size)
        finest_scale = self.model_config["roi_head"]["bbox_roi_extractor"]["finest_scale"]
        levels = (ops.box_area(boxes).sqrt() / finest_scale + 1e-6).log2().floor().clamp(0, 3)
        x = feature_maps[0].new_zeros(len(boxes), feature_maps[0].shape[1], 7, 7)
        for level, layer in enumerate(self.roi_head.bbox_roi_extractor.roi_layers):
            pooled = self.pool_rois(feature_maps[level], boxes[levels == level], 1 / (4 << level), layer)
            x[levels == level] = pooled.to(x.dtype)
        head, x = self.roi_head.bbox_head, x.flatten(1)
        for layer in head.shared_fcs:
            x = layer(x).relu_()
        scores = head.fc_cls(x).float().softmax(1)[:, :-1]
        deltas = head.fc_reg(x).float().view(len(x), -1, 4) * boxes.new_tensor([0.1, 0.1, 0.2, 0.2])
        roi_indices, labels = (scores > 0.05).nonzero().T
        boxes, scores = (
            _decode_boxes(boxes[roi_indices], deltas[roi_indices, labels], size),
            scores[roi_indices, labels],
        )
        max_detections = self.model_config["test_cfg"]["rcnn"]["max_per_img"]
        kept_indices = ops.batched_nms(boxes, scores, labels, 0.5)[:max_detections]
        return boxes[kept_indices], scores[kept_indices], labels[kept_indices]


def save_checkpoint(model, path, config, **meta):
    """Save `model` as MMDetection's Runner does, with `config` and `meta` in its metadata, and return `path`."""
    torch.save({"meta": {"cfg": format_config(config)} | meta, "state_dict": model.state_dict()}, path)
    return path


def run_detector(detector, pixels):
    """Run a deformserve detector on one resized image, and return its outputs as `FasterRcnn` does."""
    inputs = create_batch([pixels], detector.spec.input).build_inputs().values()
    boxes, scores, labels, counts = detector(*map(torch.from_numpy, inputs))[:4]
    return boxes[0, : counts[0]], scores[0, : counts[0]], labels[0, : counts[0]]


def assert_detections_match(actual, expected):
    """Compare two (boxes, scores, labels) triples, which must have at least 5 detections."""
    assert list(actual[2]) == list(expected[2])
    assert len(actual[2]) >= 5
    np.testing.assert_allclose(actual[1], expected[1], atol=3e-4, rtol=0)
    np.testing.assert_allclose(actual[0], expected[0], atol=0.1, rtol=0)


def count_matches(expected, boxes, scores, labels, spec):
    """Return the number of `expected` detections that have a match, and the larger of the two detection counts.

    A match has the same label, a score within 3e-4 and box coordinates within 0.1 pixels.
    """
    if spec.family == "YOLOX":
        top_indices = np.argsort(expected["scores"])[::-1][: spec.proposal_generator.nms.max_detections]
        expected = {name: np.array(expected[name])[top_indices] for name in ("bboxes", "scores", "labels")}
    match_mask = np.abs(np.reshape(expected["bboxes"], (-1, 1, 4)) - np.reshape(boxes, (-1, 4))).max(2) <= 0.1
    match_mask &= np.abs(np.array(expected["scores"])[:, None] - scores) <= 3e-4
    match_mask &= np.array(expected["labels"])[:, None] == labels
    return int(match_mask.any(1).sum()), max(match_mask.shape)


class PickledCall:
    """An object that an unrestricted unpickler restores by calling `function(*arguments)`."""

    def __init__(self, function, *arguments):
        self.function, self.arguments = function, arguments

    def __reduce__(self):
        return self.function, self.arguments
