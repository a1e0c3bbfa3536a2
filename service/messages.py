"""The messages between the API process and a worker, encoded as length-prefixed MessagePack.

A frame to a worker is one message, followed by its image if it is a job. A frame from a worker is a list of messages,
so that the results of a batch wake the API process once.
"""

import struct
from collections.abc import Sequence
from typing import BinaryIO

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from deformserve.export.bundle import Bundle
from deformserve.export.runtime.target import ExecutionTarget
from deformserve.service.observability.logs import LogFormat
from deformserve.service.schemas.params import DetectParams

FRAME_HEADER = struct.Struct("<I")
"""The size of the frame's body, in bytes."""
_TO_WORKER_HEADER = struct.Struct("<II")
"""The sizes of the message and of the image, in bytes."""


class _Message(Struct, tag=True, array_like=True, frozen=True):
    pass


class WorkerConfig(_Message, frozen=True):
    """The first message to a worker."""

    bundle: Bundle
    targets: list[ExecutionTarget]
    """In order of preference."""
    thread_count: int
    decode_process_count: int
    max_batch_size: int
    max_inflight_jobs: int
    max_pixels: int
    log_level: str
    log_format: LogFormat


class InferenceJob(_Message, frozen=True):
    """One image of a request."""

    id: int
    name: str | None
    """The image's file name."""
    params: DetectParams
    image: bytes
    """Encoded, as the client sent it."""
    request_id: str | None = None


class CancelJob(_Message, frozen=True):
    id: int


class Ping(_Message, frozen=True):
    """A liveness check, which the worker echoes."""


class WorkerReady(_Message, frozen=True):
    target: ExecutionTarget


class StartFailed(_Message, frozen=True):
    reason: str


class Timings(Struct, array_like=True):
    """The duration of each stage of a job. The rest of its latency is queue time."""

    decode_seconds: float = 0.0
    infer_seconds: float = 0.0
    draw_seconds: float | None = None


class JobResult(_Message, frozen=True):
    id: int
    body: bytes
    """One result as JSON, or the encoded overlay if `response_image_format` is set."""
    timings: Timings


class JobFailed(_Message, frozen=True):
    id: int
    status: int
    """The HTTP status code."""
    code: str
    message: str


class JobCancelled(_Message, frozen=True):
    """A cancelled job that was not run."""

    id: int


class JobDeferred(_Message, frozen=True):
    """The job is a large image, and has moved to a separate queue so that it does not delay small images."""

    id: int


class BatchStats(_Message, frozen=True):
    best_scores: list[float]
    """The highest score in each image of the batch."""
    offset_cells: float | None
    """The mean offset in the first image, in feature map cells. None unless the batch was sampled for this metric."""


class OutOfMemory(_Message, frozen=True):
    """A batch ran out of memory, and its jobs are being retried in smaller batches."""


ToWorker = WorkerConfig | InferenceJob | CancelJob | Ping
FromWorker = (
    WorkerReady | StartFailed | JobResult | JobFailed | JobCancelled | JobDeferred | BatchStats | OutOfMemory | Ping
)

_decode_to_worker = msgspec.msgpack.Decoder(ToWorker).decode
decode_from_worker = msgspec.msgpack.Decoder(list[FromWorker]).decode
_encoder = msgspec.msgpack.Encoder()


def encode_from_worker(messages: Sequence[FromWorker]) -> bytearray:
    """Return `messages` as MessagePack, prefixed with its size."""
    buffer = bytearray(FRAME_HEADER.size)
    _encoder.encode_into(messages, buffer, FRAME_HEADER.size)
    FRAME_HEADER.pack_into(buffer, 0, len(buffer) - FRAME_HEADER.size)
    return buffer


def encode_to_worker(message: ToWorker) -> tuple[bytes, bytes]:
    """Return the buffers to write. A job's image is the second, so neither process copies it."""
    image = b""
    if isinstance(message, InferenceJob):
        image, message = message.image, replace(message, image=b"")
    encoded_message = _encoder.encode(message)
    return _TO_WORKER_HEADER.pack(len(encoded_message), len(image)) + encoded_message, image


def _read_exactly(stream: BinaryIO, byte_count: int) -> bytes:
    if len(data := stream.read(byte_count)) < byte_count:
        raise EOFError(f"the stream ended after {len(data)} of {byte_count} bytes")
    return data


def read_to_worker(stream: BinaryIO) -> ToWorker:
    """Read the output of `encode_to_worker` from a buffered `stream`, or raise `EOFError`."""
    message_size, image_size = _TO_WORKER_HEADER.unpack(_read_exactly(stream, _TO_WORKER_HEADER.size))
    message: ToWorker = _decode_to_worker(_read_exactly(stream, message_size))
    return replace(message, image=_read_exactly(stream, image_size)) if isinstance(message, InferenceJob) else message
