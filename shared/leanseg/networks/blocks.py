"""Layers, tensor helpers and the encoder-decoder interface that the networks share."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from ..errors import InputError

Features = list[torch.Tensor]
"""Feature maps ``(batch, channels, *size)``, from the finest level to the coarsest."""
ConvNormPairs = Sequence[tuple[str, str]]
"""The type of ``conv_bn_pairs``; see :func:`~leanseg.networks.conv_bn_fusion.fuse_conv_bn`."""


def get_layer_class(name: str, spatial_dims: int) -> Callable[..., Any]:
    """Return a class of ``torch.nn``, such as ``nn.Conv3d`` for ``("Conv", 3)``."""
    return getattr(nn, f"{name}{spatial_dims}d")


class ConvBlock(nn.Sequential):
    """A convolution with "same" padding, batch norm and ReLU."""

    conv_bn_pairs: ConvNormPairs = (("conv", "norm"),)

    def __init__(
        self,
        spatial_dims: int,
        in_channels: int,
        out_channels: int,
        kernel_size: int = 3,
        stride: int = 1,
        dilation: int = 1,
        bias: bool = False,
    ) -> None:
        super().__init__()
        conv_class, padding = get_layer_class("Conv", spatial_dims), dilation * (kernel_size // 2)
        self.conv = conv_class(in_channels, out_channels, kernel_size, stride, padding, dilation, bias=bias)
        self.norm = get_layer_class("BatchNorm", spatial_dims)(out_channels)
        self.act = nn.ReLU(inplace=True)


class SplitBlock(ConvBlock):
    """A block whose convolution is called separately, so that its outputs can be summed before the norm."""

    conv_bn_pairs = ()

    def apply_norm_and_activation(self, conv_output: torch.Tensor) -> torch.Tensor:
        """Apply the layers after the convolution to ``conv_output``."""
        return self.act(self.norm(conv_output))


class EncoderDecoder(nn.Module):
    """A network that exposes its inner features to the methods.

    ``forward`` is ``decode(project(apply_context(encoder(image))))``. ``project`` is linear, so for a sum of two
    images' features it can run once per image instead of once per pair.

    Attributes:
        feature_channels: the channels of each feature map that ``encode`` returns, finest first.
        encoder_channels: the channels of the last feature map that ``encoder`` returns.
        low_level_index: the index of the feature map that a fusion net takes in addition to the last one.
    """

    encoder: nn.Module
    feature_channels: Sequence[int]
    encoder_channels: int
    low_level_index: int = 0

    def get_encoder_modules(self) -> list[nn.Module]:
        return [self.encoder]

    def apply_context(self, features: Features) -> Features:
        """Apply the layers between the encoder and the decoder, such as a spatial pyramid."""
        return features

    def encode(self, image: torch.Tensor) -> Features:
        """Return the feature maps of ``image``, which is ``(batch, in_channels, *size)``."""
        return self.apply_context(self.encoder(image))

    def project(self, features: Features) -> Features:
        """Apply the linear first layers of the decoder."""
        return features

    def decode(self, projected: Features, size: Sequence[int]) -> torch.Tensor:
        """Return logits ``(batch, out_channels, *size)`` from the output of ``project``."""
        raise NotImplementedError

    def remove_decoder(self) -> None:
        """Delete the layers that ``encode`` does not use."""
        raise NotImplementedError

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        """Map ``(batch, in_channels, *size)`` images to ``(batch, out_channels, *size)`` logits."""
        return self.decode(self.project(self.encode(image)), image.shape[2:])


def get_encoder_parameters(module: nn.Module) -> list[nn.Parameter]:
    """Return the encoder parameters of every network in ``module``, each once.

    A network declares its encoder with the method ``get_encoder_modules``. MONAI's networks declare none.
    """
    encoders = nn.ModuleList()
    for network in module.modules():
        if get_encoder_modules := getattr(network, "get_encoder_modules", None):
            encoders.extend(get_encoder_modules())
    return list(encoders.parameters())


def require_inner_features(network: nn.Module, consumer: str, alternative: str = "") -> EncoderDecoder:
    """Return ``network`` if it is an :class:`EncoderDecoder`, and otherwise raise ``InputError``.

    Args:
        consumer: the part that needs the features, for the message.
        alternative: a further sentence for the message.
    """
    if not isinstance(network, EncoderDecoder):
        raise InputError(
            f"{consumer} needs the network's inner features, which {type(network).__name__} does not expose. Use an "
            "encoder-decoder of leanseg.networks (ResUNet, UNet or DeepLabV3Plus), or train this network without the "
            f"paper's idea with --variant baseline. {alternative}".strip()
        )
    return network


def require_spatial_dims(network: nn.Module, spatial_dims: int, expected: int) -> None:
    """Raise ``InputError`` if ``spatial_dims`` is not the ``expected`` dimensionality of ``network``."""
    if spatial_dims != expected:
        raise InputError(
            f"{type(network).__name__} is a {expected}D network. Set the planner's spatial_dims to {expected}."
        )


def resize_bilinear(features: torch.Tensor, size: Sequence[int]) -> torch.Tensor:
    """Resize ``(batch, channels, height, width)`` to ``size``, with aligned corners."""
    return F.interpolate(features, tuple(size), mode="bilinear", align_corners=True)


def crop_to_size(features: torch.Tensor, size: Sequence[int]) -> torch.Tensor:
    """Keep the first ``size`` elements along the spatial axes of ``(batch, channels, *larger_size)``."""
    return features[(slice(None), slice(None), *(slice(side) for side in size))]


def sum_pairs(first: Features, second: Features, pairs: torch.Tensor) -> Features:
    """At each level, compute ``first[i] + second[j]`` for every row ``(i, j)`` of ``pairs``."""
    return [
        _combine_samples(a, _create_selection_matrix(pairs, a).sum(1))
        if a is b
        else select_rows(a, pairs[:, 0]) + select_rows(b, pairs[:, 1])
        for a, b in zip(first, second, strict=True)
    ]


def select_rows(features: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    """Compute ``features[indices]`` as a matrix product."""
    return _combine_samples(features, _create_selection_matrix(indices, features))


def _create_selection_matrix(indices: torch.Tensor, features: torch.Tensor) -> torch.Tensor:
    return (indices[..., None] == torch.arange(features.shape[0], device=features.device)).to(features.dtype)


def _combine_samples(features: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """A matrix product preserves the channels-last layout, and its backward pass is faster than that of indexing."""
    rows = features.movedim(1, -1)
    return (weights @ rows.flatten(1)).unflatten(1, rows.shape[1:]).movedim(-1, 1)


def initialize_he_normal(module: nn.Module) -> None:
    """Initialize every convolution in ``module`` with He-normal weights by fan-in."""
    for layer in module.modules():
        if isinstance(layer, nn.Conv2d | nn.Conv3d):
            nn.init.kaiming_normal_(layer.weight)
