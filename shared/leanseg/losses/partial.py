"""Apply a loss for whole labels to partial ones, by marginalizing over the classes that are still possible."""

from collections.abc import Callable

import torch
from torch import nn

from .dice import DiceCELoss, upcast_to_float32

_SATURATED_LOGIT = 60.0


class ClassMerger(nn.Module):
    """Rewrites logits and a partial label so that each voxel has one class.

    The possible classes of a voxel are merged into the first of them, whose probability becomes their sum (the
    marginal loss of Shi et al., Medical Image Analysis 70, 2021). Where every class is possible, the logits become a
    constant that is certain of the background, so those voxels add no loss and have a gradient of exactly zero.

    Args:
        class_table: boolean ``(values, classes)``, indexed by label value; see ``build_class_table``.
    """

    class_table: torch.Tensor
    merged_classes: torch.Tensor
    unknown_logits: torch.Tensor

    def __init__(self, class_table: torch.Tensor) -> None:
        super().__init__()
        class_count = class_table.shape[1]
        self.has_class_sets = len(class_table) > class_count + 1
        self.register_buffer("class_table", class_table, persistent=False)
        self.register_buffer("merged_classes", class_table.byte().argmax(1), persistent=False)
        self.register_buffer("unknown_logits", _SATURATED_LOGIT * (2 * torch.eye(class_count)[0] - 1), persistent=False)

    def forward(self, logits: torch.Tensor, label: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Take ``(batch, classes, *size)`` logits and a ``(batch, *size)`` label, and return them with equal shapes."""
        logits, merged_label = upcast_to_float32(logits), self.merged_classes[label]
        if self.has_class_sets:
            is_possible = self.class_table[label].movedim(-1, 1).contiguous()
            excluded = logits.detach().amin(1, keepdim=True) - _SATURATED_LOGIT
            total = torch.where(is_possible, logits, excluded).logsumexp(1, keepdim=True)
            logits = torch.where(is_possible, excluded, logits).scatter(1, merged_label[:, None], total)
        unknown_logits = self.unknown_logits.to(logits.dtype).view(-1, *[1] * (label.ndim - 1))
        return torch.where(label[:, None] == -1, unknown_logits, logits), merged_label


class PartialLabelLoss(nn.Module):
    """Calls a loss for whole labels on the result of a :class:`ClassMerger`."""

    def __init__(self, loss: Callable[[torch.Tensor, torch.Tensor], torch.Tensor], merger: ClassMerger) -> None:
        super().__init__()
        self.loss, self.merger = loss, merger

    def forward(self, logits: torch.Tensor, label: torch.Tensor) -> torch.Tensor:
        """Return the loss of ``(batch, classes, *size)`` logits and a ``(batch, *size)`` partial label."""
        merged_logits, merged_label = self.merger(logits, label)
        if isinstance(self.loss, DiceCELoss):
            return self.loss(merged_logits, merged_label, labeled_fraction=(label != -1).float().mean())
        return self.loss(merged_logits, merged_label)
