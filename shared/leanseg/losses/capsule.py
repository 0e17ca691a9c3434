"""The margin and reconstruction losses of 3DConvCaps (Tran, Vo-Ho and Le, ICPR 2022)."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from ..ranges import Fraction
from .dice import encode_one_hot, get_class_weights, upcast_to_float32


@dataclass(frozen=True, kw_only=True)
class MarginLoss:
    """The margin loss on the lengths of the class capsules.

    A length is taken over a capsule's components. The authors' code takes it along a spatial axis, which is an error.

    Args:
        present: the positive margin. Shorter capsules are penalized where their class is present.
        absent: the negative margin. Longer capsules are penalized where their class is absent.
        weights: the class weights, including the background.
    """

    present: Fraction = 0.7
    absent: Fraction = 0.3
    weights: Sequence[float] | None = None

    def __call__(self, lengths: torch.Tensor, label: torch.Tensor) -> torch.Tensor:
        """``lengths`` is ``(batch, classes, *size / 8)``. The target is each 8³ block's central 2³ labels."""
        batch_size, num_classes, depth, height, width = lengths.shape
        center_labels = label.reshape(batch_size, depth, 8, height, 8, width, 8)[:, :, 3:5, :, 3:5, :, 3:5]
        target = encode_one_hot(center_labels, num_classes).float().mean((3, 5, 7))
        return self.compute_from_soft_target(lengths, target, known_fraction=target.sum(1, keepdim=True))

    def compute_from_soft_target(
        self, lengths: torch.Tensor, target: torch.Tensor, known_fraction: torch.Tensor | float = 1.0
    ) -> torch.Tensor:
        """Compute the loss for class fractions ``target`` like ``lengths``, among a ``known_fraction`` of voxels."""
        lengths = upcast_to_float32(lengths)
        terms = target * F.relu(self.present - lengths) ** 2 / 2
        terms = terms + (known_fraction - target) * F.relu(lengths - self.absent) ** 2 / 4
        class_losses = terms.transpose(0, 1).flatten(1).mean(1)
        weights = get_class_weights(self.weights, lengths)
        return class_losses.sum() if weights is None else (class_losses * weights).sum() / weights.sum()


def compute_reconstruction_loss(
    output: torch.Tensor, image: torch.Tensor, sample_indices: torch.Tensor, batch_size: int
) -> torch.Tensor:
    """Return the batch mean of each sample's squared error per foreground voxel, which is 0 without foreground.

    Args:
        output, image: ``(voxels, channels)``.
        sample_indices: ``(voxels,)``, the batch index of each voxel, or -1 to ignore it.
    """
    sample_masks = sample_indices == torch.arange(batch_size, device=sample_indices.device)[:, None]
    errors = (upcast_to_float32(output) - image).square().sum(1)
    return ((sample_masks * errors).sum(1) / sample_masks.sum(1).clamp(min=1)).mean()
