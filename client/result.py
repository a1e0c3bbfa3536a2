"""One image's result, as every `Detector` returns it."""

from typing import TYPE_CHECKING

from deformserve.service.schemas import results

if TYPE_CHECKING:
    import supervision


class Result(results.Result):
    """An element of the response's `results`, with `overlay` as the encoded image instead of base64."""

    def to_supervision(self) -> "supervision.Detections":
        """Convert the detections, with their labels as `class_name`. Requires the `supervision` package."""
        import numpy as np
        import supervision

        return supervision.Detections(
            xyxy=np.array([detection.box for detection in self.detections], np.float32).reshape(-1, 4),
            confidence=np.array([detection.score for detection in self.detections], np.float32),
            class_id=np.array([detection.label_id for detection in self.detections], int),
            data={"class_name": np.array([detection.label for detection in self.detections], str)},
        )
