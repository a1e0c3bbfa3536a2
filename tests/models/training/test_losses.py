"""Losses, and the targets that they are computed from."""

import torch

from deformserve.models.layers.box_coder import BoxCoder
from deformserve.models.spec import BoxCoderSpec
from deformserve.models.training.batches import CROWD_LABEL, GroundTruth
from deformserve.models.training.losses import compute_refinement_loss
from deformserve.models.training.matcher import match_and_sample
from tests.support.tiny import build_tiny_detector
from tests.support.training import load_shapes_dataset


def test_refinement_loss_trains_the_neck_and_the_roi_head(annotations_path):
    detector = build_tiny_detector()
    sample = load_shapes_dataset(annotations_path).load_sample(0, detector.spec.input)
    outputs = detector.predict(torch.tensor(sample.pixels[None]), torch.tensor([sample.pixels.shape[:2]]))
    # Each ground-truth box is 3 pixels from one of the model's detections.
    batch = [sample._replace(boxes=outputs["boxes"][0].numpy() + 3, labels=outputs["labels"][0].numpy())]
    parameters = [*detector.neck.requires_grad_().parameters(), *detector.roi_head.requires_grad_().parameters()]
    optimizer, losses = torch.optim.Adam(parameters, 1e-3), []
    for _ in range(15):
        torch.manual_seed(0)
        optimizer.zero_grad()
        (loss := compute_refinement_loss(detector, batch, {0, 1, 2})).backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < 0.9 * losses[0]
    assert all(parameter.grad.any() for parameter in parameters)
    assert compute_refinement_loss(detector, batch, set()) == 0


def test_match_and_sample_excludes_candidates_in_a_crowd():
    candidates = torch.tensor([[0, 0, 10, 10], [50, 50, 60, 60], [100, 0, 110, 10], [0, 0, 10, 25.0]])
    ground_truth = GroundTruth(torch.tensor([[0, 0, 10, 11], [40, 40, 90, 90.0]]), torch.tensor([2, CROWD_LABEL]))
    indices, _, target_labels = match_and_sample(candidates, ground_truth, 0.3, 0.7, 4, 2)
    assert (indices.tolist(), target_labels.tolist()) == ([0, 2], [2])
    empty_ground_truth = GroundTruth(torch.zeros(0, 4), torch.zeros(0, dtype=torch.int64))
    assert sorted(match_and_sample(candidates, empty_ground_truth, 0.3, 0.7, 4, 2).indices.tolist()) == [0, 1, 2, 3]


def test_box_coder_encoding_inverts_decoding():
    box_coder = BoxCoder(BoxCoderSpec((0.1, 0.1, 0.2, 0.2), (0.1, 0, 0, 0.2)))
    boxes, deltas = torch.tensor([[3, 4, 30, 20.0]]), torch.tensor([[1, -2, 0.5, -3]])
    assert torch.allclose(box_coder.encode(boxes, box_coder(boxes, deltas)), deltas, atol=1e-5)
