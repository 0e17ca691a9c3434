"""Pairwise learning: CFCN and C²FCN (Wang, Cao, Ma, Zheng and Meng, Medical Image Analysis 67, 2021)."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from ..data.sampling.cache import CachedCase
from ..data.sampling.pairs import SlicePairs
from ..data.sampling.patches import Batch, PatchLocation
from ..data.sampling.training_data import TrainingData
from ..errors import InputError
from ..losses import ProxyLoss
from ..losses.stock import StockLoss
from ..networks.blocks import EncoderDecoder, select_rows
from ..networks.fusion import FusionNet
from ..networks.paired import CoSegmentationNetwork, ProxyNetwork, convert_proxy_to_logits, count_proxy_channels
from ..ranges import Fraction
from ..transforms.transfer import to_device
from .base import Loss, Losses, Method


class Pairwise(Method):
    """Trains on pairs of labeled slices and encodes each slice once.

    - With ``fusion`` (CFCN), the losses are the segmentation loss of both slices and the fusion net's proxy loss.
    - C²FCN and C²FCN+ have only the proxy loss.
    - SiamFCN and ABDOCS have the segmentation loss of both slices, each predicted with the other as its partner.
    - With neither ``fusion`` nor ``proxy_loss`` (the baseline), any network trains on the segmentation loss alone.

    Args:
        pairs: samples the slices and their pairs.
        loss: the segmentation loss.
        proxy_loss, proxy_weight: the loss on the relation between two labels, and its weight.
        fusion: builds the fusion net from the network and the number of proxy channels.
        by_member: compute the segmentation loss for each side of the pairs, as the paper does. Otherwise it is computed
            once over the slices and doubled, which weights the slices equally and is faster.
        by_class: sample each class equally often, instead of each labeled slice.
        read_out_weight: not in the paper. If above 0, C²FCN's self-pairs get the segmentation loss on their class
            logits with this weight, instead of the proxy loss.
    """

    replayable = True

    def __init__(
        self,
        network: nn.Module,
        data: TrainingData,
        *,
        pairs: SlicePairs,
        loss: Loss,
        proxy_loss: ProxyLoss | None,
        proxy_weight: float = 1.0,
        fusion: Callable[..., FusionNet] | None = None,
        by_member: bool = True,
        by_class: bool = False,
        read_out_weight: float = 0.0,
        foreground: Fraction = 0.5,
    ) -> None:
        super().__init__(network, data, foreground=foreground)
        if data.plan.spatial_dims != 2:
            raise InputError("Pairwise learning needs a 2D network. Set the planner's spatial_dims to 2.")
        has_proxy_output = fusion is not None or isinstance(network, ProxyNetwork)
        if has_proxy_output and proxy_loss is None:
            raise InputError("proxy_loss is null, but the fusion net or the C2FCN network needs one.")
        if proxy_loss is not None and not (has_proxy_output or isinstance(network, CoSegmentationNetwork)):
            raise InputError(
                "The proxy loss needs a fusion net or a C2FCN network, which combine the inner features of two "
                f"slices, but the network is {type(network).__name__} and fusion is null. To train it without the "
                "proxy loss, set method#proxy_loss to null, as --variant baseline does."
            )
        if self.has_partial_labels and isinstance(network, ProxyNetwork):
            # The proxy target needs both classes of a pair, so only self-pairs can learn from every labeled pixel.
            pairs = replace(pairs, kinds=tuple(dict.fromkeys((*pairs.kinds, "self"))))
            read_out_weight = read_out_weight or 1.0
        self.pair_sampler, self.loss, self.loss_per_branch = pairs, self.adapt_loss(loss), by_member
        self.proxy_loss, self.proxy_weight = proxy_loss, proxy_weight
        self.fusion = fusion(network, count_proxy_channels(len(data.plan.classes))) if fusion else None
        self.read_out_weight = read_out_weight * (
            self.has_partial_labels or ("self" in pairs.kinds and len(pairs.kinds) > 1)
        )
        if isinstance(self.loss, StockLoss) and isinstance(network, ProxyNetwork) and not self.read_out_weight:
            raise InputError("C2FCN uses 'loss' only on self-pairs. It needs read_out_weight above 0 and self-pairs.")
        self.class_balanced_sampling = by_class
        self.set_training_cases(self.labeled.cases)
        if max(self._volume_metadata[0]) == 1:
            self.messages.append("These cases have no neighboring slices, so pairs are formed between images only.")

    def set_training_cases(self, cases: Sequence[CachedCase]) -> None:
        super().set_training_cases(cases)
        depths = [case.image.shape[1] for case in cases]
        slice_ranges = [case.get_slice_ranges(self.class_balanced_sampling) for case in cases]
        self._volume_metadata = depths, slice_ranges, np.array([case.patient for case in cases])

    def draw(self, rng: np.random.RandomState, progress: float) -> Batch:
        sampler = self.labeled
        groups, pairs = self.pair_sampler.draw(rng, *self._volume_metadata)
        selections = [(sampler.cases[index], slices) for index, slices in groups]
        locations = [
            PatchLocation(
                case, sampler.sample_center(rng, case, self.foreground_prob), case.snap_to_labeled_slices(slices)
            )
            for case, slices in selections
        ]
        return sampler.augment_intensity(rng, sampler.crop_patches(rng, locations)) | {
            "pairs": to_device(pairs, sampler.device)
        }

    def forward(self, batch: Batch, progress: float) -> Losses:
        network, images, labels, pairs = self.network, batch["image"], batch["label"], batch["pairs"]
        pair_labels = [labels[pairs[:, 0]], labels[pairs[:, 1]]]
        if isinstance(network, ProxyNetwork):
            proxy, losses = network.predict_proxy(images, pairs), {}
            num_other_pairs = len(pairs) - len(images)
            if self.read_out_weight and (num_other_pairs or self.has_partial_labels):
                proxy, self_pair_proxy = proxy.split([num_other_pairs, len(images)])
                pair_labels = [label[:num_other_pairs] for label in pair_labels]
                losses["read-out"] = self.read_out_weight * self.loss(convert_proxy_to_logits(self_pair_proxy), labels)
            return losses | ({"proxy": self._compute_proxy_loss(proxy, *pair_labels)} if len(proxy) else {})
        if isinstance(network, CoSegmentationNetwork):
            first, second = network.segment_pairs(images, torch.cat([pairs, pairs.flip(1)])).chunk(2)
            return {"segmentation": self.loss(first, pair_labels[0]) + self.loss(second, pair_labels[1])}

        losses = {}
        if self.fusion is None:
            logits = network(images)
        else:
            assert isinstance(network, EncoderDecoder)
            features, size = network.encode(images), images.shape[2:]
            logits = network.decode(network.project(features), size)
            losses["proxy"] = self._compute_proxy_loss(self.fusion(features, pairs, size), *pair_labels)
        if not self.loss_per_branch:
            return losses | {"segmentation": 2 * self.loss(logits, labels)}
        first, second = (self.loss(select_rows(logits, pairs[:, side]), pair_labels[side]) for side in (0, 1))
        return losses | {"segmentation": first + second}

    def _compute_proxy_loss(self, logits: torch.Tensor, first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
        assert self.proxy_loss is not None
        mask = torch.minimum(first, second) >= 0 if self.has_partial_labels else None
        return self.proxy_weight * self.proxy_loss(logits, first, second, mask)
