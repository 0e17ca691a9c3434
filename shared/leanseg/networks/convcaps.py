"""3DConvCaps: a 3D U-Net with a capsule bottleneck (Tran, Vo-Ho and Le, ICPR 2022), and 3D-UCaps."""

from collections.abc import Sequence
from typing import Annotated, Literal, NamedTuple

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveInt
from torch import nn

from .blocks import crop_to_size, require_spatial_dims
from .capsules import CapsuleLayer, compute_length
from .registry import register_network

_MEMORY_FORMAT = torch.channels_last_3d


class TrunkFeatures(NamedTuple):
    """The stem's features at full resolution, the decoder's at half resolution, and the class capsules at 1/8."""

    stem: torch.Tensor
    decoded: torch.Tensor
    capsules: torch.Tensor


class _ConvNormActivation(nn.Module):
    """With ``num_subgrids``, that many consecutive samples are subgrids of one volume and are normalized together."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int,
        norm: str,
        stride: int = 1,
        dilation: int = 1,
        num_subgrids: int = 1,
        tanh: bool = False,
    ) -> None:
        super().__init__()
        self.num_subgrids = num_subgrids if norm == "instance" else 1
        self.conv = nn.Conv3d(
            in_channels, out_channels, kernel_size, stride, dilation * (kernel_size // 2), dilation, bias=False
        )
        # Group norm with one group per channel equals instance norm, and preserves the channels-last layout.
        self.norm = (
            nn.GroupNorm(out_channels, out_channels, affine=False)
            if norm == "instance"
            else nn.BatchNorm3d(out_channels)
        )
        self.conv_bn_pairs = () if norm == "instance" else (("conv", "norm"),)
        self.act = nn.Tanh() if tanh else nn.PReLU() if norm == "instance" else nn.ReLU(inplace=True)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        conv_output = self.conv(features).contiguous(memory_format=_MEMORY_FORMAT)
        if self.num_subgrids == 1:
            return self.act(self.norm(conv_output))
        rows = conv_output.movedim(1, -1)
        normalized = self.norm(rows.reshape(-1, self.num_subgrids * rows.shape[1], *rows.shape[2:]).movedim(-1, 1))
        return self.act(normalized.movedim(1, -1).reshape(rows.shape).movedim(-1, 1))


def _split_subgrids(volume: torch.Tensor) -> torch.Tensor:
    """Move the eight stride-2 subgrids of each volume to the batch axis."""
    batch, channels, depth, height, width = volume.shape
    cells = volume.movedim(1, -1).reshape(batch, depth // 2, 2, height // 2, 2, width // 2, 2, channels)
    return cells.permute(0, 2, 4, 6, 1, 3, 5, 7).flatten(0, 3).movedim(-1, 1)


def _merge_subgrids(subgrids: torch.Tensor) -> torch.Tensor:
    _, channels, depth, height, width = subgrids.shape
    cells = subgrids.movedim(1, -1).reshape(-1, 2, 2, 2, depth, height, width, channels)
    return cells.permute(0, 4, 1, 5, 2, 6, 3, 7).reshape(-1, 2 * depth, 2 * height, 2 * width, channels).movedim(-1, 1)


@register_network
class ConvCaps(nn.Module):
    """The defaults are the paper's network. Inputs of any size are padded to a multiple of 8.

    Two exact reformulations save time: layers with dilation 2 run without dilation on the eight stride-2 subgrids, and
    the last transposed convolution is fused with the classifier.

    Args:
        stem_widths, stem_kernel, dilations: the channels, kernel size and dilations of the full-resolution layers.
        widths: the encoder's channels at 1/2 and 1/4 resolution.
        decoder_widths: the output channels of the transposed and the ordinary convolution at 1/4 and then at 1/2
            resolution, followed by those of the last transposed convolution.
        types: the number of input and output capsule types of the first capsule layer.
        dimensions: the output capsule dimensions of the first and the second capsule layer.
        rounds: the number of routing iterations.
        shared_votes: whether all input types share one vote convolution.
        kind: ``plain`` replaces the capsule layers with convolutions. ``ucaps`` (3D-UCaps) also replaces the strided
            convolutions with capsule layers.
        norm: ``instance`` is the paper's, with PReLU and the paper's initialization. ``batch`` uses ReLU, also
            normalizes the strided convolutions, and makes predictions independent of the sliding window.
    """

    def __init__(
        self,
        spatial_dims: int,
        in_channels: int,
        out_channels: int,
        stem_widths: Sequence[PositiveInt] = (16, 32, 64),
        stem_kernel: PositiveInt = 5,
        dilations: Sequence[PositiveInt] = (1, 2, 2),
        widths: Annotated[Sequence[PositiveInt], Field(min_length=2, max_length=2)] = (128, 128),
        decoder_widths: Annotated[Sequence[PositiveInt], Field(min_length=5, max_length=5)] = (256, 128, 128, 64, 64),
        types: PositiveInt = 8,
        dimensions: Annotated[Sequence[PositiveInt], Field(min_length=2, max_length=2)] = (32, 64),
        rounds: PositiveInt = 3,
        shared_votes: bool = True,
        kind: Literal["capsules", "plain", "ucaps"] = "capsules",
        norm: Literal["instance", "batch"] = "instance",
    ) -> None:
        super().__init__()
        require_spatial_dims(self, spatial_dims, 3)
        self.num_classes, self.has_capsules = out_channels, kind != "plain"
        self.use_subgrids = set(dilations[1 : len(stem_widths)]) == {2}
        weight_std = 0.1 if norm == "instance" else None
        stem_channels, (half, quarter) = stem_widths[-1], widths

        def create_capsule_layer(
            input_shape: tuple[int, int], output_shape: tuple[int, int], stride: int = 1, rounds: PositiveInt = rounds
        ) -> nn.Module:
            return CapsuleLayer(input_shape, output_shape, stride, rounds, shared_votes, weight_std)

        def create_strided_conv(in_channels: int, out_channels: int) -> nn.Module:
            if weight_std is None:
                return _ConvNormActivation(in_channels, out_channels, 3, norm, stride=2)
            conv = nn.Conv3d(in_channels, out_channels, 3, 2, 1)
            nn.init.normal_(conv.weight, std=weight_std)
            return nn.Sequential(conv, nn.ReLU(inplace=True))

        self.first = _ConvNormActivation(in_channels, stem_widths[0], stem_kernel, norm, dilation=dilations[0])
        self.dilated = nn.Sequential()
        for index in range(1, len(stem_widths)):
            num_subgrids, dilation = (8, 1) if self.use_subgrids else (1, dilations[index])
            input_width, width, tanh = *stem_widths[index - 1 : index + 1], index == len(stem_widths) - 1
            self.dilated.append(
                _ConvNormActivation(
                    input_width, width, stem_kernel, norm, dilation=dilation, num_subgrids=num_subgrids, tanh=tanh
                )
            )
        input_capsules, hidden_capsules, class_capsules = (
            (types, quarter // types),
            (types, dimensions[0]),
            (out_channels, dimensions[1]),
        )
        if kind == "ucaps":
            primary, half_capsules = (2 * types, stem_channels // (2 * types)), (2 * types, half // (2 * types))
            self.primary: nn.Module = create_capsule_layer((1, stem_channels), primary, rounds=1)
            self.to_half: nn.Module = nn.Sequential(
                create_capsule_layer(primary, half_capsules, 2), create_capsule_layer(half_capsules, half_capsules)
            )
            self.to_quarter: nn.Module = nn.Sequential(
                create_capsule_layer(half_capsules, input_capsules, 2),
                create_capsule_layer(input_capsules, input_capsules),
            )
        else:
            self.primary, self.to_half, self.to_quarter = (
                nn.Identity(),
                create_strided_conv(stem_channels, half),
                create_strided_conv(half, quarter),
            )
        hidden_channels, class_channels = hidden_capsules[0] * hidden_capsules[1], class_capsules[0] * class_capsules[1]
        if self.has_capsules:
            self.bottleneck = nn.Sequential(
                create_capsule_layer(input_capsules, hidden_capsules, 2),
                create_capsule_layer(hidden_capsules, class_capsules),
            )
        else:
            self.bottleneck = nn.Sequential(
                _ConvNormActivation(quarter, hidden_channels, 3, norm, stride=2),
                _ConvNormActivation(hidden_channels, class_channels, 3, norm),
            )

        up_quarter, quarter_resolution, up_half, half_resolution, up_full = decoder_widths
        self.ups = nn.ModuleList(
            [
                nn.ConvTranspose3d(class_channels, up_quarter, 2, 2),
                nn.ConvTranspose3d(quarter_resolution, up_half, 2, 2),
            ]
        )
        self.blocks = nn.ModuleList(
            [
                _ConvNormActivation(up_quarter + quarter, quarter_resolution, 3, norm),
                _ConvNormActivation(up_half + half, half_resolution, 3, norm),
            ]
        )
        self.last_up = nn.ConvTranspose3d(half_resolution, up_full, 2, 2)
        self.classifier = nn.Linear(up_full + stem_channels, out_channels)

    def get_encoder_modules(self) -> list[nn.Module]:
        return [self.first, self.dilated, self.primary, self.to_half, self.to_quarter, self.bottleneck]

    def compute_trunk(self, image: torch.Tensor) -> TrunkFeatures:
        """Run the shared layers on ``(batch, channels, *size)``. Each side must be a multiple of 8."""
        stem = self.first(image)
        stem = self.primary(
            _merge_subgrids(self.dilated(_split_subgrids(stem))) if self.use_subgrids else self.dilated(stem)
        )
        half = self.to_half(stem)
        quarter = self.to_quarter(half)
        output = capsules = self.bottleneck(quarter)
        for upsample, block, skip in zip(self.ups, self.blocks, (quarter, half), strict=True):
            output = upsample(output.contiguous(memory_format=_MEMORY_FORMAT))
            output = block(torch.cat([output, skip.to(output.dtype)], 1))
        return TrunkFeatures(stem, output, capsules)

    def compute_logits(self, trunk: TrunkFeatures) -> torch.Tensor:
        """Return class logits ``(batch, classes, *size)``."""
        decoder_weight, stem_weight = self.classifier.weight.split([self.last_up.out_channels, trunk.stem.shape[1]], 1)
        weight = torch.einsum("iodhw,ko->ikdhw", self.last_up.weight, decoder_weight)
        bias = F.linear(self.last_up.bias, decoder_weight, self.classifier.bias)  # type: ignore[arg-type]
        stem_logits = F.linear(trunk.stem.movedim(1, -1), stem_weight).movedim(-1, 1)
        return F.conv_transpose3d(trunk.decoded, weight, bias, 2) + stem_logits

    def compute_capsule_lengths(self, trunk: TrunkFeatures) -> torch.Tensor:
        """Return ``(batch, classes, *size / 8)`` lengths in [0, 1), which form a coarse segmentation."""
        return compute_length(trunk.capsules.unflatten(1, (self.num_classes, -1)), 2)[:, :, 0]

    def compute_voxel_features(self, trunk: TrunkFeatures) -> torch.Tensor:
        """Return the classifier's input as ``(voxels, features)``."""
        return torch.cat([self.last_up(trunk.decoded), trunk.stem], 1).movedim(1, -1).flatten(0, 3)

    def compute_masked_features(
        self, trunk: TrunkFeatures, mask: torch.Tensor
    ) -> tuple[torch.Tensor, tuple[torch.Tensor, ...]]:
        """Return the classifier's input ``(voxels, features)`` inside a ``(batch, *size)`` mask, and the voxel indices.

        The last transposed convolution runs only on the half-resolution cells that contain a masked voxel.
        """
        batch, depth, height, width = mask.shape
        cells = (
            mask.reshape(batch, depth // 2, 2, height // 2, 2, width // 2, 2).permute(0, 1, 3, 5, 2, 4, 6).flatten(4)
        )
        parents = cells.any(-1).nonzero(as_tuple=True)
        parent, corner = cells[parents].nonzero(as_tuple=True)
        weight = self.last_up.weight.flatten(2).transpose(1, 2).flatten(1)
        children = trunk.decoded.movedim(1, -1)[parents].to(weight.dtype) @ weight
        decoder_term = children.unflatten(1, (8, -1))[parent, corner] + self.last_up.bias
        sample, *cell = (index[parent] for index in parents)
        voxels = (sample, *(2 * index + (corner >> bit) % 2 for index, bit in zip(cell, (2, 1, 0), strict=True)))
        return torch.cat([decoder_term, trunk.stem.movedim(1, -1)[voxels]], 1), voxels

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        """Map ``(batch, in_channels, *size)`` volumes of any size to ``(batch, out_channels, *size)`` logits."""
        padding = [amount for side in reversed(image.shape[2:]) for amount in (0, -side % 8)]
        return crop_to_size(
            self.compute_logits(self.compute_trunk(F.pad(image, padding, mode="replicate"))), image.shape[2:]
        )
