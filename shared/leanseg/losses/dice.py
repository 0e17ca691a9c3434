"""Soft Dice and cross-entropy."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from ..errors import InputError
from ..transforms.transfer import get_constant


def encode_one_hot(label: torch.Tensor, num_classes: int) -> torch.Tensor:
    """Convert class indices ``(batch, *size)`` to booleans ``(batch, num_classes, *size)``."""
    return label[:, None] == torch.arange(num_classes, device=label.device).view(-1, *[1] * (label.ndim - 1))


def upcast_to_float32(logits: torch.Tensor) -> torch.Tensor:
    """Return contiguous logits of at least float32. Reductions over a few channels are slow in channels-last layout."""
    return logits.to(torch.promote_types(logits.dtype, torch.float32)).contiguous()


def compute_soft_dice_loss(
    probs: torch.Tensor, target: torch.Tensor, smooth_nr: float, smooth_dr: float, per_image: bool = False
) -> torch.Tensor:
    """Compute ``1 - (2 Σ probs * target + smooth_nr) / (Σ probs + Σ target + smooth_dr)`` for each channel.

    Args:
        probs, target: ``(batch, channels, *size)``.
        per_image: return ``(batch, channels)``. Otherwise the sums include the batch, giving ``(channels,)``.
    """
    target = target.to(probs.dtype)
    intersection, denominator = (probs * target).flatten(2).sum(2), probs.flatten(2).sum(2) + target.flatten(2).sum(2)
    if not per_image:
        intersection, denominator = intersection.sum(0), denominator.sum(0)
    return 1 - (2 * intersection + smooth_nr) / (denominator + smooth_dr)


def get_class_weights(weights: Sequence[float] | None, reference: torch.Tensor) -> torch.Tensor | None:
    """Return ``weights`` as a tensor like ``reference``, after checking that there is one per channel."""
    if weights is not None and len(weights) != reference.shape[1]:
        raise InputError(f"{len(weights)} weights were given for {reference.shape[1]} channels, background included.")
    return None if weights is None else get_constant(tuple(weights), reference)


@dataclass(frozen=True, kw_only=True)
class DiceCELoss:
    """A weighted sum of the mean cross-entropy and the mean soft Dice loss of the foreground classes.

    Args:
        cross_entropy, dice: the weights of the two terms.
        smooth: the constants added to the numerator and the denominator of Dice.
        per_image: compute Dice for each image instead of over the whole batch.
        weights: the class weights of the cross-entropy, including the background.
    """

    cross_entropy: float = 1.0
    dice: float = 1.0
    smooth: tuple[float, float] = (1e-5, 1e-5)
    per_image: bool = False
    weights: Sequence[float] | None = None

    def __post_init__(self) -> None:
        if not (self.cross_entropy or self.dice):
            raise InputError("cross_entropy and dice are both 0, so the loss would be constant.")

    def __call__(
        self, logits: torch.Tensor, label: torch.Tensor, labeled_fraction: torch.Tensor | None = None
    ) -> torch.Tensor:
        """``labeled_fraction`` is the fraction of voxels that can add to the cross-entropy, if not all can."""
        log_probs = upcast_to_float32(logits).log_softmax(1)
        loss = self.cross_entropy * F.nll_loss(
            log_probs.flatten(2), label.flatten(1), get_class_weights(self.weights, log_probs)
        )
        if labeled_fraction is not None:
            loss = loss / labeled_fraction.clamp(min=1e-6)
        if not self.dice:
            return loss
        target = encode_one_hot(label, logits.shape[1])[:, 1:]
        return (
            loss
            + self.dice * compute_soft_dice_loss(log_probs[:, 1:].exp(), target, *self.smooth, self.per_image).mean()
        )
