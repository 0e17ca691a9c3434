"""Networks that train on pairs of slices, and predict by pairing a slice with itself."""

from collections.abc import Callable

import torch
from torch import nn

from .blocks import Features, require_inner_features, select_rows, sum_pairs
from .fusion import FusionNet
from .registry import register_network

NetworkFactory = Callable[..., nn.Module]


def count_proxy_channels(num_classes: int) -> int:
    """Return 3 for two classes (foreground in neither, one or both slices), otherwise an AND and an XOR per class."""
    return 3 if num_classes == 2 else 2 * num_classes


def convert_proxy_to_logits(proxy: torch.Tensor) -> torch.Tensor:
    """Convert the proxy logits ``(batch, proxy_channels, *size)`` of self-pairs to class logits."""
    if proxy.shape[1] == 3:
        return torch.stack([proxy[:, 0], proxy[:, 1:].amax(1)], 1)
    return proxy[:, : proxy.shape[1] // 2]


def _create_self_pairs(images: torch.Tensor) -> torch.Tensor:
    return torch.arange(images.shape[0], device=images.device)[:, None].expand(-1, 2)


class ProxyNetwork(nn.Module):
    """A network whose only output is the proxy of a slice pair."""

    def predict_proxy(self, images: torch.Tensor, pairs: torch.Tensor) -> torch.Tensor:
        """Return ``(num_pairs, proxy_channels, *size)`` logits for the ``(num_pairs, 2)`` indices into ``images``."""
        raise NotImplementedError

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        return convert_proxy_to_logits(self.predict_proxy(image, _create_self_pairs(image)))


@register_network
class C2FCN(ProxyNetwork):
    """The decoder runs on the sum of two slices' features. For a self-pair, that is twice the slice's features."""

    def __init__(self, spatial_dims: int, in_channels: int, out_channels: int, base: NetworkFactory) -> None:
        super().__init__()
        self.base = require_inner_features(base(spatial_dims, in_channels, count_proxy_channels(out_channels)), "C2FCN")

    def predict_proxy(self, images: torch.Tensor, pairs: torch.Tensor) -> torch.Tensor:
        projected = self.base.project(self.base.encode(images))
        return self.base.decode(sum_pairs(projected, projected, pairs), images.shape[2:])

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        doubled = [2 * level for level in self.base.project(self.base.encode(image))]
        return convert_proxy_to_logits(self.base.decode(doubled, image.shape[2:]))


@register_network
class C2FCNPlus(ProxyNetwork):
    """CFCN without its segmentation decoder."""

    def __init__(
        self,
        spatial_dims: int,
        in_channels: int,
        out_channels: int,
        base: NetworkFactory,
        fusion: Callable[..., FusionNet] = FusionNet,
    ) -> None:
        super().__init__()
        self.base = require_inner_features(base(spatial_dims, in_channels, out_channels), type(self).__name__)
        self.fusion = fusion(self.base, count_proxy_channels(out_channels))
        self.base.remove_decoder()

    def predict_proxy(self, images: torch.Tensor, pairs: torch.Tensor) -> torch.Tensor:
        return self.fusion(self.base.encode(images), pairs, images.shape[2:])


class CoSegmentationNetwork(nn.Module):
    """Segments each slice using the features of its partner slice, and has no proxy output."""

    def __init__(self, spatial_dims: int, in_channels: int, out_channels: int, base: NetworkFactory) -> None:
        super().__init__()
        self.base = require_inner_features(base(spatial_dims, in_channels, out_channels), type(self).__name__)

    def _encode_pairs(self, images: torch.Tensor, pairs: torch.Tensor) -> Features:
        raise NotImplementedError

    def segment_pairs(self, images: torch.Tensor, pairs: torch.Tensor) -> torch.Tensor:
        """Return the class logits of ``images[i]`` for each row ``(i, j)`` of ``pairs``. Each image is encoded once."""
        return self.base.decode(self.base.project(self._encode_pairs(images, pairs)), images.shape[2:])

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        return self.segment_pairs(image, _create_self_pairs(image))


@register_network
class SiamFCN(CoSegmentationNetwork):
    """The decoder also receives the partner's features, through zero-initialized 1 x 1 convolutions."""

    def __init__(self, spatial_dims: int, in_channels: int, out_channels: int, base: NetworkFactory) -> None:
        super().__init__(spatial_dims, in_channels, out_channels, base)
        self.partner = nn.ModuleList(nn.Conv2d(width, width, 1, bias=False) for width in self.base.feature_channels)
        for weight in self.partner.parameters():
            nn.init.zeros_(weight)

    def _encode_pairs(self, images: torch.Tensor, pairs: torch.Tensor) -> Features:
        features = self.base.encode(images)
        return sum_pairs(features, [conv(level) for conv, level in zip(self.partner, features, strict=True)], pairs)


@register_network
class ABDOCS(CoSegmentationNetwork):
    """Attention-based co-segmentation: the partner's mean features gate the encoder's output channels."""

    def __init__(self, spatial_dims: int, in_channels: int, out_channels: int, base: NetworkFactory) -> None:
        super().__init__(spatial_dims, in_channels, out_channels, base)
        width = self.base.encoder_channels
        self.gate = nn.Sequential(nn.Linear(width, 8 * width), nn.Tanh(), nn.Linear(8 * width, width), nn.Sigmoid())

    def _encode_pairs(self, images: torch.Tensor, pairs: torch.Tensor) -> Features:
        features = self.base.encoder(images)
        gate = self.gate(features[-1].mean((2, 3)))[pairs[:, 1], :, None, None]
        *skips, bottleneck = (select_rows(level, pairs[:, 0]) for level in features)
        return self.base.apply_context([*skips, bottleneck * gate])
