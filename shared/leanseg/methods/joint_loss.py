"""Joint segment-level and pixel-wise losses (Yan, Yang and Cheng, IEEE TBME 65(9), 2018)."""

import numpy as np
from pydantic import PositiveInt
from torch import nn

from ..data.labels.label import UNKNOWN
from ..data.sampling.cache import Targets
from ..data.sampling.patches import Batch
from ..data.sampling.training_data import TrainingData
from ..errors import InputError
from ..losses import PixelLoss, SegmentLoss
from ..networks.vessel import TwoHeads
from ..ranges import Fraction
from ..transforms.vessel_segments import VesselSegments
from .base import Loss, Losses, Method

_MAX_RESAMPLING_ATTEMPTS = 5


class JointLoss(Method):
    """The two heads of a ``TwoHeads`` network get the segment-level and the pixel-wise loss. One head gets both.

    Args:
        segments: computes each label's segments and search ranges.
        segment_loss: ``None`` disables it, which is the baseline.
        fused_loss: an additional loss on the network's final output. The paper has none.
        loss: replaces ``fused_loss``, so that ``method#loss`` sets the loss on the final output as in other methods.
        least_field: patches with a smaller fraction of pixels inside the field of view are sampled again.
    """

    def __init__(
        self,
        network: nn.Module,
        data: TrainingData,
        *,
        segments: VesselSegments,
        segment_loss: SegmentLoss | None,
        pixel_loss: PixelLoss,
        fused_loss: Loss | None = None,
        loss: Loss | None = None,
        batch_size: PositiveInt = 8,
        foreground: Fraction = 0.5,
        least_field: Fraction = 0.0,
    ) -> None:
        super().__init__(network, data, batch_size, foreground)
        if data.plan.spatial_dims != 2:
            raise InputError("The segment-level loss works on slices. Set the planner's spatial_dims to 2.")
        if isinstance(network, TwoHeads) and segment_loss is None:
            raise InputError("The network TwoHeads needs a segment_loss for its segment head. Use --variant baseline.")
        if not isinstance(network, TwoHeads) and segment_loss is not None:
            self.messages.append("The network has one output head, which gets both the segment and the pixel loss.")
        self.replayable = segment_loss is None or segment_loss.mode == "reference"
        self.segment_loss, self.pixel_loss = segment_loss, pixel_loss
        output_loss = fused_loss if loss is None else loss
        self.loss = None if output_loss is None else self.adapt_loss(output_loss)
        self.segments, self.min_fov_fraction = segments, least_field
        data.add_targets(self.labeled.cases, self.derive)

    def derive(self, targets: Targets) -> Targets:
        fov_mask = targets.get("field", np.ones_like(targets["label"]))
        if self.segment_loss is None:
            return {"field": fov_mask}
        ranges, skeleton = map(
            np.stack, zip(*map(self.segments, targets["label"], fov_mask * (targets["label"] >= 0)), strict=True)
        )
        skeleton_target = {"skeleton": skeleton} if self.segment_loss.mode == "predicted" else {}
        return {"field": fov_mask, "ranges": ranges} | skeleton_target

    def draw(self, rng: np.random.RandomState, progress: float) -> Batch:
        batch = super().draw(rng, progress)
        for _ in range(_MAX_RESAMPLING_ATTEMPTS if self.min_fov_fraction else 0):
            rejected = batch["field"].flatten(1).float().mean(1) < self.min_fov_fraction
            if not rejected.any():
                break
            for name, replacement in self.labeled.sample_batch(rng, int(rejected.sum()), self.foreground_prob).items():
                batch[name][rejected] = replacement
        return batch

    def forward(self, batch: Batch, progress: float) -> Losses:
        label, fov_mask, losses = batch["label"], batch["field"], {}
        if isinstance(self.network, TwoHeads):
            segment_logits, pixel_logits = self.network.predict_heads(batch["image"])
            logits = pixel_logits if self.loss is None else self.network.fuse_heads(segment_logits, pixel_logits)
        else:
            logits = segment_logits = pixel_logits = self.network(batch["image"])
        classes = label
        if self.has_partial_labels:
            fov_mask = fov_mask * (label != UNKNOWN)
            segment_logits, classes = self.class_merger(segment_logits, label)
            pixel_logits, _ = self.class_merger(pixel_logits, label)
        if self.segment_loss is not None:
            losses["segment"] = self.segment_loss(
                segment_logits, classes, batch["ranges"], batch.get("skeleton"), fov_mask
            )
        losses["pixel"] = self.pixel_loss(pixel_logits, classes, fov_mask)
        if self.loss is not None:
            losses["fused"] = self.loss(logits, label)
        return losses
