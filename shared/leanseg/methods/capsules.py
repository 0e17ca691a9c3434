"""3DConvCaps (Tran, Vo-Ho and Le, ICPR 2022)."""

from collections.abc import Sequence
from typing import Annotated

import torch
from pydantic import Field, PositiveInt
from torch import nn

from ..data.sampling.patches import Batch
from ..data.sampling.training_data import TrainingData
from ..errors import InputError
from ..losses import MarginLoss, compute_reconstruction_loss
from ..networks.convcaps import ConvCaps, TrunkFeatures
from ..ranges import Fraction
from ..transforms.transfer import is_async_device
from .base import Loss, Losses, Method


class Capsules(Method):
    """A segmentation loss, a margin loss on the class capsules, and a reconstruction loss on the foreground.

    The network must be a ``ConvCaps``. With ``kind: plain`` it has no capsules and therefore no margin loss.

    Args:
        loss: the segmentation loss.
        margin_weight, reconstruction_weight: the weights of those losses, relative to the segmentation loss.
        reconstruction_widths: the features of the two hidden layers in the pointwise reconstruction branch.
    """

    network: ConvCaps
    replayable = True

    def __init__(
        self,
        network: nn.Module,
        data: TrainingData,
        *,
        loss: Loss,
        margin_loss: MarginLoss,
        margin_weight: float = 0.1,
        reconstruction_weight: float = 0.1,
        reconstruction_widths: Annotated[Sequence[PositiveInt], Field(min_length=2, max_length=2)] = (64, 128),
        batch_size: PositiveInt = 4,
        foreground: Fraction = 0.5,
    ) -> None:
        super().__init__(network, data, batch_size, foreground)
        if not isinstance(network, ConvCaps):
            raise InputError(
                f"3DConvCaps needs the inner features and class capsules of ConvCaps, which {type(network).__name__} "
                "does not have. To train this network without them, use --variant supervised or, for a network of "
                "MONAI, --variant baseline."
            )
        if any(side % 8 for side in data.plan.patch) or not data.plan.build_normalization().clip:
            raise InputError("3DConvCaps needs patch sides that are multiples of 8, and images scaled to [0, 1].")
        self.loss, self.margin_loss = self.adapt_loss(loss), margin_loss
        self.margin_weight, self.reconstruction_weight = margin_weight, reconstruction_weight
        first_width, second_width = reconstruction_widths
        self.reconstruct = nn.Sequential(
            *(nn.Linear(network.classifier.in_features, first_width), nn.ReLU(inplace=True)),
            *(nn.Linear(first_width, second_width), nn.ReLU(inplace=True)),
            *(nn.Linear(second_width, data.plan.in_channels), nn.Sigmoid()),
        )

    def forward(self, batch: Batch, progress: float) -> Losses:
        network, image, label = self.network, batch["image"], batch["label"]
        trunk = network.compute_trunk(image)
        # The image is clamped to the range of the final sigmoid.
        error = self._compute_reconstruction_error(network, trunk, image.clamp(0, 1), label > 0)
        losses = {
            "segmentation": self.loss(network.compute_logits(trunk), label),
            "reconstruction": self.reconstruction_weight * error,
        }
        if network.has_capsules:
            losses["margin"] = self.margin_weight * self.margin_loss(network.compute_capsule_lengths(trunk), label)
        return losses

    def _compute_reconstruction_error(
        self, network: ConvCaps, trunk: TrunkFeatures, image: torch.Tensor, foreground: torch.Tensor
    ) -> torch.Tensor:
        """On a CPU, only foreground voxels are reconstructed. On a GPU, selecting them would synchronize."""
        if is_async_device(image):
            batch_indices = torch.arange(len(image), device=image.device).view(-1, 1, 1, 1)
            sample_indices = torch.where(foreground, batch_indices, -1).flatten()
            output = self.reconstruct(network.compute_voxel_features(trunk))
            return compute_reconstruction_loss(output, image.movedim(1, -1).flatten(0, 3), sample_indices, len(image))
        # The number of rows changes in every step, and bfloat16 kernels are recompiled for each shape.
        with torch.autocast(image.device.type, enabled=False):
            features, voxels = network.compute_masked_features(trunk, foreground)
            return compute_reconstruction_loss(
                self.reconstruct(features), image.movedim(1, -1)[voxels], voxels[0], len(image)
            )
