"""Detection from Python. `Client` calls a service; `deformserve.client.local.LocalDetector` runs in-process."""

from deformserve.client.detector import Detector, ImageSource
from deformserve.client.remote import Client, ServiceError
from deformserve.client.result import Result
from deformserve.service.schemas.errors import RequestError
from deformserve.service.schemas.model_info import Model
from deformserve.service.schemas.params import Choices
from deformserve.service.schemas.results import Detection, Sampling

__all__ = [
    "Choices",
    "Client",
    "Detection",
    "Detector",
    "ImageSource",
    "Model",
    "RequestError",
    "Result",
    "Sampling",
    "ServiceError",
]
