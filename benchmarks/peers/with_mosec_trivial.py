"""mosec with the trivial model of benchmarks/trivial_model.py, and the work that deformserve does around it.

One stage with a process for each core is its fastest configuration here: with no model cost to share, batching would
only add waiting, and a separate decode stage would send the pixels through two more sockets.
"""

import io
import sys
import warnings

import mosec
import msgspec
import numpy as np
from baseline_model import PORT, WORKER_COUNT, open_session
from PIL import Image

warnings.filterwarnings("ignore", "IPC data")


class DetectWorker(mosec.Worker):
    """The request body is one encoded image."""

    def __init__(self):
        self._session = open_session()

    def deserialize(self, data):
        return [data]

    def serialize(self, data):
        return msgspec.json.encode(data)

    def forward(self, data):
        return {"results": list(map(self._detect_objects, data))}

    def _detect_objects(self, encoded_image):
        image = Image.open(io.BytesIO(encoded_image))
        (original_width, original_height), scale = image.size, 640 / max(image.size)
        width, height = size = tuple(max(1, round(side * scale)) for side in image.size)
        image.draft("RGB", size)
        if image.mode != "RGB":
            image = image.convert("RGB")
        if image.size != size:
            image = image.resize(size, Image.Resampling.BILINEAR)
        pixels = np.zeros((1, height + -height % 32, width + -width % 32, 3), np.uint8)
        pixels[0, :height, :width] = np.asarray(image)
        (boxes,), (scores,), (labels,) = self._session.run(
            ["boxes", "scores", "labels"], {"pixels": pixels, "sizes": np.int64([[height, width]])}
        )
        keep_mask = scores >= 0.5
        rows = labels[keep_mask].tolist(), scores[keep_mask].tolist(), (boxes[keep_mask] / scale).tolist()
        detections = [{"label_id": label, "score": score, "box": box} for label, score, box in zip(*rows, strict=True)]
        return {"width": original_width, "height": original_height, "detections": detections}


class DetectManyWorker(DetectWorker):
    """The request body is a MessagePack list of encoded images, the format that mosec recommends for binary data."""

    def deserialize(self, data):
        return msgspec.msgpack.decode(data)


if __name__ == "__main__":
    sys.argv += ["--address", "127.0.0.1", "--port", str(PORT), "--timeout", "300000", "--log-level", "error"]
    server = mosec.Server()
    server.register_runtime(
        {
            route: [mosec.Runtime(worker, num=WORKER_COUNT, timeout=300)]
            for route, worker in {"/detect": DetectWorker, "/detect/many": DetectManyWorker}.items()
        }
    )
    server.run()
