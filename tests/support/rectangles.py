"""Geometry for the tests of label positions."""


def compute_intersection_size(first, second):
    """Return the width and height of the intersection of two (x1, y1, x2, y2) rectangles, negative for a gap."""
    return tuple(min(first[axis + 2], second[axis + 2]) - max(first[axis], second[axis]) for axis in (0, 1))
