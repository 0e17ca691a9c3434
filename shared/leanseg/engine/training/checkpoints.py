"""Periodic validation and checkpoints, so that a run can be resumed whenever it stops."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ignite.engine import Events

from ...data.planning.plan import check_format
from ..weights import Weights, copy_state_dict, is_finite, load_tensors, save_tensors
from .stats import TrainingDivergedError, TrainingStatsHandler
from .trainer import Trainer

CHECKPOINT_FORMAT = 1
SAVE_INTERVAL_SECONDS = 30.0
_VALIDATION_COUNT = 10


def load_checkpoint(path: Path) -> dict[str, Any]:
    """Read a checkpoint onto the CPU, and refuse an unsupported ``format_version``."""
    checkpoint = load_tensors(path)
    check_format(path, checkpoint.get("format_version"), CHECKPOINT_FORMAT)
    return checkpoint


class CheckpointHandler:
    """Validates and saves at each tenth of the budget, and also saves every ``SAVE_INTERVAL_SECONDS``.

    Args:
        save_weights_fn: receives the weights with the best validation score or, without validation, the latest ones.
        validate_fn: returns the validation score of the current weights.
    """

    def __init__(
        self,
        path: Path,
        save_weights_fn: Callable[[Weights], None],
        validate_fn: Callable[[], float] | None,
        stats_handler: TrainingStatsHandler,
    ) -> None:
        self.path, self.save_weights_fn, self.validate_fn = path, save_weights_fn, validate_fn
        self.stats_handler = stats_handler
        self.best: dict[str, Any] = {}
        self._validation_index = 0
        self._save_time = time.monotonic()

    def attach(self, trainer: Trainer) -> None:
        """Register the handler on the events of ``trainer``."""
        trainer.add_event_handler(Events.STARTED, self._on_start)
        trainer.add_event_handler(Events.ITERATION_COMPLETED, self._on_step_end)

    def load_checkpoint_state(self, checkpoint: dict[str, Any]) -> None:
        """Restore the best validation result and the loss history from ``checkpoint``."""
        self.best, self.stats_handler.history = checkpoint["best"], checkpoint["history"]

    def get_best_state_dict(self, trainer: Trainer) -> Weights:
        """Return the weights with the best validation score or, without one, a copy of the current weights."""
        return self.best.get("weights") or copy_state_dict(trainer.method.network)

    def _on_start(self, trainer: Trainer) -> None:
        self._validation_index = int(trainer.progress * _VALIDATION_COUNT)

    def _on_step_end(self, trainer: Trainer) -> None:
        index = int(trainer.progress * _VALIDATION_COUNT)
        is_due, is_last = index > self._validation_index, trainer.finished or trainer.interrupted
        if not (is_due or is_last or time.monotonic() - self._save_time >= SAVE_INTERVAL_SECONDS):
            return
        self._validation_index = index
        if not is_finite(trainer.method.state_dict()):
            raise TrainingDivergedError(trainer.step, "the network's weights or statistics are no longer finite")
        if is_due and self.validate_fn:
            score = self.validate_fn()
            trainer.method.train()
            self.stats_handler.log_scalar("validation", trainer.step, score)
            if score >= self.best.get("score", 0):
                self.best = {"score": score, "step": trainer.step, "weights": copy_state_dict(trainer.method.network)}
        extras = {"format_version": CHECKPOINT_FORMAT, "best": self.best, "history": self.stats_handler.history}
        save_tensors(trainer.get_checkpoint_state() | extras, self.path)
        self.save_weights_fn(self.get_best_state_dict(trainer))
        self._save_time = time.monotonic()
