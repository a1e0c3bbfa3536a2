"""The optimizer, its learning-rate schedule, and one training step."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR

from deformserve.models.detector import Detector
from deformserve.models.errors import DeformserveError
from deformserve.models.precision import set_precision
from deformserve.models.training.batches import Sample
from deformserve.models.training.config import TrainingConfig

type LossFunction = Callable[[Detector, Sequence[Sample]], Tensor]

_WEIGHT_DECAY = 0.05
_MAX_GRADIENT_NORM = 5.0


class TrainerState(NamedTuple):
    step: int
    """The number of completed steps."""
    model_state: dict[str, Tensor]
    optimizer_state: dict[str, Any]


def compute_lr_factor(step: int, total_steps: int) -> float:
    """Return the learning-rate factor at `step`: linear warmup over 5% of `total_steps`, times cosine decay."""
    return min(1, (step + 1) / (total_steps / 20 + 1)) * (1 + math.cos(math.pi * step / total_steps)) / 2


class Trainer:
    def __init__(
        self,
        detector: Detector,
        compute_loss: LossFunction,
        config: TrainingConfig,
        lr_scale: float,
        state: TrainerState | None = None,
    ) -> None:
        """Prepare to train the parameters of `detector` that require gradients.

        Args:
            lr_scale: multiplies the learning rate of every parameter group.
            state: a result of `get_state`, to resume from.
        """
        set_precision(detector, torch.float32)
        self._detector, self._compute_loss, self._seed = detector, compute_loss, config.seed
        parameter_groups = [
            {"params": group.parameters, "lr": config.learning_rate * (group.lr_multiplier * lr_scale)}
            for group in detector.list_parameter_groups()
        ]
        self._optimizer = torch.optim.AdamW(parameter_groups, weight_decay=_WEIGHT_DECAY, fused=True)
        if state is not None:
            detector.load_state_dict(state.model_state)
            self._optimizer.load_state_dict(state.optimizer_state)
        # The schedule is a function of the step, so the scheduler has no other state to restore.
        self._scheduler = LambdaLR(
            self._optimizer,
            partial(compute_lr_factor, total_steps=config.steps),
            last_epoch=-1 if state is None else state.step - 1,
        )

    @property
    def step(self) -> int:
        """The number of completed steps."""
        return self._scheduler.last_epoch

    def get_state(self) -> TrainerState:
        """Return the current state. Its tensors are not copies."""
        return TrainerState(self.step, self._detector.state_dict(), self._optimizer.state_dict())

    def train_step(self, batch: Sequence[Sample]) -> float:
        """Update the weights from `batch`, and return its loss."""
        # Seeding each step makes a resumed run independent of the generator's earlier state.
        torch.manual_seed(self._seed << 32 | self.step)
        self._optimizer.zero_grad()
        (loss := self._compute_loss(self._detector, batch)).backward()
        gradient_norm = torch.nn.utils.clip_grad_norm_(self._detector.parameters(), _MAX_GRADIENT_NORM)
        if not (loss.isfinite() and gradient_norm.isfinite()):
            raise DeformserveError(
                f"the loss ({loss.item():g}) or its gradient norm ({gradient_norm.item():g}) is not finite at step"
                f" {self.step + 1}: try a lower --rate"
            )
        self._optimizer.step()
        self._scheduler.step()
        return loss.item()
