import os
import signal

import pytest
import torch
from hypothesis import settings

import deformserve.export  # noqa: F401  The import disables ONNX Runtime's telemetry.
from tests.support.fixtures import bundle, checkpoint, export_once, run_directory  # noqa: F401
from tests.support.server import start_server

# Triton reads this variable when a kernel is defined, and then interprets the kernel on CPU tensors.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

# A shell starts a background job with SIGINT ignored. Subprocesses inherit that, but not a handler.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def service(bundle):  # noqa: F811
    """Yield a shared server, on the GPU if there is one. Tests that inject faults start their own."""
    with start_server(bundle, precision="fp32", max_batch=4, workers=1) as server:
        yield server
