import os
import sys
from pathlib import Path

import bentoml
from baseline_model import PORT, WORKER_COUNT, BaselineModel


@bentoml.service(workers=WORKER_COUNT, traffic={"timeout": 300}, logging={"access": {"enabled": False}})
class DetectService:
    def __init__(self):
        self.model = BaselineModel()

    @bentoml.api
    def detect(self, file: Path) -> dict:
        return self.model.detect(file.read_bytes())


if __name__ == "__main__":
    command = ["serve", "with_bentoml:DetectService", "--host", "127.0.0.1", "--port", str(PORT), "--do-not-track"]
    os.execv(sys.executable, [sys.executable, "-m", "bentoml", *command])
