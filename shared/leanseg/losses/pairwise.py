"""The losses of CFCN and C²FCN (Wang et al., Medical Image Analysis 2021)."""

from dataclasses import dataclass

import torch

from ..transforms.transfer import get_constant
from .dice import compute_soft_dice_loss, encode_one_hot, upcast_to_float32


def compute_proxy_targets(first: torch.Tensor, second: torch.Tensor, num_classes: int) -> torch.Tensor:
    """Encode the relation of two ``(batch, *size)`` labels as booleans ``(batch, proxy_channels, *size)``.

    For two classes, the channels are foreground in neither, in exactly one and in both. Otherwise channel ``k`` is the
    AND of class ``k``, including the background, and channel ``num_classes + k`` is its XOR.
    """
    if num_classes == 2:
        return encode_one_hot(first + second, 3)
    a, b = encode_one_hot(first, num_classes), encode_one_hot(second, num_classes)
    return torch.cat([a & b, a ^ b], 1)


@dataclass(frozen=True)
class PairwiseDiceLoss:
    """The paper's segmentation loss: softmax Dice of the foreground for two classes, otherwise summed sigmoid Dice."""

    def __call__(self, logits: torch.Tensor, label: torch.Tensor) -> torch.Tensor:
        logits, target = upcast_to_float32(logits), encode_one_hot(label, logits.shape[1])
        if logits.shape[1] == 2:
            return compute_soft_dice_loss(logits.softmax(1)[:, 1:], target[:, 1:], 1, 1).sum()
        return compute_soft_dice_loss(logits.sigmoid(), target, 1, 1).sum()


@dataclass(frozen=True, kw_only=True)
class ProxyLoss:
    """The sum over channels of the sigmoid Dice loss against :func:`compute_proxy_targets`.

    Args:
        binary_weights: the weights of the three proxy channels for two classes.
        softmax: use one softmax over the channels, in which a pixel's two XOR channels each have probability 0.5, and
            add cross-entropy. The paper uses independent sigmoids and Dice alone, which converges much more slowly.
        mean: divide by the number of channels, so that the loss does not grow with the number of classes.
    """

    binary_weights: tuple[float, float, float] = (1.0, 1.0, 1.0)
    softmax: bool = False
    mean: bool = False

    def __call__(
        self, logits: torch.Tensor, first: torch.Tensor, second: torch.Tensor, mask: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Compare ``(pairs, channels, *size)`` logits with two labels. Pixels outside ``mask`` are ignored."""
        logits, channels = upcast_to_float32(logits), logits.shape[1]
        target = compute_proxy_targets(first, second, 2 if channels == 3 else channels // 2).to(logits.dtype)
        if mask is not None:
            target = target * mask[:, None]
        if self.softmax:
            log_probs = logits.log_softmax(1)
            fractions = (1.0,) * 3 if channels == 3 else (1.0,) * (channels // 2) + (0.5,) * (channels // 2)
            target_mass = get_constant(fractions, logits).view(-1, *[1] * (logits.ndim - 2))
            probs, cross_entropy = (
                log_probs.exp() / target_mass,
                -(log_probs * (target * target_mass)).mean() * channels,
            )
        else:
            probs, cross_entropy = logits.sigmoid(), logits.new_zeros(())
        if mask is not None:
            probs, cross_entropy = probs * mask[:, None], cross_entropy / mask.float().mean().clamp(min=1e-6)
        terms = compute_soft_dice_loss(probs, target, 1, 1)
        terms = terms * get_constant(tuple(self.binary_weights), terms) if channels == 3 else terms
        return cross_entropy + (terms.mean() if self.mean else terms.sum())
