"""The default detector's expected accuracy on the COCO validation images in ../shared."""

REFERENCE_AP = 37.1
"""Box AP of the reference implementation, in points."""
MAX_AP_LOSS = 0.4
"""The tolerance for every runtime and precision, in points."""
