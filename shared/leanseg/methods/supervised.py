"""Plain supervised training, for any network."""

from pydantic import PositiveInt
from torch import nn

from ..data.sampling.patches import Batch
from ..data.sampling.training_data import TrainingData
from ..ranges import Fraction
from .base import Loss, Losses, Method


class Supervised(Method):
    """Minimizes one segmentation loss on independent patches of the labeled cases.

    Args:
        loss: the segmentation loss.
        batch_size, foreground: as in :class:`Method`.
    """

    replayable = True

    def __init__(
        self,
        network: nn.Module,
        data: TrainingData,
        *,
        loss: Loss,
        batch_size: PositiveInt = 8,
        foreground: Fraction = 0.5,
    ) -> None:
        super().__init__(network, data, batch_size, foreground)
        self.loss = self.adapt_loss(loss)

    def forward(self, batch: Batch, progress: float) -> Losses:
        return {"segmentation": self.loss(self.network(batch["image"]), batch["label"])}
