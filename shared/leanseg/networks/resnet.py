"""A 2D ResNet encoder (He et al., CVPR 2016). MONAI's ResNet is equivalent, but MONAI takes seconds to import."""

from collections.abc import Sequence

import torch
from pydantic import PositiveInt
from torch import nn

from ..errors import make_unknown_name_error
from .blocks import Features

# The kernel sizes in a block, the number of blocks in each stage, and the channel expansion of a block's last layer.
_ARCHITECTURES = {"resnet18": ((3, 3), (2, 2, 2, 2), 1), "resnet50": ((1, 3, 1), (3, 4, 6, 3), 4)}


class _ProjectionShortcut(nn.Sequential):
    conv_bn_pairs = (("0", "1"),)

    def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__(nn.Conv2d(in_channels, out_channels, 1, stride, bias=False), nn.BatchNorm2d(out_channels))


class _ResidualBlock(nn.Module):
    def __init__(
        self, in_channels: int, width: int, out_channels: int, kernel_sizes: Sequence[int], stride: int
    ) -> None:
        super().__init__()
        channels = [in_channels, *[width] * (len(kernel_sizes) - 1), out_channels]
        self.conv_bn_pairs = [(f"conv{index + 1}", f"bn{index + 1}") for index in range(len(kernel_sizes))]
        for index, (kernel_size, (conv_name, norm_name)) in enumerate(
            zip(kernel_sizes, self.conv_bn_pairs, strict=True)
        ):
            conv_stride = stride if index == kernel_sizes.index(3) else 1
            conv = nn.Conv2d(
                channels[index], channels[index + 1], kernel_size, conv_stride, kernel_size // 2, bias=False
            )
            self.add_module(conv_name, conv)
            self.add_module(norm_name, nn.BatchNorm2d(channels[index + 1]))
        changes_shape = stride > 1 or in_channels != out_channels
        self.downsample = _ProjectionShortcut(in_channels, out_channels, stride) if changes_shape else nn.Sequential()

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        output = features
        for index, (conv_name, norm_name) in enumerate(self.conv_bn_pairs):
            output = getattr(self, norm_name)(getattr(self, conv_name)(output))
            if index == len(self.conv_bn_pairs) - 1:
                output += self.downsample(features)
            output = output.relu_()
        return output


class ResNetEncoder(nn.Module):
    """Returns the features of the stem and of each stage. Parameters are named as in timm and torchvision.

    Args:
        kind: ``resnet18`` or ``resnet50``.
        blocks: the number of blocks in each stage. With fewer than four values, the last stages are omitted.
        output_stride: with 16 or 8, the last one or two stages use dilation instead of a stride. With 8, the first
            block of each stage is not dilated, as in the code of the pairwise-learning paper.
    """

    conv_bn_pairs = (("conv1", "bn1"),)

    def __init__(
        self,
        in_channels: int,
        kind: str = "resnet18",
        blocks: Sequence[PositiveInt] | None = None,
        output_stride: PositiveInt = 32,
    ):
        super().__init__()
        if kind not in _ARCHITECTURES:
            raise make_unknown_name_error("backbone", kind, _ARCHITECTURES)
        kernel_sizes, default_blocks, expansion = _ARCHITECTURES[kind]
        self.conv1, self.bn1 = nn.Conv2d(in_channels, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        self.maxpool = nn.MaxPool2d(3, 2, 1)
        self.kind, self.blocks = kind, tuple(blocks or default_blocks)
        self.feature_channels, self.stage_names = [64], []
        for index, num_blocks in enumerate(self.blocks):
            width, stride = 64 * 2**index, 2 if index else 1
            channels = width * expansion
            stage = nn.Sequential(_ResidualBlock(self.feature_channels[-1], width, channels, kernel_sizes, stride))
            stage.extend(_ResidualBlock(channels, width, channels, kernel_sizes, 1) for _ in range(num_blocks - 1))
            if (dilation := 2 ** (index + 2) // output_stride) > 1:
                _dilate_stage(stage, dilation, dilate_first_block=output_stride == 16)
            self.feature_channels.append(channels)
            self.stage_names.append(f"layer{index + 1}")
            self.add_module(self.stage_names[-1], stage)
        for conv in (layer for layer in self.modules() if isinstance(layer, nn.Conv2d)):
            nn.init.kaiming_normal_(conv.weight, mode="fan_out")

    def forward(self, image: torch.Tensor) -> Features:
        features = [self.bn1(self.conv1(image)).relu_()]
        output = self.maxpool(features[0])
        for name in self.stage_names:
            features.append(output := getattr(self, name)(output))
        return features


def _dilate_stage(stage: nn.Sequential, dilation: int, dilate_first_block: bool) -> None:
    for index, block in enumerate(stage):
        for conv in (layer for layer in block.modules() if isinstance(layer, nn.Conv2d)):
            if (index or dilate_first_block) and conv.kernel_size == (3, 3) and conv.stride == (1, 1):
                conv.dilation = conv.padding = (dilation, dilation)
            conv.stride = (1, 1)
