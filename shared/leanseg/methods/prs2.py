"""PRS²: pairwise relation learning for semi-supervised segmentation (Xie et al., MICCAI 2020)."""

from dataclasses import replace

import numpy as np
import torch
from pydantic import PositiveInt
from torch import nn

from ..data.sampling.cache import Targets
from ..data.sampling.patches import Batch
from ..data.sampling.training_data import TrainingData
from ..losses import ObjectDiceLoss, compute_relation_loss
from ..networks.blocks import EncoderDecoder, require_inner_features
from ..ranges import Fraction
from ..transforms.objects import label_components
from .base import LOG_ONLY_PREFIX, Loss, Losses, Method


class PRS2(Method):
    """S-Net trains on labeled patches. In stage 2, PR-Net also relates the encoder features of any two patches.

    Args:
        loss: the pixel-level segmentation loss.
        object_weight, relation_weight: the weights of the object-level Dice loss and of the relation loss.
        pairs: the number of patch pairs per step of stage 2.
        reuse_labelled: take one patch of each pair from the labeled batch, which is already encoded.
        second_stage: the fraction of the run at which stage 2 starts, with a new optimizer.
        second_rate: the learning rate factor in stage 2.
    """

    uses = ("unlabeled",)
    replayable = True

    def __init__(
        self,
        network: nn.Module,
        data: TrainingData,
        *,
        loss: Loss,
        object_weight: float = 1.0,
        relation_weight: float = 1.0,
        batch_size: PositiveInt = 5,
        pairs: PositiveInt = 5,
        reuse_labelled: bool = False,
        second_stage: Fraction = 0.5,
        second_rate: float = 0.5,
        foreground: Fraction = 0.0,
    ) -> None:
        super().__init__(network, data, batch_size, foreground)
        if relation_weight:
            require_inner_features(network, "The relation loss of PRS²")
        self.loss, self.object_loss = self.adapt_loss(loss), ObjectDiceLoss()
        self.object_weight, self.relation_weight = object_weight, relation_weight
        self.pairs, self.reuse_labeled = min(pairs, batch_size) if reuse_labelled else pairs, reuse_labelled
        self.stage2_start, self.stage2_lr_factor = second_stage, second_rate
        data.add_targets(self.labeled.cases, self.derive)
        unlabeled = data.unlabeled if relation_weight else None
        if relation_weight and unlabeled is None:
            self.messages.append(
                "No unlabeled images: the semi-supervised part is off, and pairs are of labeled images."
            )
        all_cases = [*self.labeled.cases, *(unlabeled.cases if unlabeled else ())]
        self.relation_sampler = replace(
            self.labeled, cases=[replace(case, targets={}, class_locations=[]) for case in all_cases]
        )

    def derive(self, targets: Targets) -> Targets:
        return (
            {}
            if "instances" in targets
            else {"instances": np.stack([label_components(plane > 0) for plane in targets["label"]])}
        )

    def stage(self, progress: float) -> tuple[int, float]:
        return (1, self.stage2_lr_factor) if progress >= self.stage2_start else (0, 1.0)

    def draw(self, rng: np.random.RandomState, progress: float) -> Batch:
        batch = super().draw(rng, progress)
        if self.relation_weight and self.stage(progress)[0]:
            batch["related"] = self.relation_sampler.sample_batch(rng, self.pairs * (1 if self.reuse_labeled else 2))[
                "image"
            ]
        return batch

    def forward(self, batch: Batch, progress: float) -> Losses:
        network, image, losses = self.network, batch["image"], {}
        if "related" in batch:
            assert isinstance(network, EncoderDecoder)
            features = network.encode(image)
            pair_features = network.encode(batch["related"])[-1]
            if self.reuse_labeled:
                pair_features = torch.cat([features[-1][: self.pairs], pair_features])
            losses["relation"] = self.relation_weight * compute_relation_loss(pair_features)
            # Saturated features also minimize the relation loss, so their mean is logged.
            losses[f"{LOG_ONLY_PREFIX}feature mean"] = pair_features.detach().float().mean()
            logits = network.decode(network.project(features), image.shape[2:])
        else:
            logits = network(image)
        if self.object_weight:
            mask = batch["label"] >= 0 if self.has_partial_labels else None
            losses["objects"] = self.object_weight * self.object_loss(logits, batch["instances"], mask)
        return losses | {"pixels": self.loss(logits, batch["label"])}
