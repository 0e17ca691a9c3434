"""Training statistics: a progress bar, TensorBoard scalars, and the history for the learning curve."""

import math
import sys
from pathlib import Path
from typing import Any

import torch
from ignite.engine import Events
from tqdm import tqdm

from ...errors import InputError
from .trainer import Trainer

LOG_INTERVAL = 10
MAX_NONFINITE_INTERVALS = 3


class TrainingDivergedError(InputError):
    """The loss or the weights are no longer finite."""

    def __init__(self, step: int, cause: str) -> None:
        super().__init__(
            f"Training stopped at step {step}: {cause}. Weights saved before that are kept. "
            "Try a lower --learning_rate, or --amp False."
        )


class TrainingStatsHandler:
    """Logs the mean losses of every ``LOG_INTERVAL`` steps, and stops a run whose loss stays non-finite.

    An interval is copied from the device without blocking and is logged when the next one ends, so that the host never
    waits for an idle GPU.

    Attributes:
        history: ``(step, value)`` points by name.
    """

    def __init__(self, log_directory: Path) -> None:
        self.log_directory = log_directory
        self.history: dict[str, list[tuple[int, float]]] = {}
        self._losses: dict[str, list[torch.Tensor]] = {}
        self._pending: tuple[int, float, dict[str, int], torch.Tensor, Any] | None = None
        self._nonfinite_count = 0
        self._progress_bar: Any = None
        self._writer: Any = None

    def attach(self, trainer: Trainer) -> None:
        """Register the handler on the events of ``trainer``."""
        trainer.add_event_handler(Events.STARTED, self._open_outputs)
        trainer.add_event_handler(Events.ITERATION_COMPLETED, self._collect_losses)

    def log_scalar(self, name: str, step: int, value: float) -> None:
        """Append ``(step, value)`` to ``history[name]``, and write it to TensorBoard."""
        self.history.setdefault(name, []).append((step, value))
        self._writer.add_scalar(name, value, step)

    def close(self) -> None:
        for resource in (self._progress_bar, self._writer):
            if resource is not None:
                resource.close()

    def _open_outputs(self, trainer: Trainer) -> None:
        from torch.utils.tensorboard import SummaryWriter

        purge_step = trainer.step + 1 if trainer.step else None
        self._writer = SummaryWriter(str(self.log_directory), purge_step=purge_step, flush_secs=10, max_queue=1000)
        self._progress_bar = tqdm(
            total=1.0,
            initial=trainer.progress,
            bar_format="{percentage:3.0f}%|{bar:24}| {elapsed} spent, {remaining} left{postfix}",
            mininterval=0.5 if sys.stderr.isatty() else 30,
            maxinterval=math.inf,
            miniters=0,
            smoothing=0.05,
        )

    def _collect_losses(self, trainer: Trainer) -> None:
        for name, value in trainer.state.output[0].items():
            self._losses.setdefault(name, []).append(value)
        is_last = trainer.finished or trainer.interrupted
        if trainer.step % LOG_INTERVAL == 0 or is_last:
            self._log_pending(trainer)
            values = torch.stack([value for group in self._losses.values() for value in group])
            copy, event = values.to("cpu", non_blocking=True), torch.cuda.Event() if values.is_cuda else None
            if event:
                event.record()
            counts = {name: len(group) for name, group in self._losses.items()}
            self._pending, self._losses = (trainer.step, trainer.scheduled_optimizer.lr, counts, copy, event), {}
            if is_last or event is None:
                self._log_pending(trainer)
        self._progress_bar.update(trainer.progress - self._progress_bar.n)

    def _log_pending(self, trainer: Trainer) -> None:
        if self._pending is None:
            return
        (step, lr, counts, values, event), self._pending = self._pending, None
        if event:
            event.synchronize()
        groups = values.nan_to_num(math.nan, math.nan, math.nan).split(list(counts.values()))
        means = {name: float(group.nanmean()) for name, group in zip(counts, groups, strict=True)}
        self._nonfinite_count = self._nonfinite_count + 1 if math.isnan(means["loss"]) else 0
        if self._nonfinite_count >= MAX_NONFINITE_INTERVALS or (self._nonfinite_count and trainer.finished):
            terms = ", ".join(name for name, value in means.items() if name != "loss" and math.isnan(value))
            raise TrainingDivergedError(step, f"the loss ({terms}) stays non-finite")
        for name, value in (means | {"learning rate": lr}).items():
            self.log_scalar(name, step, value)
        score = f", validation {self.history['validation'][-1][1]:.3f}" if "validation" in self.history else ""
        self._progress_bar.set_postfix_str(f"step {step}, loss {means['loss']:.3f}{score}", refresh=False)
