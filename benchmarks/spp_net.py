"""SPP-net's single backbone pass, compared with one pass per window: `python -m benchmarks.spp_net`."""

import torch
import typer
from torch.nn import functional as F

from benchmarks.report import describe_hardware, measure_latency, print_table
from deformserve.models import ops
from deformserve.models.detectors.architectures import build_detector
from deformserve.models.precision import set_precision
from deformserve.models.spec import InputSpec
from deformserve.models.training.initialization import build_paper_spec

WINDOW_COUNT = 2000
WINDOW_BATCH_SIZE = 20
PYRAMID_LEVELS = [6, 3, 2, 1]


@torch.no_grad()
def main(device: str = "cuda" if torch.cuda.is_available() else "cpu"):
    """Compute each window's pyramid features in both ways. R-CNN resizes each window to 224 x 224."""
    print(describe_hardware(device))
    spec = build_paper_spec("spp-net", "resnet18", ["object"], InputSpec(), [32], True)
    detector = build_detector(spec).to(device)
    set_precision(detector, torch.float32)
    pixels = torch.randn(1, 3, 480, 640, device=device)
    box_sizes = torch.rand(WINDOW_COUNT, 2) ** 2 * torch.tensor([600, 440]) + 32
    origins = torch.rand(WINDOW_COUNT, 2) * (torch.tensor([640, 480]) - box_sizes)
    boxes = torch.cat([origins, origins + box_sizes], 1).int()

    def extract_features(pixels):
        _, (roi_map,) = detector.neck(detector.backbone(pixels.contiguous(memory_format=torch.channels_last), {}))
        return roi_map

    def run_backbone_once():
        feature_map = extract_features(pixels)
        return ops.pool_windows(feature_map, ops.map_windows(boxes[None].to(device), 16, feature_map), PYRAMID_LEVELS)

    def run_backbone_per_window():
        for chunk in boxes.split(WINDOW_BATCH_SIZE):
            crops = [
                F.interpolate(pixels[..., y1:y2, x1:x2], 224, mode="bilinear") for x1, y1, x2, y2 in chunk.tolist()
            ]
            ops.spatial_pyramid_pool(extract_features(torch.cat(crops)), PYRAMID_LEVELS)

    implementations = {"one backbone pass per window": run_backbone_per_window, "one backbone pass": run_backbone_once}
    latencies = measure_latency(implementations, device, call_count=1, round_count=1)
    rows = [[name, latency, max(latencies.values()) / latency] for name, latency in latencies.items()]
    title = f"SPP-net with ResNet-18, fp32, {WINDOW_COUNT} windows of a 640 x 480 image"
    print_table(title, ["", "seconds", "speedup"], rows)


if __name__ == "__main__":
    typer.run(main)
