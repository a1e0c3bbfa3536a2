"""The fields of a detection that COCO results and AP require."""

from typing import Protocol


class Detection(Protocol):
    @property
    def label(self) -> str: ...

    @property
    def label_id(self) -> int: ...

    @property
    def score(self) -> float: ...

    @property
    def box(self) -> tuple[float, float, float, float]:
        """x1, y1, x2, y2 in the original image's pixels."""
