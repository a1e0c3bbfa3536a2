"""The benchmarks' baseline computes what the product does."""

import numpy as np
import pytest
import torch

from benchmarks.peers.reference_model import load_reference_detector, preprocess_image
from deformserve.models.importers.default import load_default_detector
from tests.support.images import make_image


@pytest.mark.slow
@torch.no_grad()
def test_reference_model_matches_default_detector():
    image = make_image(size=(640, 192))
    boxes, scores, labels = load_reference_detector()(*preprocess_image(image))
    expected = load_default_detector().predict(torch.tensor(np.asarray(image))[None], torch.tensor([[192, 640]]))
    torch.testing.assert_close(boxes, expected["boxes"], atol=0.1, rtol=0)
    torch.testing.assert_close(scores, expected["scores"], atol=1e-3, rtol=0)
    assert torch.equal(labels, expected["labels"])
