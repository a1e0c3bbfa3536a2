"""The baseline ONNX export, with preprocessing and postprocessing. It runs in each peer server's environment."""

import io
import os

import numpy as np
import onnxruntime
from PIL import Image

PORT, WORKER_COUNT = int(os.environ["PEER_PORT"]), int(os.environ["PEER_WORKERS"])
MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def open_session():
    """Open the model with one thread, because each core has its own worker."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(os.environ["PEER_MODEL"], options)


class BaselineModel:
    """Uses one core per worker and no batching, which is the baseline's fastest configuration on a CPU."""

    def __init__(self):
        self._session = open_session()

    def detect(self, encoded_image):
        image = Image.open(io.BytesIO(encoded_image)).convert("RGB")
        scale = 640 / max(image.size)
        width, height = (max(1, round(side * scale)) for side in image.size)
        resized = np.asarray(image.resize((width, height), Image.Resampling.BILINEAR), np.float32)
        pixels = np.zeros((1, 3, height + -height % 32, width + -width % 32), np.float32)
        pixels[0, :, :height, :width] = ((resized / 255 - MEAN) / STD).transpose(2, 0, 1)
        (boxes,), (scores,), (labels,) = self._session.run(
            None, {"pixels": pixels, "sizes": np.float32([[height, width]])}
        )
        keep_mask = scores >= 0.7
        return {
            "boxes": (boxes[keep_mask] / scale).tolist(),
            "scores": scores[keep_mask].tolist(),
            "labels": labels[keep_mask].tolist(),
        }
