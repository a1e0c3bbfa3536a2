"""Image discovery, and COCO annotations, results and AP. `detect --url` uses this package, so it imports no torch."""
