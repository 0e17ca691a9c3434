"""DeepLabv3+ (Chen et al., ECCV 2018), as the pairwise-learning and PRS² papers use it."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import nn

from ..errors import InputError
from .blocks import (
    ConvBlock,
    EncoderDecoder,
    Features,
    SplitBlock,
    initialize_he_normal,
    require_spatial_dims,
    resize_bilinear,
)
from .registry import register_network
from .resnet import ResNetEncoder

_LOW_LEVEL_CHANNELS = 48


class _ASPP(nn.Module):
    def __init__(self, in_channels: int, width: int, rates: Sequence[int], pooled_norm: bool, dropout: float) -> None:
        super().__init__()
        dilated = (ConvBlock(2, in_channels, width, dilation=rate) for rate in rates)
        self.branches = nn.ModuleList([ConvBlock(2, in_channels, width, 1), *dilated])
        self.pooled = (
            ConvBlock(2, in_channels, width, 1)
            if pooled_norm
            else nn.Sequential(nn.Conv2d(in_channels, width, 1), nn.ReLU())
        )
        self.merge = nn.Sequential(ConvBlock(2, width * (len(rates) + 2), width, 1), nn.Dropout(dropout))

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        if self.training and len(features) == 1 and isinstance(self.pooled, ConvBlock):
            raise InputError("DeepLabv3+ normalizes its pooled branch over the batch, which needs at least two slices.")
        pooled = self.pooled(features.mean((2, 3), keepdim=True)).expand(-1, -1, *features.shape[2:])
        return self.merge(torch.cat([*(branch(features) for branch in self.branches), pooled], 1))


@register_network
class DeepLabV3Plus(EncoderDecoder):
    """``encode`` returns the first stage's output L and the spatial pyramid's output H. Any input size works.

    Args:
        backbone: ``resnet18`` or ``resnet50``.
        output_stride: the downsampling factor of H, 8 or 16.
        rates: the dilation rates of the pyramid.
        width: the channels of the pyramid and the decoder.
        dropout: whether the pyramid and the decoder use dropout, with probabilities 0.5, 0.5 and 0.1.
        pooled_norm: whether the global pooling branch has batch norm instead of a bias.
    """

    def __init__(
        self,
        spatial_dims: int,
        in_channels: int,
        out_channels: int,
        backbone: str = "resnet18",
        output_stride: PositiveInt = 8,
        rates: Sequence[PositiveInt] = (6, 12, 18),
        width: PositiveInt = 256,
        dropout: bool = True,
        pooled_norm: bool = True,
    ) -> None:
        super().__init__()
        require_spatial_dims(self, spatial_dims, 2)
        self.encoder = encoder = ResNetEncoder(in_channels, backbone, output_stride=output_stride)
        self.feature_channels, self.encoder_channels = (
            [encoder.feature_channels[1], width],
            encoder.feature_channels[-1],
        )
        self.aspp = _ASPP(self.encoder_channels, width, rates, pooled_norm, 0.5 * dropout)
        self.low = SplitBlock(2, self.feature_channels[0], _LOW_LEVEL_CHANNELS, 1)
        self.join = SplitBlock(2, width + _LOW_LEVEL_CHANNELS, width)
        self.head = nn.Sequential(
            nn.Dropout(0.5 * dropout),
            ConvBlock(2, width, width),
            nn.Dropout(0.1 * dropout),
            nn.Conv2d(width, out_channels, 1),
        )
        for module in (self.aspp, self.low, self.join, self.head):
            initialize_he_normal(module)

    def remove_decoder(self) -> None:
        del self.low, self.join, self.head

    def apply_context(self, features: Features) -> Features:
        return [features[1], self.aspp(features[-1])]

    def project(self, features: Features) -> Features:
        """Apply the 1 x 1 convolution to L, and to H its input channels of the first 3 x 3 convolution."""
        low, high = features
        return [
            self.low.conv(low),
            F.conv2d(resize_bilinear(high, low.shape[2:]), self.join.conv.weight[:, :-_LOW_LEVEL_CHANNELS], padding=1),
        ]

    def decode(self, projected: Features, size: Sequence[int]) -> torch.Tensor:
        low, high = projected
        joined = high + F.conv2d(
            self.low.apply_norm_and_activation(low), self.join.conv.weight[:, -_LOW_LEVEL_CHANNELS:], padding=1
        )
        return resize_bilinear(self.head(self.join.apply_norm_and_activation(joined)), size)
