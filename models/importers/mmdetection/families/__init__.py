"""One module for each group of MMDetection's model types: its config sections, their conversion and its weights."""
