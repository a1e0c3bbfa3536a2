"""The selection of a batch's detections."""

import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from deformserve.models.spec import InputSpec
from deformserve.service.postprocessing.detections import select_detections

CANDIDATE_COUNT, DEFAULT_THRESHOLD = 6, 0.5


@st.composite
def generate_image(draw):
    """Return one image's outputs, with tied scores and occasional NaN or infinite values, its resize and threshold."""
    generator = np.random.default_rng(draw(st.integers(0, 1000)))
    outputs = {
        "boxes": generator.uniform(0, 640, (CANDIDATE_COUNT, 4)).astype(np.float32),
        "scores": generator.choice(np.float32([0, 0.3, 0.49996, 0.5, 0.50004, 0.9]), CANDIDATE_COUNT),
        "labels": generator.integers(0, 80, CANDIDATE_COUNT),
        "counts": np.int64(draw(st.integers(0, CANDIDATE_COUNT))),
    }
    if name := draw(st.sampled_from([None, None, "boxes", "scores"])):
        outputs[name].flat[generator.integers(outputs[name].size)] = generator.choice([np.nan, np.inf])
    transform = InputSpec().compute_resize(*generator.integers(1, 5000, 2).tolist())
    return outputs, transform, draw(st.sampled_from([None, 0, 0.3, 1]))


@given(st.lists(generate_image(), min_size=1, max_size=5))
def test_select_detections_matches_a_loop_over_each_image(images):
    selections = select_detections(*zip(*images, strict=True), DEFAULT_THRESHOLD)
    for (outputs, transform, threshold), selection in zip(images, selections, strict=True):
        scores, boxes = outputs["scores"].tolist(), outputs["boxes"][: outputs["counts"]]
        assert selection.is_finite == all(map(math.isfinite, [*scores, *boxes.flat]))
        if not selection.is_finite:
            assert not selection.boxes
            continue
        assert selection.max_score == max(scores[: len(boxes)], default=0)
        scores, min_score = [round(score, 4) for score in scores], DEFAULT_THRESHOLD if threshold is None else threshold
        indices = [index for index in range(len(boxes)) if scores[index] >= min_score]
        indices.sort(key=lambda index: -scores[index])
        assert selection.indices.tolist() == indices
        assert selection.scores == [scores[index] for index in indices]
        assert selection.label_ids == outputs["labels"][indices].tolist()
        expected_boxes = transform.map_to_original(boxes[indices].astype(np.float64)).round(2)
        assert selection.boxes == list(map(tuple, expected_boxes.tolist()))
