"""Reference implementations of the operators, as their papers define them: one sample at a time, in float64."""

import math

import numpy as np
import torch


def _sample_bilinear(features, y, x):
    """Return the sample [C] of `features` [C, H, W], which is zero out of bounds."""
    total = np.zeros(len(features))
    for row in (math.floor(y), math.floor(y) + 1):
        for column in (math.floor(x), math.floor(x) + 1):
            if 0 <= row < features.shape[1] and 0 <= column < features.shape[2]:
                total += (1 - abs(y - row)) * (1 - abs(x - column)) * features[:, row, column]
    return total


def _convert_to_float64(tensor):
    return None if tensor is None else tensor.detach().cpu().double().numpy()


def deform_conv2d(input, offset, weight, bias, stride, padding, dilation, mask):
    input, offset, weight, bias, mask = map(_convert_to_float64, (input, offset, weight, bias, mask))
    output_channels, group_channels, kernel_height, kernel_width = weight.shape
    tap_count = kernel_height * kernel_width
    offset_groups, groups = offset.shape[1] // (2 * tap_count), input.shape[1] // group_channels
    result = np.zeros((len(input), output_channels, *offset.shape[2:]))
    for image, row, column, tap in np.ndindex(len(input), *offset.shape[2:], tap_count):
        i, j = divmod(tap, kernel_width)
        samples = []
        for group, features in enumerate(np.split(input[image], offset_groups)):
            plane = group * tap_count + tap
            y = row * stride[0] - padding[0] + i * dilation[0] + offset[image, 2 * plane, row, column]
            x = column * stride[1] - padding[1] + j * dilation[1] + offset[image, 2 * plane + 1, row, column]
            samples.append(_sample_bilinear(features, y, x) * (1 if mask is None else mask[image, plane, row, column]))
        pairs = zip(np.split(weight[:, :, i, j], groups), np.split(np.concatenate(samples), groups), strict=True)
        result[image, :, row, column] += np.concatenate([filters @ values for filters, values in pairs])
    return torch.from_numpy(result if bias is None else result + bias[:, None, None])


def _compute_bin_mean(features, box, bin_index, shift, size, scale, sampling_ratio, convention):
    """Return the mean [C] of the bin at `bin_index` (column, row), shifted by `shift` (dx, dy) times the box size."""
    start, end = box[:2] * scale, box[2:] * scale
    if convention == "authors":
        start, end = np.floor(box[:2] + 0.5) * scale, (np.floor(box[2:] + 0.5) + 1) * scale
    roi_size = np.maximum(end - start, {"aligned": -np.inf, "unaligned": 1, "authors": 0.1}[convention])
    start = start - (0 if convention == "unaligned" else 0.5) + roi_size * (np.array(bin_index) / size + shift)
    sample_counts = np.array([sampling_ratio] * 2) if sampling_ratio else np.ceil(roi_size / size).astype(int).clip(0)
    last_cell, margin = np.array(features.shape[:0:-1]) - 1, 0.5 if convention == "authors" else 1
    samples = []
    for step in np.ndindex(*sample_counts):
        point = start + roi_size / size * (np.array(step) + (0 if convention == "authors" else 0.5)) / sample_counts
        if (point >= -margin).all() and (point <= last_cell + margin).all():
            samples.append(_sample_bilinear(features, *point.clip(0, last_cell)[::-1]))
    divisor = len(samples) if convention == "authors" else sample_counts.prod()
    return sum(samples, np.zeros(len(features))) / max(1, divisor)


def deform_roi_pool(features, boxes, offsets, size, scale, sampling_ratio, gamma, mask=None, convention="aligned"):
    features, boxes, offsets, mask = map(_convert_to_float64, (features, boxes, offsets, mask))
    result = np.zeros((*boxes.shape[:2], features.shape[1], size, size))
    for image, roi, i, j in np.ndindex(*boxes.shape[:2], size, size):
        box, shift = boxes[image, roi], 0 if offsets is None else gamma * offsets[image, roi, i, j]
        mean = _compute_bin_mean(features[image], box, (j, i), shift, size, scale, sampling_ratio, convention)
        result[image, roi, :, i, j] = mean * (1 if mask is None else mask[image, roi, i, j])
    return torch.from_numpy(result).flatten(0, 1)


def deform_ps_roi_pool(features, boxes, offsets, size, scale, sampling_ratio, gamma, convention):
    features, boxes, offsets = map(_convert_to_float64, (features, boxes, offsets))
    groups = offsets.shape[2]
    score_maps = features.reshape(len(features), size, size, groups, -1, *features.shape[2:])
    result = np.zeros((*boxes.shape[:2], groups, score_maps.shape[4], size, size))
    for image, roi, group, i, j in np.ndindex(*offsets.shape[:5]):
        box, shift = boxes[image, roi], gamma * offsets[image, roi, group, i, j]
        result[image, roi, group, :, i, j] = _compute_bin_mean(
            score_maps[image, i, j, group], box, (j, i), shift, size, scale, sampling_ratio, convention
        )
    return torch.from_numpy(result).flatten(2, 3).flatten(0, 1)


def assign_pyramid_level(box, finest_scale, level_count):
    box_size = math.sqrt((box[2] - box[0]) * (box[3] - box[1]))
    return min(max(math.floor(math.log2(box_size / finest_scale + 1e-6)), 0), level_count - 1)


def multilevel_roi_align(feature_maps, boxes, scales, size, sampling_ratio, finest_scale):
    pooled = []
    for image, roi in np.ndindex(*boxes.shape[:2]):
        level = assign_pyramid_level(boxes[image, roi].tolist(), finest_scale, len(feature_maps))
        features, box = feature_maps[level][image, None], boxes[image, roi][None, None]
        pooled.append(deform_roi_pool(features, box, None, size, scales[level], sampling_ratio, 0))
    return torch.cat(pooled)


def pool_windows(input, boxes, stride, levels):
    pooled = []
    for features, image_boxes in zip(input, boxes.tolist(), strict=True):
        for x1, y1, x2, y2 in image_boxes:
            spans = []
            for start, end, size in ((y1, y2, features.shape[1]), (x1, x2, features.shape[2])):
                first_cell = min(max(math.floor(start / stride) + 1, 0), size - 1)
                spans.append(slice(first_cell, max(first_cell, math.ceil(end / stride) - 1) + 1))
            pooled.append(spatial_pyramid_pool(features[None, :, *spans], levels))
    return torch.cat(pooled)


def _compute_iou(first, second):
    width, height = (max(0, min(first[k + 2], second[k + 2]) - max(first[k], second[k])) for k in (0, 1))
    union = sum((box[2] - box[0]) * (box[3] - box[1]) for box in (first, second)) - width * height
    return width * height / union if union else 0


def nms(boxes, scores, groups, iou_threshold, max_detections):
    result = []
    for image_boxes, image_scores, image_groups in zip(boxes.tolist(), scores.tolist(), groups.tolist(), strict=True):
        kept_indices = []
        for index in sorted(range(len(image_scores)), key=lambda index: -image_scores[index]):
            group_boxes = (image_boxes[other] for other in kept_indices if image_groups[other] == image_groups[index])
            if image_scores[index] > -math.inf and all(
                _compute_iou(image_boxes[index], box) <= iou_threshold for box in group_boxes
            ):
                kept_indices.append(index)
        result.append((kept_indices + [-1] * max_detections)[:max_detections])
    return torch.tensor(result)


def spatial_pyramid_pool(input, levels):
    features, pooled_levels = _convert_to_float64(input), []
    height, width = features.shape[2:]
    for level in levels:
        pooled = np.zeros((*features.shape[:2], level, level))
        for i, j in np.ndindex(level, level):
            rows = slice(math.floor(i * height / level), math.ceil((i + 1) * height / level))
            columns = slice(math.floor(j * width / level), math.ceil((j + 1) * width / level))
            pooled[:, :, i, j] = features[:, :, rows, columns].max((2, 3))
        pooled_levels.append(pooled.reshape(len(features), -1))
    return torch.from_numpy(np.concatenate(pooled_levels, 1))


def soft_nms(boxes, scores, groups, iou_threshold, max_detections, method, sigma):
    boxes, result = _convert_to_float64(boxes), np.full(scores.shape, -1.0)
    for image, image_scores in enumerate(_convert_to_float64(scores)):
        remaining = {index: score for index, score in enumerate(image_scores) if score >= 0}
        for _ in range(min(max_detections, len(remaining))):
            top = max(remaining, key=remaining.get)
            result[image, top], top_box = remaining.pop(top), boxes[image, top]
            for index in (index for index in remaining if groups[image, index] == groups[image, top]):
                box = boxes[image, index]
                intersection = (np.minimum(box[2:], top_box[2:]) - np.maximum(box[:2], top_box[:2])).clip(0).prod()
                union = (box[2:] - box[:2]).prod() + (top_box[2:] - top_box[:2]).prod() - intersection
                iou = intersection / union if intersection else 0
                if method == "gaussian":
                    remaining[index] *= math.exp(-(iou**2) / sigma)
                elif iou >= iou_threshold:
                    remaining[index] *= 1 - iou if method == "linear" else 0
    return torch.from_numpy(result)


def ms_deform_attn(values, points, weights):
    values, points, weights = list(map(_convert_to_float64, values)), *map(_convert_to_float64, (points, weights))
    batch_size, query_count, head_count, _, _ = weights.shape
    result = np.zeros((batch_size, query_count, head_count, values[0].shape[1] // head_count))
    for index in np.ndindex(weights.shape):
        image, query, head, level, _ = index
        features = np.split(values[level][image], head_count)[head]
        x, y = points[index] * features.shape[:0:-1] - 0.5
        result[image, query, head] += weights[index] * _sample_bilinear(features, y, x)
    return torch.from_numpy(result).flatten(2)
