"""The default detector in plain PyTorch and torchvision, as a user would write it without this project."""

import math
from importlib.resources import files

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load, load_file
from torch import nn
from torch.nn import functional as F
from torchvision.models import resnet50
from torchvision.ops import box_convert, deform_conv2d, roi_align

from deformserve.models.importers.hub import DETR

LONG_SIDE, SIZE_DIVISIBILITY = 640, 32
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
WIDTH, STRIDE, BINS, CONTEXT, GAMMA, PYRAMID_LEVELS = 64, 8, 8, 1.5, 0.1, (4, 2, 1)


def preprocess_image(image):
    """Return an RGB Pillow image as normalized and padded pixels [1, 3, H, W], and its height and width [1, 2]."""
    width, height = (max(1, round(side * LONG_SIDE / max(image.size))) for side in image.size)
    pixels = torch.from_numpy(np.array(image.resize((width, height), Image.Resampling.BILINEAR)))
    pixels = ((pixels / 255 - torch.tensor(MEAN)) / torch.tensor(STD)).permute(2, 0, 1)
    padded = F.pad(pixels, (0, -width % SIZE_DIVISIBILITY, 0, -height % SIZE_DIVISIBILITY))
    return padded[None], torch.tensor([[height, width]], dtype=torch.float32)


class Backbone(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = resnet50()
        del self.model.fc

    def forward(self, pixels):
        """Return the feature maps at strides 4, 8, 16 and 32."""
        resnet = self.model
        feature_maps = [resnet.maxpool(resnet.relu(resnet.bn1(resnet.conv1(pixels))))]
        for stage in (resnet.layer1, resnet.layer2, resnet.layer3, resnet.layer4):
            feature_maps.append(stage(feature_maps[-1]))
        return feature_maps[1:]


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (nn.Linear(256, 256) for _ in range(4))

    def forward(self, query, key, value):
        projected = self.q_proj(query), self.k_proj(key), self.v_proj(value)
        heads = (x.unflatten(2, (8, 32)).transpose(1, 2) for x in projected)
        return self.out_proj(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))


class TransformerLayer(nn.Module):
    def __init__(self, has_cross_attention):
        super().__init__()
        self.self_attn, self.self_attn_layer_norm = Attention(), nn.LayerNorm(256)
        if has_cross_attention:
            self.encoder_attn, self.encoder_attn_layer_norm = Attention(), nn.LayerNorm(256)
        self.fc1, self.fc2 = nn.Linear(256, 2048), nn.Linear(2048, 256)
        self.final_layer_norm = nn.LayerNorm(256)

    def forward(self, x, position_embedding, keys_and_values=None):
        x = self.self_attn_layer_norm(x + self.self_attn(x + position_embedding, x + position_embedding, x))
        if keys_and_values is not None:
            x = self.encoder_attn_layer_norm(x + self.encoder_attn(x + position_embedding, *keys_and_values))
        return self.final_layer_norm(x + self.fc2(self.fc1(x).relu()))


def compute_sine_embedding(rows, columns, device):
    """Return [rows * columns, 256]: 128 channels for y and then 128 for x, with sines and cosines interleaved."""
    periods = 10000 ** (torch.arange(64, device=device) / 64)

    def embed_axis(cell_count):
        angles = (torch.arange(1, cell_count + 1, device=device) / cell_count * 2 * math.pi)[:, None] / periods
        return torch.stack([angles.sin(), angles.cos()], 2).flatten(1)

    y, x = embed_axis(rows)[:, None].expand(-1, columns, -1), embed_axis(columns)[None].expand(rows, -1, -1)
    return torch.cat([y, x], 2).flatten(0, 1)


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.input_projection = nn.Conv2d(2048, 256, 1)
        self.query_position_embeddings = nn.Embedding(100, 256)
        self.encoder = nn.ModuleList(TransformerLayer(False) for _ in range(6))
        self.decoder = nn.ModuleList(TransformerLayer(True) for _ in range(6))
        self.layernorm = nn.LayerNorm(256)
        self.class_labels_classifier = nn.Linear(256, 92)
        self.bbox_predictor = nn.ModuleList(nn.Linear(256, width) for width in (256, 256, 4))

    def forward(self, feature_map, sizes):
        """Return boxes as cx, cy, w, h in pixels, class probabilities, query features and the encoder's memory."""
        batch_size, _, rows, columns = feature_map.shape
        memory = self.input_projection(feature_map).flatten(2).transpose(1, 2)
        position_embedding = compute_sine_embedding(rows, columns, feature_map.device)
        for layer in self.encoder:
            memory = layer(memory, position_embedding)
        query_embedding = self.query_position_embeddings.weight.expand(batch_size, -1, -1)
        queries = torch.zeros_like(query_embedding)
        for layer in self.decoder:
            queries = layer(queries, query_embedding, (memory + position_embedding, memory))
        queries = self.layernorm(queries)
        first, second, third = self.bbox_predictor
        boxes = third(second(first(queries).relu()).relu()).float().sigmoid() * sizes[:, None, [1, 0, 1, 0]]
        probabilities = self.class_labels_classifier(queries).float().softmax(2)[..., :-1]
        return boxes, probabilities, queries, memory.transpose(1, 2).unflatten(2, (rows, columns))


class DeformableBlock(nn.Conv2d):
    def __init__(self):
        super().__init__(WIDTH, WIDTH, 3)
        self.offset = nn.Conv2d(WIDTH, 27, 3, padding=1)

    def forward(self, x):
        offsets, modulation = self.offset(x).split([18, 9], 1)
        return (x + deform_conv2d(x, offsets, self.weight, self.bias, padding=1, mask=modulation.sigmoid())).relu()


class Neck(nn.Module):
    def __init__(self):
        super().__init__()
        self.from_c2, self.from_c3 = nn.Conv2d(256, WIDTH, 2, stride=2), nn.Conv2d(512, WIDTH, 1)
        self.from_c4, self.from_memory = nn.Conv2d(1024, WIDTH, 1), nn.Conv2d(256, WIDTH, 1)
        self.blocks = nn.ModuleList(DeformableBlock() for _ in range(3))

    def forward(self, c2, c3, c4, memory):
        coarse = self.blocks[0](self.from_c4(c4) + F.interpolate(self.from_memory(memory), scale_factor=2.0))
        fine = self.from_c2(c2) + self.from_c3(c3) + F.interpolate(coarse, scale_factor=2.0)
        return self.blocks[2](self.blocks[1](fine))


def pool_regions(features, boxes, offsets):
    """Pool `boxes` [N, R, 4] with `offsets` [N, R, BINS, BINS, 2] to [N * R, C, BINS, BINS], by a RoIAlign per bin."""
    centers, sizes = boxes[:, :, None, None, :2], CONTEXT * boxes[:, :, None, None, 2:]
    steps = torch.arange(BINS, device=boxes.device) / BINS - 0.5
    corners = centers + sizes * (torch.stack(torch.meshgrid(steps, steps, indexing="xy"), 2) + GAMMA * offsets)
    batch_indices = torch.arange(len(boxes), device=boxes.device).view(-1, 1, 1, 1, 1).expand_as(corners[..., :1])
    bins = torch.cat([batch_indices.to(corners.dtype), corners, corners + sizes / BINS], 4).reshape(-1, 5)
    pooled = roi_align(features, bins, 1, 1 / STRIDE, sampling_ratio=2, aligned=True)
    return pooled.reshape(-1, BINS, BINS, features.shape[1]).permute(0, 3, 1, 2)


def pool_pyramid(x):
    return torch.cat([F.max_pool2d(x, BINS // level).flatten(1) for level in PYRAMID_LEVELS], 1)


class RoIHead(nn.Module):
    def __init__(self):
        super().__init__()
        cell_count = sum(level**2 for level in PYRAMID_LEVELS)
        self.query_proj, self.gate = nn.Linear(256 + 3, 128), nn.Linear(128, WIDTH)
        self.roi_proj, self.offset = nn.Linear(WIDTH * cell_count, 128), nn.Linear(128, BINS * BINS * 2)
        self.conv1, self.conv2 = nn.Conv2d(WIDTH, 64, 3, padding=1), nn.Conv2d(64, 32, 3, padding=1)
        self.hidden, self.out = nn.Linear(32 * (BINS * BINS + cell_count) + 128, 192), nn.Linear(192, 5)

    def forward(self, features, proposals, confidence, queries):
        """Return refined boxes [N, R, 4] as x1, y1, x2, y2, and scores [N, R]."""
        sizes = proposals[..., 2:]
        box_features = torch.cat([queries, (sizes / 64).clamp(min=0.01).log(), confidence[..., None]], 2)
        query_features = self.query_proj(box_features.flatten(0, 1)).relu()
        zero_offsets = proposals.new_zeros(*proposals.shape[:2], BINS, BINS, 2)
        roi_features = self.roi_proj(pool_pyramid(pool_regions(features, proposals, zero_offsets)))
        offsets = self.offset((roi_features + query_features).relu()).view_as(zero_offsets)
        x = pool_regions(features, proposals, offsets) * 2 * self.gate(query_features).sigmoid()[..., None, None]
        x = self.conv2(self.conv1(x).relu()).relu()
        hidden = self.hidden(torch.cat([x.flatten(1), pool_pyramid(x), query_features], 1)).relu()
        predictions = self.out(hidden).unflatten(0, proposals.shape[:2])
        max_deltas = 0.4 * sizes / (1 + sizes / 96) / (1 + sizes / 128)
        boxes = box_convert(proposals, "cxcywh", "xyxy") + predictions[..., :4].tanh() * torch.cat([max_deltas] * 2, -1)
        return boxes, confidence * predictions[..., 4].sigmoid() ** 0.25


class ReferenceDetector(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone, self.transformer, self.neck, self.roi_head = Backbone(), Transformer(), Neck(), RoIHead()

    def forward(self, pixels, sizes):
        """Return 100 boxes in input pixels, scores and COCO category ids for each image."""
        c2, c3, c4, c5 = self.backbone(pixels)
        proposals, probabilities, queries, memory = self.transformer(c5, sizes)
        confidence, labels = probabilities.max(2)
        boxes, scores = self.roi_head(self.neck(c2, c3, c4, memory), proposals, confidence, queries)
        return torch.minimum(boxes.clamp(min=0), sizes[:, None, [1, 0, 1, 0]]), scores, labels


def load_reference_detector():
    """Return the model in evaluation mode, with the weights of the default detector."""
    state_dict = load((files("deformserve.models") / "weights" / "head.safetensors").read_bytes())
    for key, tensor in load_file(DETR.fetch_file("model.safetensors")).items():
        if key.startswith("model.backbone."):
            state_dict[key.replace("model.backbone.conv_encoder", "backbone")] = tensor
        else:
            short_key = key.removeprefix("model.").replace(".layers.", ".").replace("decoder.layernorm", "layernorm")
            state_dict[f"transformer.{short_key}"] = tensor
    model = ReferenceDetector()
    model.load_state_dict(state_dict)
    return model.eval().requires_grad_(False)
