"""Domain-specific batch norm and the projection head of CS-CADA (Gu et al., IEEE TMI 2023)."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import nn

SOURCE, TARGET = 0, 1


class DomainSubBatch(NamedTuple):
    """Consecutive images of a batch: their count, the domain whose norm they use, and whether they update it."""

    size: int
    domain: int
    update_running_stats: bool = True


class DomainBatchNorm(nn.Module):
    """One batch norm per domain. Each sub-batch is normalized with its own batch statistics."""

    def __init__(self, target: nn.BatchNorm2d) -> None:
        super().__init__()
        self.norms = nn.ModuleList([copy.deepcopy(target), target])
        self.sub_batches: Sequence[DomainSubBatch] = ()

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        """Normalize each sub-batch of ``(batch, channels, *size)`` features with its domain's layer."""
        if not self.sub_batches:
            return self.norms[TARGET](features)
        outputs = []
        chunks = (
            features.split([sub_batch.size for sub_batch in self.sub_batches])
            if len(self.sub_batches) > 1
            else [features]
        )
        for chunk, sub_batch in zip(chunks, self.sub_batches, strict=True):
            norm = self.norms[sub_batch.domain]
            assert isinstance(norm, nn.BatchNorm2d)
            outputs.append(
                norm(chunk)
                if sub_batch.update_running_stats
                else F.batch_norm(chunk, None, None, norm.weight, norm.bias, True, eps=norm.eps)
            )
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


def add_domain_norms(network: nn.Module) -> nn.Module:
    """Return a network that shares all layers with ``network`` and adds a source-domain copy of each batch norm."""
    memo: dict[int, object] = {
        id(layer): DomainBatchNorm(layer) if isinstance(layer, nn.BatchNorm2d) else layer
        for layer in network.modules()
        if not list(layer.children())
    }
    memo |= {id(parameter): parameter for parameter in network.parameters()}
    return copy.deepcopy(network, memo)


@contextmanager
def set_sub_batches(norms: Sequence[DomainBatchNorm], sub_batches: Sequence[DomainSubBatch]) -> Iterator[None]:
    """Within the context, ``norms`` split their input into ``sub_batches``. Outside it, they use the target domain."""
    for norm in norms:
        norm.sub_batches = sub_batches
    try:
        yield
    finally:
        for norm in norms:
            norm.sub_batches = ()


class ProjectionHead(nn.Sequential):
    """Maps bottleneck features ``(batch, in_channels, height, width)`` to embeddings ``(batch, embedding)``.

    Args:
        width: the output channels of the first convolution.
        grid: the side length after adaptive pooling, which allows any input size.
        hidden: the features of the hidden linear layer.
    """

    def __init__(
        self,
        in_channels: int,
        width: PositiveInt = 64,
        grid: PositiveInt = 16,
        hidden: PositiveInt = 1024,
        embedding: PositiveInt = 256,
    ) -> None:
        super().__init__(
            nn.Conv2d(in_channels, width, 3, padding=1),
            nn.Conv2d(width, 16, 1),
            nn.AdaptiveAvgPool2d(grid),
            nn.Flatten(),
            nn.Linear(16 * grid**2, hidden),
            nn.ReLU(inplace=True),
            nn.Linear(hidden, embedding),
        )
