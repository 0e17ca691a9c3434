"""CS-CADA: contrastive semi-supervised cross-anatomy domain adaptation (Gu et al., IEEE TMI 42(1), 2023)."""

import copy
import math
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import PositiveFloat, PositiveInt
from torch import nn

from ..data.sampling.patches import Batch
from ..data.sampling.training_data import TrainingData
from ..errors import InputError
from ..losses import CrossDomainContrast
from ..losses.dice import upcast_to_float32
from ..networks.blocks import EncoderDecoder, Features, require_inner_features
from ..networks.domains import (
    SOURCE,
    TARGET,
    DomainBatchNorm,
    DomainSubBatch,
    ProjectionHead,
    add_domain_norms,
    set_sub_batches,
)
from ..networks.ema import ExponentialMovingAverage
from ..ranges import Fraction
from ..transforms.augment import apply_cutmix, sample_cutmix_masks
from ..transforms.transfer import to_device
from .base import Loss, Losses, Method

_MAX_MERGED_PIXELS = 2**18


def compute_rampup(progress: float) -> float:
    """Return the factor on the consistency weight, which rises to 1 at ``progress`` 1."""
    return math.exp(-5 * (1 - min(progress, 1)) ** 2)


def compute_ema_decay(step: int, max_decay: float = 0.99) -> float:
    """Return the teacher's decay. Early steps give an arithmetic mean, so that the initial weights have no effect."""
    return min(1 - 1 / (step + 1), max_decay)


class CSCADA(Method):
    """Domain-specific batch norm for a labeled source domain, a mean teacher, and a cross-domain contrastive loss.

    Cross-domain sub-batches stop at the bottleneck. Small sub-batches pass through the convolutions as one batch; for
    large ones, splitting and concatenating at each norm costs more than that saves. Only the contrastive loss needs
    the network's inner features.

    Args:
        loss: the segmentation loss.
        contrast, contrast_weight, projection: the contrastive loss, its weight, and a factory for its projection head.
        batch_size, unlabelled_size, source_size: the labeled, unlabeled and source patches per step. 0 disables either
            of the last two.
        target_from, source_until: the fractions of the run at which target labels start and source labels stop.
        source_weight: the weight of the source's segmentation loss, relative to the target's.
        domain_norms: if false, both domains share each batch norm and there is no contrastive loss.
        consistency_weight, momentum: the final weight of the consistency loss, and the teacher's EMA decay.
        teacher_from, ramp_until: the fractions of the run at which the consistency loss starts and reaches its weight.
        teacher_noise, student_noise: standard deviations of Gaussian noise on unlabeled images, clipped at four sigma.
        strong_views: not in the paper. If above 0, the student's unlabeled images get CutMix and intensity augmentation
            scaled by this factor, and ``loss`` compares its logits with the teacher's classes. The teacher then uses
            averaged running statistics, because those of a small batch produce false positives in empty patches.
    """

    uses = ("unlabeled", "source")
    replayable = True

    def __init__(
        self,
        network: nn.Module,
        data: TrainingData,
        *,
        loss: Loss,
        contrast: CrossDomainContrast,
        projection: Callable[[int], nn.Module] = ProjectionHead,
        batch_size: PositiveInt = 6,
        unlabelled_size: int = 6,
        source_size: int = 12,
        foreground: Fraction = 0.5,
        target_from: Fraction = 0.0,
        source_until: Fraction = 1.0,
        source_weight: float = 1.0,
        domain_norms: bool = True,
        contrast_weight: float = 0.1,
        consistency_weight: float = 0.1,
        teacher_from: Fraction = 0.0,
        ramp_until: PositiveFloat = 1.0,
        momentum: Fraction = 0.99,
        teacher_noise: float = 0.05,
        student_noise: float = 0.0,
        strong_views: float = 0.0,
    ) -> None:
        super().__init__(network, data, batch_size, foreground)
        if data.plan.spatial_dims != 2:
            raise InputError("CS-CADA needs a 2D network. Set the planner's spatial_dims to 2.")
        if source_until < target_from:
            raise InputError(
                f"source_until={source_until} is below target_from={target_from}: steps between have no data."
            )
        self.loss, self.contrast = self.adapt_loss(loss), contrast
        self.unlabeled_batch_size, self.source_batch_size = unlabelled_size, source_size
        self.target_start, self.source_end, self.source_weight = target_from, source_until, source_weight
        self.contrast_weight, self.consistency_weight = contrast_weight, consistency_weight
        self.consistency_start, self.rampup_end, self.ema_decay = teacher_from, ramp_until, momentum
        self.teacher_noise, self.student_noise = teacher_noise, student_noise
        self.strong_augmentation_scale = strong_views

        self.source = data.source if source_size else None
        self.unlabeled = data.unlabeled if unlabelled_size else None
        if self.source and any(case.is_partial for case in self.source.cases):
            self.has_partial_labels = True
            self.loss = self.adapt_loss(loss)
        if self.source is None and target_from:
            raise InputError(f"target_from={target_from} starts training on the source set, and the data has none.")
        if source_size and self.source is None:
            self.messages.append("No source set: domain-specific batch norm and the contrastive loss are off.")
        if unlabelled_size and self.unlabeled is None:
            self.messages.append("No unlabeled images: the mean teacher is off.")
        self.domain_norms = domain_norms and self.source is not None
        self.student = add_domain_norms(network) if self.domain_norms else network
        self.projection = None
        if self.domain_norms and contrast_weight:
            alternative = "--variant mean_teacher and, given batch norm, --variant dsbn_teacher work with any network."
            encoder_decoder = require_inner_features(network, "The contrastive loss of CS-CADA", alternative)
            self.projection = projection(encoder_decoder.feature_channels[-1])
        self._domain_norm_layers = [layer for layer in self.student.modules() if isinstance(layer, DomainBatchNorm)]
        if self.domain_norms and not self._domain_norm_layers:
            raise InputError(
                f"Domain-specific batch norm needs batch norm layers, and {type(network).__name__} has none. Set its "
                "norm to batch, or use --variant mean_teacher or --variant baseline."
            )
        self.teacher = copy.deepcopy(network).requires_grad_(False) if self.unlabeled and consistency_weight else None
        self._teacher_average: ExponentialMovingAverage | None = None

    def stage(self, progress: float) -> tuple[int, float]:
        return int(0 < self.target_start <= progress), 1.0

    def draw(self, rng: np.random.RandomState, progress: float) -> Batch:
        batch: Batch = {}
        if self.source and progress < self.source_end:
            source = self.source.sample_batch(rng, self.source_batch_size, self.foreground_prob)
            batch |= {"source": source["image"], "source_label": source["label"]}
        if progress >= self.target_start:
            batch |= super().draw(rng, progress)
            if self.unlabeled and progress >= self.consistency_start:
                weak_batch = self.unlabeled.sample_batch(
                    rng, self.unlabeled_batch_size, strength=0 if self.strong_augmentation_scale else 1
                )
                batch["ramp"] = to_device(np.array(compute_rampup(progress / self.rampup_end)), self.unlabeled.device)
                batch["teacher_view"] = weak_batch["image"] + _sample_noise(weak_batch["image"], self.teacher_noise)
                student_view = self.unlabeled.augment_intensity(rng, weak_batch, self.strong_augmentation_scale)[
                    "image"
                ]
                batch["unlabeled"] = student_view + _sample_noise(student_view, self.student_noise)
                if self.strong_augmentation_scale:
                    batch["cutmix_mask"] = sample_cutmix_masks(rng, student_view)
                    batch["unlabeled"] = apply_cutmix(batch["unlabeled"], batch["cutmix_mask"])
        return batch

    def forward(self, batch: Batch, progress: float) -> Losses:
        images = torch.cat([batch[name] for name in ("source", "image", "unlabeled") if name in batch])
        num_source, num_labeled = (len(batch.get(name, ())) for name in ("source", "image"))
        num_target = len(images) - num_source
        sub_batches = [
            DomainSubBatch(size, domain) for size, domain in ((num_source, SOURCE), (num_target, TARGET)) if size
        ]
        num_pairs = 0 if self.projection is None else min(num_source, num_target)
        if num_pairs:
            sub_batches += [
                DomainSubBatch(num_pairs, domain, update_running_stats=False) for domain in (TARGET, SOURCE)
            ]
        inputs = torch.cat([images, images[:num_pairs], images[num_source:][:num_pairs]])
        logits, bottlenecks = self._run_student(inputs, sub_batches)

        losses = {}
        weight_sum = self.source_weight * bool(num_source) + bool(num_labeled)
        if num_source:
            losses["source"] = self.loss(logits[:num_source], batch["source_label"]) * self.source_weight / weight_sum
        if num_labeled:
            losses["target"] = self.loss(logits[num_source : num_source + num_labeled], batch["label"]) / weight_sum
        if self.teacher is not None and "unlabeled" in batch:
            weight = self.consistency_weight * batch["ramp"]
            losses["consistency"] = weight * self._compute_consistency_loss(logits[num_source + num_labeled :], batch)
        if self.projection is not None and num_pairs:
            features = torch.cat(bottlenecks)
            embeddings = self.projection(
                torch.cat(
                    [features[:num_pairs], features[num_source : num_source + num_pairs], features[len(images) :]]
                )
            )
            losses["contrast"] = self.contrast_weight * self.contrast(*embeddings.chunk(4))
        return losses

    def _run_student(self, images: torch.Tensor, sub_batches: list[DomainSubBatch]) -> tuple[torch.Tensor, Features]:
        """Return the logits of the same-domain sub-batches and, for the contrastive loss, all bottleneck features."""
        student, norms, logits, bottlenecks = self.student, self._domain_norm_layers, [], []
        is_merged = images[:, 0].numel() <= _MAX_MERGED_PIXELS
        groups = [sub_batches] if is_merged else [[sub_batch] for sub_batch in sub_batches]
        for group, inputs in zip(groups, images.split([_count_images(group) for group in groups]), strict=True):
            with set_sub_batches(norms, group):
                if self.projection is None:
                    logits.append(student(inputs))
                    continue
                assert isinstance(student, EncoderDecoder)
                features = student.encode(inputs)
            bottlenecks.append(features[-1])
            if same_domain := [sub_batch for sub_batch in group if sub_batch.update_running_stats]:
                features = [level[: _count_images(same_domain)] for level in features]
                with set_sub_batches(norms, same_domain):
                    logits.append(student.decode(student.project(features), images.shape[2:]))
        return torch.cat(logits), bottlenecks

    def _compute_consistency_loss(self, logits: torch.Tensor, batch: Batch) -> torch.Tensor:
        assert self.teacher is not None
        if self.teacher.training == bool(self.strong_augmentation_scale):
            self.teacher.train(not self.strong_augmentation_scale)
        with torch.no_grad():
            teacher_probs = upcast_to_float32(self.teacher(batch["teacher_view"])).softmax(1)
        if "cutmix_mask" not in batch:
            return F.mse_loss(upcast_to_float32(logits).softmax(1), teacher_probs)
        return self.loss(logits, apply_cutmix(teacher_probs, batch["cutmix_mask"]).max(1).indices)

    def after_step(self, step: int) -> None:
        if self.teacher is None:
            return
        if self._teacher_average is None:  # created here because the trainer first moves the tensors to its device
            include_buffers = bool(self.strong_augmentation_scale)
            self._teacher_average = ExponentialMovingAverage(self.network, self.teacher, include_buffers)
        self._teacher_average.update(1 - compute_ema_decay(step, self.ema_decay))


def _count_images(sub_batches: list[DomainSubBatch]) -> int:
    return sum(sub_batch.size for sub_batch in sub_batches)


def _sample_noise(images: torch.Tensor, std: float) -> torch.Tensor | float:
    return std and torch.randn_like(images).clamp_(-4, 4) * std
