"""Decides which reduced precisions `auto` may select, from their detections on unlabeled images."""
