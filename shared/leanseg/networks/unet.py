"""U-Nets: a compact one for 2D and 3D, and one on a truncated ResNet."""

from collections.abc import Sequence

import torch
from pydantic import PositiveInt
from torch import nn

from ..errors import InputError
from ..ranges import Fraction
from .blocks import ConvBlock, EncoderDecoder, Features, crop_to_size, get_layer_class, require_spatial_dims
from .registry import register_network
from .resnet import ResNetEncoder


class _EncoderStages(nn.ModuleList):
    def forward(self, image: torch.Tensor) -> Features:
        features = []
        for stage in self:
            features.append(image := stage(image))
        return features


def _create_conv_layers(
    spatial_dims: int, in_channels: int, out_channels: int, num_convs: int, stride: int, bias: bool, dropout: float
) -> list[nn.Module]:
    layers: list[nn.Module] = [ConvBlock(spatial_dims, in_channels, out_channels, stride=stride, bias=bias)]
    layers += [ConvBlock(spatial_dims, out_channels, out_channels, bias=bias) for _ in range(num_convs - 1)]
    return [*layers, get_layer_class("Dropout", spatial_dims)(dropout)] if dropout else layers


class _UNetBase(EncoderDecoder):
    """The shared decoder. Each level upsamples by 2, concatenates the skip connection and applies convolutions."""

    head: nn.Module

    def _build_decoder(
        self,
        spatial_dims: int,
        skip_channels: Sequence[int],
        widths: Sequence[int],
        num_convs: int,
        bias: bool = False,
        dropout: Sequence[Fraction] = (),
    ) -> None:
        input_channels = [*widths[1:], self.feature_channels[-1]]
        self.ups = nn.ModuleList(
            get_layer_class("ConvTranspose", spatial_dims)(a, b, 2, 2)
            for a, b in zip(input_channels, widths, strict=True)
        )
        self.blocks = nn.ModuleList(
            nn.Sequential(
                *_create_conv_layers(
                    spatial_dims, skip + width, width, num_convs, 1, bias, dropout[level] if dropout else 0
                )
            )
            for level, (skip, width) in enumerate(zip(skip_channels, widths, strict=False))
        )
        self.encoder_channels = self.feature_channels[-1]

    def remove_decoder(self) -> None:
        del self.ups, self.blocks, self.head

    def decode(self, projected: Features, size: Sequence[int]) -> torch.Tensor:
        output = projected[-1]
        for level in reversed(range(len(self.blocks))):
            skip = projected[level]
            output = self.blocks[level](torch.cat([skip, crop_to_size(self.ups[level](output), skip.shape[2:])], 1))
        return crop_to_size(self.head(output), size)


@register_network
class UNet(_UNetBase):
    """A U-Net with batch norm for any input size.

    Args:
        widths: the channels at each level, finest first.
        stem_stride: the stride of the first convolution, which the last layer reverses. 2 quarters the cost in 2D.
        pool: downsample by max pooling instead of strided convolutions.
        decoder_convs: the number of convolutions per decoder level. Each encoder level has two.
        bias: whether the convolutions have a bias.
        dropout: the channel dropout probability at each level of the encoder and the decoder.
        head_width: if given, a linear 1 x 1 layer with this many channels precedes the classifier.
        heads: the number of output heads. Each has its own convolution and an equal part of ``out_channels``.
    """

    def __init__(
        self,
        spatial_dims: int,
        in_channels: int,
        out_channels: int,
        widths: Sequence[PositiveInt] = (16, 32, 64, 128),
        stem_stride: PositiveInt = 1,
        pool: bool = False,
        decoder_convs: PositiveInt = 1,
        bias: bool = False,
        dropout: Sequence[Fraction] = (),
        head_width: PositiveInt | None = None,
        heads: PositiveInt = 1,
    ) -> None:
        super().__init__()
        if len(widths) < 2 or len(dropout) not in (0, len(widths)):
            raise InputError(f"widths={widths} needs at least 2 levels, and dropout={dropout} one value per level.")
        self.feature_channels = list(widths)
        self.low_level_index = min(2 // stem_stride, len(widths) - 2)
        self.encoder = stages = _EncoderStages()
        for level, (input_width, width) in enumerate(zip([in_channels, *widths], widths, strict=False)):
            pooling = [get_layer_class("MaxPool", spatial_dims)(2, ceil_mode=True)] if pool and level else []
            stride = stem_stride if level == 0 else 1 if pool else 2
            convs = _create_conv_layers(
                spatial_dims, input_width, width, 2, stride, bias, dropout[level] if dropout else 0
            )
            stages.append(nn.Sequential(*pooling, *convs))
        self._build_decoder(spatial_dims, widths, widths[:-1], decoder_convs, bias, dropout)
        self.head = _create_head(spatial_dims, widths[0], out_channels, stem_stride, heads, head_width)


@register_network
class ResUNet(_UNetBase):
    """A light 2D decoder on the first stages of a ResNet-18, which can be initialized from ImageNet weights.

    Args:
        blocks: the number of residual blocks in each stage.
        decoder_widths: the decoder's channels, finest first, one value per stage.
        heads: as in :class:`UNet`.
        thin_skips: project each skip connection to its decoder level's channels with a 1 x 1 convolution, for speed.
    """

    low_level_index = 1

    def __init__(
        self,
        spatial_dims: int,
        in_channels: int,
        out_channels: int,
        blocks: Sequence[int] = (2, 2, 1),
        decoder_widths: Sequence[PositiveInt] = (16, 32, 64),
        heads: PositiveInt = 1,
        thin_skips: bool = False,
    ) -> None:
        super().__init__()
        require_spatial_dims(self, spatial_dims, 2)
        if len(decoder_widths) != len(blocks):
            raise InputError(f"decoder_widths={decoder_widths} needs one value per stage of blocks={blocks}.")
        self.encoder = encoder = ResNetEncoder(in_channels, "resnet18", blocks)
        self.feature_channels = encoder.feature_channels
        self._build_decoder(2, decoder_widths if thin_skips else self.feature_channels, decoder_widths, 1)
        self.head = _create_head(2, decoder_widths[0], out_channels, 2, heads)
        skip_channels = zip(self.feature_channels, decoder_widths if thin_skips else (), strict=False)
        self.thin = nn.ModuleList(nn.Conv2d(skip, width, 1, bias=False) for skip, width in skip_channels)

    def remove_decoder(self) -> None:
        super().remove_decoder()
        del self.thin

    def project(self, features: Features) -> Features:
        return [conv(level) for conv, level in zip(self.thin, features, strict=False)] + features[len(self.thin) :]


def _create_head(
    spatial_dims: int, width: int, out_channels: int, stride: int, heads: int, hidden_channels: int | None = None
) -> nn.Module:
    layers: list[nn.Module] = []
    if heads > 1:
        layers.append(ConvBlock(spatial_dims, width, width := heads * max(8, width // 2)))
    if hidden_channels:
        layers.append(get_layer_class("Conv", spatial_dims)(width, width := hidden_channels, 1))
    layer_name = "Conv" if stride == 1 else "ConvTranspose"
    return nn.Sequential(
        *layers, get_layer_class(layer_name, spatial_dims)(width, out_channels, stride, stride, groups=heads)
    )
