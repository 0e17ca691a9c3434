"""CFCN's fusion net, which predicts how the labels of two slices relate."""

from collections.abc import Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import nn

from .blocks import (
    ConvBlock,
    Features,
    SplitBlock,
    initialize_he_normal,
    require_inner_features,
    resize_bilinear,
    sum_pairs,
)
from .registry import register_network


@register_network
class FusionNet(nn.Module):
    """Maps the low-level and high-level features of slices to the proxy logits of slice pairs.

    The first convolutions are linear, so they run once per slice, before the features are merged.

    Args:
        base: the encoder-decoder whose features are fused. Only its channel counts are read.
        out_channels: the number of proxy channels.
        width: the channels of the merged features.
        merge: ``add`` is symmetric, like the target. ``concatenate`` follows the authors' code.
    """

    def __init__(
        self, base: nn.Module, out_channels: int, width: PositiveInt = 128, merge: Literal["add", "concatenate"] = "add"
    ):
        super().__init__()
        base = require_inner_features(base, "The fusion net of pairwise learning")
        self.level_indices, self.num_branches = (base.low_level_index, -1), 1 if merge == "add" else 2
        self.inputs = nn.ModuleList(
            SplitBlock(2, self.num_branches * base.feature_channels[level], width) for level in self.level_indices
        )
        self.gate = nn.Sequential(nn.Linear(2 * width, width), nn.ReLU(), nn.Linear(width, width), nn.Sigmoid())
        self.head = nn.Sequential(
            ConvBlock(2, width, width // 2), nn.Dropout(0.1), nn.Conv2d(width // 2, out_channels, 1)
        )
        initialize_he_normal(self)

    def forward(self, features: Features, pairs: torch.Tensor, size: Sequence[int]) -> torch.Tensor:
        """Return ``(num_pairs, out_channels, *size)`` logits. ``pairs`` is ``(num_pairs, 2)`` batch indices."""
        merged = []
        for level, block in zip(self.level_indices, self.inputs, strict=True):
            assert isinstance(block, SplitBlock)
            branches = [
                F.conv2d(features[level], weight, padding=1) for weight in block.conv.weight.chunk(self.num_branches, 1)
            ]
            merged.append(block.apply_norm_and_activation(sum_pairs(branches[:1], branches[-1:], pairs)[0]))
        low, high = merged[0], resize_bilinear(merged[1], merged[0].shape[2:])
        gate = self.gate(torch.cat([low.mean((2, 3)), high.mean((2, 3))], 1))
        return resize_bilinear(self.head(gate[..., None, None] * low + high), size)
