"""The interface between a method and the trainer."""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np
import torch
from pydantic import PositiveInt
from torch import nn

from ..data.labels.label import build_class_table
from ..data.sampling.cache import CachedCase, Targets
from ..data.sampling.patches import Batch
from ..data.sampling.training_data import TrainingData
from ..losses.partial import ClassMerger, PartialLabelLoss
from ..losses.stock import Loss, StockLoss, adapt_loss
from ..ranges import Fraction

Losses = dict[str, torch.Tensor]
LOG_ONLY_PREFIX = "watched/"


class Method(nn.Module):
    """Holds the deployed network and the modules that exist only in training.

    ``progress`` is the completed fraction of the run. A method keeps no state outside its ``state_dict`` and takes all
    random numbers from ``rng`` and torch, so that a run resumes exactly.

    Args:
        network: the network to train and deploy.
        data: the patch samplers of the run.
        batch_size: the number of labeled patches per step.
        foreground: the probability that a patch is centered on a foreground class.

    Attributes:
        uses: the splits other than the labeled cases that the method trains on: ``unlabeled``, ``source`` or both.
        replayable: whether a CUDA graph can capture ``forward``. It must then neither synchronize with the host nor
            read ``progress``.
        messages: sentences for the log and the model card, such as which part is disabled for lack of data.
        has_partial_labels: whether a batch's ``label`` can be negative, where the class is not known. Losses from
            :meth:`adapt_loss` handle that; a term that needs the class applies only where ``label >= 0``.
    """

    uses: ClassVar[tuple[str, ...]] = ()
    replayable = False

    def __init__(
        self, network: nn.Module, data: TrainingData, batch_size: PositiveInt = 8, foreground: Fraction = 0.5
    ) -> None:
        super().__init__()
        self.network, self.batch_size, self.foreground_prob = network, batch_size, foreground
        self.labeled = data.labeled
        self.messages: list[str] = []
        self.has_partial_labels = any(case.is_partial for case in self.labeled.cases)
        class_table = build_class_table(len(data.plan.classes), self.labeled.cases[0].class_sets)
        self.class_merger = ClassMerger(torch.from_numpy(class_table))

    def adapt_loss(self, loss: Loss) -> Loss:
        """Return the configured ``loss`` as a function of logits and a label, also if that is partial."""
        plan = self.labeled.plan
        adapted_loss = adapt_loss(loss, len(plan.classes), plan.spatial_dims)
        if isinstance(adapted_loss, StockLoss):
            self.replayable = False  # stock losses may synchronize with the host
        return PartialLabelLoss(adapted_loss, self.class_merger) if self.has_partial_labels else adapted_loss

    def derive(self, targets: Targets) -> Targets:
        """Compute auxiliary ``(slices, rows, columns)`` targets from a case's own. Patches include them."""
        return {}

    def set_training_cases(self, cases: Sequence[CachedCase]) -> None:
        """Replace the labeled cases for all later batches."""
        self.labeled = replace(self.labeled, cases=cases)

    def draw(self, rng: np.random.RandomState, progress: float) -> Batch:
        """Sample the next batch."""
        return self.labeled.sample_batch(rng, self.batch_size, self.foreground_prob)

    def forward(self, batch: Batch, progress: float) -> Losses:
        """Return weighted scalar losses, whose sum is minimized. Names that start with ``watched/`` are only logged."""
        raise NotImplementedError

    def after_step(self, step: int) -> None:
        """Run after the optimizer update with the zero-based index ``step``."""

    def stage(self, progress: float) -> tuple[int, float]:
        """Return the stage index and its learning rate factor. Each stage starts with a new optimizer."""
        return 0, 1.0
