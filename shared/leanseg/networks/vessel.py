"""The networks of the joint-loss paper (Yan, Yang and Cheng, IEEE TBME 2018)."""

import inspect
import math
from collections.abc import Callable

import torch
from pydantic import PositiveInt
from torch import nn

from .blocks import crop_to_size, require_spatial_dims
from .registry import register_network


@register_network
class TwoHeads(nn.Module):
    """A network with a segment head and a pixel head, whose foreground probabilities are multiplied.

    Args:
        base: builds the network. If it has no ``heads`` argument, the heads are the two halves of its last layer.
    """

    def __init__(self, spatial_dims: int, in_channels: int, out_channels: int, base: Callable[..., nn.Module]) -> None:
        super().__init__()
        head_arguments = {"heads": 2} if "heads" in inspect.signature(base).parameters else {}
        self.base = base(spatial_dims, in_channels, 2 * out_channels, **head_arguments)

    def predict_heads(self, image: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Return the logits ``(batch, classes, *size)`` of the segment head and of the pixel head."""
        return self.base(image).chunk(2, 1)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        """Map ``(batch, in_channels, *size)`` images to the logits of the product of both heads."""
        return self.fuse_heads(*self.predict_heads(image))

    @staticmethod
    def fuse_heads(*heads: torch.Tensor) -> torch.Tensor:
        """Return logits whose softmax is the product of the foreground probabilities. The background is the rest."""
        first, second = (logits.float().contiguous().log_softmax(1)[:, 1:] for logits in heads)
        product = first + second
        background = (1 - product.exp().sum(1, keepdim=True)).clamp(min=1e-7)
        return torch.cat([background.log(), product], 1)


def _create_conv_stack(in_channels: int, *layers: tuple[int, int]) -> nn.Sequential:
    """Create convolutions with ReLU, each given as ``(kernel_size, out_channels)``."""
    block = nn.Sequential()
    for kernel_size, out_channels in layers:
        block.extend(
            [nn.Conv2d(in_channels, out_channels, kernel_size, padding=kernel_size // 2), nn.ReLU(inplace=True)]
        )
        in_channels = out_channels
    return block


def _create_upsampling(in_channels: int, out_channels: int, stride: int = 2) -> nn.Sequential:
    return nn.Sequential(nn.ConvTranspose2d(in_channels, out_channels, stride, stride), nn.ReLU(inplace=True))


def _initialize_caffe_xavier(network: nn.Module) -> None:
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d) and layer.bias is not None:
            bound = math.sqrt(3 / layer.weight[0].numel())
            nn.init.uniform_(layer.weight, -bound, bound)
            nn.init.zeros_(layer.bias)


@register_network
class VesselUNet(nn.Module):
    """The paper's U-Net, without normalization. Its heads run as one stack of grouped convolutions.

    Args:
        heads: the number of output heads.
        width: the channels of the first level. The other levels scale with it.
    """

    def __init__(
        self, spatial_dims: int, in_channels: int, out_channels: int, heads: PositiveInt = 1, width: PositiveInt = 128
    ) -> None:
        super().__init__()
        require_spatial_dims(self, spatial_dims, 2)
        self.pool = nn.MaxPool2d(2, ceil_mode=True)
        self.encoder = nn.ModuleList(
            [
                _create_conv_stack(in_channels, (9, width), (7, width)),
                _create_conv_stack(width, (5, width), (3, width)),
                _create_conv_stack(width, (3, 2 * width), (3, width // 2)),  # halved as in the authors' definition
                _create_conv_stack(width // 2, (3, 4 * width), (3, 4 * width)).append(nn.Dropout(0.5)),
                _create_conv_stack(4 * width, (3, 8 * width), (3, 8 * width)).append(nn.Dropout(0.5)),
            ]
        )
        self.ups = nn.ModuleList(
            [
                _create_upsampling(8 * width, 4 * width),
                _create_upsampling(4 * width, 2 * width),
                _create_upsampling(2 * width, width),
                _create_upsampling(width, width),
            ]
        )
        head = _create_conv_stack(2 * width, (7, heads * width))
        head.extend([nn.Conv2d(heads * width, heads * width, 9, padding=4, groups=heads), nn.ReLU(inplace=True)])
        self.blocks = nn.ModuleList(
            [
                _create_conv_stack(8 * width, (3, 4 * width), (3, 4 * width)),
                _create_conv_stack(2 * width + width // 2, (3, 2 * width), (3, 2 * width)),
                _create_conv_stack(2 * width, (3, width), (5, width)),
                head.append(nn.Conv2d(heads * width, out_channels, 1, groups=heads)),
            ]
        )
        _initialize_caffe_xavier(self)

    def get_encoder_modules(self) -> list[nn.Module]:
        return [self.encoder]

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        skips: list[torch.Tensor] = []
        for stage in self.encoder:
            skips.append(stage(self.pool(skips[-1]) if skips else image))
        output = skips.pop()
        for upsample, block, skip in zip(self.ups, self.blocks, reversed(skips), strict=True):
            output = block(torch.cat([crop_to_size(upsample(output), skip.shape[2:]), skip], 1))
        return output


@register_network
class SimpleFCN(nn.Module):
    """A shallow network without skip connections. The paper does not specify its layers, so they are our choice.

    Args:
        heads, width: as in :class:`VesselUNet`.
    """

    def __init__(
        self, spatial_dims: int, in_channels: int, out_channels: int, heads: PositiveInt = 1, width: PositiveInt = 64
    ) -> None:
        super().__init__()
        require_spatial_dims(self, spatial_dims, 2)
        self.layers = nn.Sequential(
            _create_conv_stack(in_channels, (3, width), (3, width)),
            nn.MaxPool2d(2, ceil_mode=True),
            _create_conv_stack(width, (3, 2 * width), (3, 2 * width)),
            nn.MaxPool2d(2, ceil_mode=True),
            _create_conv_stack(2 * width, (3, 4 * width), (3, 4 * width)),
            _create_upsampling(4 * width, width, 4),
            _create_conv_stack(width, (3, heads * width)),
            nn.Conv2d(heads * width, out_channels, 1, groups=heads),
        )
        _initialize_caffe_xavier(self)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        return crop_to_size(self.layers(image), image.shape[2:])
