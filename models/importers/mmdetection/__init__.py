"""Reads MMDetection 2.x and 3.x checkpoints, with neither mmcv nor mmdet, and without running any of their code."""
