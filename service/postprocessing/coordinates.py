"""Converts arrays of coordinates in the network's input to the values that a response contains."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deformserve.models.geometry import ResizeTransform


@functools.cache
def _get_tuple_dtype(length: int) -> np.dtype[np.void]:
    return np.dtype([("", np.float64)] * length)


def round_coordinates(coordinates: NDArray[np.float64]) -> Any:
    """Round points [..., 2] or boxes [..., 4] to 2 decimal places.

    Returns:
        Nested lists in the shape of the leading axes, with a tuple for each point or box.
    """
    rounded = np.ascontiguousarray(coordinates.round(2))
    # A structured dtype converts to tuples, which the garbage collector stops tracking. With lists, collection would
    # take several times as long as the rest of postprocessing.
    return rounded.view(_get_tuple_dtype(coordinates.shape[-1]))[..., 0].tolist()


def map_to_image(coordinates: NDArray[Any], transform: ResizeTransform) -> Any:
    """Map points [..., 2] or boxes [..., 4] from input pixels to image pixels, and apply `round_coordinates`."""
    return round_coordinates(transform.map_to_original(coordinates.astype(np.float64)))


def map_canvas_to_image(coordinates: NDArray[Any], transform: ResizeTransform) -> Any:
    """Apply `map_to_image` to coordinates that derive from receptive fields, which are on the model's canvas."""
    return map_to_image(coordinates - np.tile(transform.canvas_origin, coordinates.shape[-1] // 2), transform)
