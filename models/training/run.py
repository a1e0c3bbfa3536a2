"""One training run, from an annotation file to a checkpoint."""

import fcntl
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch

from deformserve.models.atomic_write import write_to_unused_path
from deformserve.models.checkpoint import encode_checkpoint
from deformserve.models.data.reporting import LOG_REPORTER, Reporter
from deformserve.models.data.validation import load_validated_labels
from deformserve.models.errors import DeformserveError
from deformserve.models.training.batches import Sample
from deformserve.models.training.config import TrainingConfig
from deformserve.models.training.loader import open_batch_loader
from deformserve.models.training.resume import ResumeFile, ResumeState
from deformserve.models.training.tasks import build_training_task
from deformserve.models.training.trainer import Trainer

_SAVE_INTERVAL_SECONDS = 120
_LOSS_REPORT_COUNT = 20


class TrainingStoppedError(DeformserveError):
    """The caller stopped the run, and its resume file was written."""


def _resolve_device(name: str) -> torch.device:
    device_types = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]
    available_names = [*device_types, *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if name not in ("auto", *available_names):
        raise DeformserveError(f"device {name} is not available; available devices: {', '.join(available_names)}")
    return torch.device(device_types[-1] if name == "auto" else name)


@contextmanager
def _lock_output(output_path: Path) -> Iterator[None]:
    """Exclude other runs with the same `output_path`, which would overwrite and delete this run's resume file."""
    output_path.parent.mkdir(parents=True, exist_ok=True)
    # Creating the file also rejects an unwritable directory before the first step.
    with (lock_path := output_path.with_name(f".{output_path.name}.lock")).open("a") as lock_file:
        try:
            fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise DeformserveError(f"another run is training to {output_path}: choose another --output") from None
        except OSError:
            # Some cluster file systems have no locks. The checkpoint is still created exclusively.
            pass
        try:
            yield
        finally:
            lock_path.unlink(missing_ok=True)


def _run_training_loop(
    trainer: Trainer,
    batches: Iterable[Sequence[Sample]],
    total_steps: int,
    save_state: Callable[[], None],
    should_stop: Callable[[], bool],
    reporter: Reporter,
) -> None:
    losses, last_save_time = [], time.monotonic()
    with reporter.track_progress("Training", total_steps, trainer.step) as advance_progress:
        for batch in batches:
            losses.append(trainer.train_step(batch))
            advance_progress()
            if trainer.step * _LOSS_REPORT_COUNT % total_steps < _LOSS_REPORT_COUNT:
                reporter.report_status(f"Step {trainer.step}: loss {statistics.fmean(losses):.4f}")
                losses.clear()
            if time.monotonic() - last_save_time > _SAVE_INTERVAL_SECONDS:
                save_state()
                last_save_time = time.monotonic()
            if should_stop():
                save_state()
                raise TrainingStoppedError(f"Stopped after step {trainer.step}")


def train_to_file(
    config: TrainingConfig,
    annotations_path: Path,
    image_directory: Path,
    output_path: Path,
    *,
    resume: bool = False,
    device_name: str = "auto",
    max_pixels: int = sys.maxsize,
    reporter: Reporter = LOG_REPORTER,
    on_start: Callable[[], None] = lambda: None,
    should_stop: Callable[[], bool] = lambda: False,
) -> None:
    """Train a detector, and write its checkpoint. Until then, save the run periodically as `<output_path>.resume`.

    Args:
        annotations_path: an annotation file in COCO's format.
        output_path: must not exist.
        resume: continue from the resume file if it exists. Otherwise such a file is an error.
        device_name: auto, cpu, cuda or cuda:N.
        max_pixels: the pixel limit for each image.
        on_start: called before the first step, from which point the run has state to save.
        should_stop: called after each step.

    Raises:
        TrainingStoppedError: if `should_stop` returned true.
    """
    resume_path, device = output_path.with_name(f"{output_path.name}.resume"), _resolve_device(device_name)
    with _lock_output(output_path):
        if output_path.exists(follow_symlinks=False):
            raise DeformserveError(
                f"{output_path} exists, and is not overwritten: delete it, or choose another --output"
            )
        if resume_path.exists() and not resume:
            raise DeformserveError(
                f"{resume_path} contains an unfinished run: add --resume to continue it, or delete it"
            )
        resume_file = ResumeFile(resume_path, config, annotations_path)
        trainer_state, normalize_labels = resume_file.read_state() or (None, True)
        labels = load_validated_labels(
            annotations_path, image_directory, max_pixels=max_pixels, normalize=normalize_labels, reporter=reporter
        )
        detector, dataset, compute_loss, lr_scale = build_training_task(config, labels, max_pixels)
        trainer = Trainer(detector.to(device), compute_loss, config, lr_scale, trainer_state)

        def save_state() -> None:
            resume_file.write_state(ResumeState(trainer.get_state(), normalize_labels))

        on_start()
        with open_batch_loader(dataset, detector.spec.input, config, trainer.step) as batches:
            reporter.report_status(
                f"Training {config.family} on {len(dataset)} images, on {device}, from step {trainer.step}"
            )
            _run_training_loop(trainer, batches, config.steps, save_state, should_stop, reporter)
        written_path = write_to_unused_path(output_path, encode_checkpoint(detector.cpu()))
        resume_path.unlink(missing_ok=True)
    # An error prevents a script from exporting the other model as the result of this run.
    if written_path != output_path:
        raise DeformserveError(
            f"{output_path} was created during the run, and was not overwritten. The trained model is in {written_path}"
        )
