"""Trains SPP-net, Faster R-CNN and R-FCN, and fine-tunes the default detector's head. Start at `run.py`."""
