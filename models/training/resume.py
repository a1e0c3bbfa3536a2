"""The file from which an interrupted run resumes."""

import hashlib
import io
import pickle
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import torch

from deformserve.models.atomic_write import write_atomically
from deformserve.models.errors import DeformserveError
from deformserve.models.migrations import RESUME_FORMAT_VERSION, migrate_resume_file
from deformserve.models.training.config import TrainingConfig
from deformserve.models.training.trainer import TrainerState


class ResumeState(NamedTuple):
    trainer_state: TrainerState
    normalize_labels: bool
    """The run's `normalize` argument to `load_validated_labels`, which determines its classes and anchors."""


class ResumeFile:
    """The resume file of one run, which `config` and the content of the annotation file identify."""

    def __init__(self, path: Path, config: TrainingConfig, annotations_path: Path) -> None:
        self.path = path
        digest = hashlib.sha256(annotations_path.read_bytes()).hexdigest()[:12]
        self._settings: dict[str, Any] = msgspec.structs.asdict(config) | {"annotations_digest": digest}

    def read_state(self) -> ResumeState | None:
        """Return the saved state, or None if the file does not exist.

        Raises:
            DeformserveError: if the file is corrupt, has a newer format, or belongs to a different run.
        """
        if not self.path.exists():
            return None
        try:
            content = migrate_resume_file(torch.load(self.path, "cpu", weights_only=True))
            if (version := content["format_version"]) > RESUME_FORMAT_VERSION:
                raise DeformserveError(
                    f"{self.path} has format version {version}, and the latest supported is {RESUME_FORMAT_VERSION}:"
                    " upgrade deformserve to read it"
                )
            saved_settings = content["settings"]
            state = ResumeState(TrainerState(**content["trainer_state"]), content["normalize_labels"])
        except (RuntimeError, EOFError, pickle.UnpicklingError, KeyError, TypeError) as error:
            raise DeformserveError(f"{self.path} is corrupt: delete it, and restart the run") from error
        for name, value in self._settings.items():
            if (saved_value := saved_settings.get(name)) != value:
                raise DeformserveError(
                    f"cannot resume from {self.path}: its {name} was {saved_value}, and is now {value}"
                )
        return state

    def write_state(self, state: ResumeState) -> None:
        """Replace the file atomically."""
        content = {
            "format_version": RESUME_FORMAT_VERSION,
            "settings": self._settings,
            "normalize_labels": state.normalize_labels,
            "trainer_state": state.trainer_state._asdict(),
        }
        torch.save(content, buffer := io.BytesIO())
        write_atomically(self.path, buffer.getbuffer())
