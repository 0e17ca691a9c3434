"""The segment-level and pixel-wise vessel losses (Yan, Yang and Cheng, IEEE TBME 2018). For any 2D network."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F

from ..transforms.thinning import thin_mask
from ..transforms.transfer import is_async_device
from .dice import upcast_to_float32


def _compute_weighted_cross_entropy(
    logits: torch.Tensor, label: torch.Tensor, weight: torch.Tensor, fov_mask: torch.Tensor | None
) -> torch.Tensor:
    """The sum is divided by the number of pixels in the field of view, not by the sum of the weights."""
    terms = F.cross_entropy(logits, label, reduction="none") * weight
    return terms.mean() if fov_mask is None else (terms * fov_mask).sum() / fov_mask.sum().clamp(min=1)


@dataclass(frozen=True, kw_only=True)
class PixelLoss:
    """Cross-entropy with the weight ``vessel`` for foreground pixels and ``background`` for the others."""

    vessel: float = 0.9
    background: float = 0.1

    def __call__(self, logits: torch.Tensor, label: torch.Tensor, fov_mask: torch.Tensor | None = None) -> torch.Tensor:
        return _compute_weighted_cross_entropy(
            upcast_to_float32(logits), label, torch.where(label > 0, self.vessel, self.background), fov_mask
        )


@dataclass(frozen=True, kw_only=True)
class SegmentLoss:
    """Cross-entropy, weighted around each segment by one plus the relative error of its predicted thickness.

    ``ranges`` and ``skeleton`` come from :class:`~leanseg.transforms.vessel_segments.VesselSegments` and must have had
    the same spatial transforms as the label. The weights have no gradient. All foreground classes count as vessel.

    Args:
        mode: ``reference`` divides the predicted area by the label's skeleton length, without host synchronization.
            ``predicted`` uses the prediction's skeleton, as the authors' code does, which needs thinning on the CPU.
        vessel, near, far: the weights of vessel pixels, and of background pixels inside and outside the search ranges.
        cap: the maximum mismatch ratio, because a crop can leave only a few pixels of a segment.
        adaptive: if false, every segment's weight is 1, which is the control experiment.
    """

    mode: Literal["reference", "predicted"] = "reference"
    vessel: float = 0.8
    near: float = 0.35
    far: float = 0.2
    cap: float = 4.0
    adaptive: bool = True

    def __call__(
        self,
        logits: torch.Tensor,
        label: torch.Tensor,
        ranges: torch.Tensor,
        skeleton: torch.Tensor | None = None,
        fov_mask: torch.Tensor | None = None,
    ) -> torch.Tensor:
        logits, y_true, in_range = upcast_to_float32(logits), label > 0, ranges > 0
        weight = torch.where(y_true, self.vessel, torch.where(in_range, self.near, self.far))
        if self.adaptive:
            scores = logits.detach()
            y_pred = scores[:, 1:].amax(1) >= scores[:, 0]
            weight = weight * (
                1 + torch.where(in_range, self.compute_mismatch(y_pred, y_true, ranges, skeleton), y_pred & ~y_true)
            )
        return _compute_weighted_cross_entropy(logits, label, weight, fov_mask)

    def compute_mismatch(
        self, y_pred: torch.Tensor, y_true: torch.Tensor, ranges: torch.Tensor, skeleton: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Return the mismatch ratio of each pixel's segment. All tensors are ``(batch, rows, columns)``.

        Args:
            y_pred, y_true: the boolean predicted and reference masks.
            ranges: the id of the segment whose search range contains each pixel.
            skeleton: the boolean skeleton of ``y_true``, which the mode ``reference`` does not use.
        """
        ids = ranges.flatten(1)
        num_ids = 2**18 if is_async_device(ids) else int(ids.max()) + 1

        def count_per_segment(mask: torch.Tensor) -> torch.Tensor:
            return torch.zeros(len(ids), num_ids, device=ids.device).scatter_add_(1, ids, mask.flatten(1).float())

        true_area, predicted_area = count_per_segment(y_true), count_per_segment(y_pred)
        if self.mode == "reference":
            ratio = torch.where(true_area > 0, (predicted_area - true_area).abs() / true_area, predicted_area > 0)
        else:
            if skeleton is None:
                raise ValueError("mode='predicted' needs the argument skeleton, which is None.")
            predicted_skeleton = torch.from_numpy(np.stack([thin_mask(mask) for mask in y_pred.cpu().numpy()])).to(
                ids.device
            )
            true_length, predicted_length = count_per_segment(skeleton), count_per_segment(predicted_skeleton)
            relative_thickness = torch.where(
                predicted_length > 0.8 * true_length, predicted_area * true_length / (predicted_length * true_area), 0
            )
            ratio = torch.where((true_length > 0) & (true_area > 0), (relative_thickness - 1).abs(), 0)
        return ratio.clamp(max=self.cap).gather(1, ids).view_as(ranges) * (ranges > 0)
