"""Loads the model, and passes the API process's messages to the pipeline."""

import gc
import logging
import os
import threading
from typing import NoReturn

from deformserve.export.runtime.load import load_first_usable
from deformserve.service.messages import CancelJob, InferenceJob, Ping, StartFailed, WorkerConfig, WorkerReady
from deformserve.service.observability.logs import start_background_logging
from deformserve.service.worker.batcher import BatchLimit
from deformserve.service.worker.connection import ApiConnection
from deformserve.service.worker.decode_pool import DecodePool
from deformserve.service.worker.pipeline import Pipeline
from deformserve.service.worker.pixel_budget import PixelBudget
from deformserve.service.worker.warmup import list_warmup_shapes, warm_up_runtime


class Worker:
    """The model runs on its own thread, so that pings get replies while the model is busy."""

    def __init__(self, connection: ApiConnection) -> None:
        self._connection = connection
        self._pipeline: Pipeline
        """Set before `WorkerReady` is sent, and so before any job arrives."""

    def handle_messages(self) -> None:
        """Handle messages from the API process until the socket closes. Call this from the main thread."""
        for message in self._connection.receive_messages():
            match message:
                case InferenceJob():
                    self._pipeline.submit_job(message)
                case CancelJob():
                    self._pipeline.cancel_job(message.id)
                case Ping():
                    self._connection.send(message)
                case WorkerConfig():
                    self._start_model(message)

    def _start_model(self, config: WorkerConfig) -> None:
        pixel_budget, decode_pool = PixelBudget(config.max_pixels, config.decode_process_count > 0), None
        if config.decode_process_count:
            # A garbage collection in a forked process would otherwise copy the pages of all inherited objects.
            gc.freeze()
            decode_pool = DecodePool(
                config.bundle.manifest.spec.input,
                config.decode_process_count,
                config.max_inflight_jobs,
                pixel_budget.decode_pool_pixels,
            )
        start_background_logging(config.log_level, config.log_format)
        threading.Thread(target=self._run_model, args=(config, pixel_budget, decode_pool), daemon=True).start()

    def _run_model(self, config: WorkerConfig, pixel_budget: PixelBudget, decode_pool: DecodePool | None) -> NoReturn:
        """Load the model and run the pipeline. Exit the process if loading fails."""
        batch_limit = BatchLimit(config.max_batch_size)
        try:
            target, runtime = load_first_usable(config.bundle, config.targets, config.thread_count)
            # On a GPU, each new input shape requires kernel selection and CUDA graph capture.
            # On the CPU, the parity check is sufficient warmup.
            if target.gpu is not None:
                warm_up_runtime(runtime, list_warmup_shapes(config.bundle.manifest.spec.input), batch_limit)
        except Exception as error:
            logging.shutdown()
            self._connection.send(StartFailed(str(error)))
            os._exit(1)
        self._pipeline = Pipeline(config, runtime, batch_limit, pixel_budget, decode_pool, self._connection)
        # Otherwise each full garbage collection would traverse all of torch's objects, which takes 0.1 s.
        gc.freeze()
        self._connection.send(WorkerReady(target))
        self._pipeline.run()
