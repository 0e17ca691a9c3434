"""The cross-domain contrastive loss of CS-CADA (Gu et al., IEEE TMI 2023)."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from pydantic import PositiveFloat

from .dice import upcast_to_float32


@dataclass(frozen=True)
class CrossDomainContrast:
    """A source and a target image are positives under their own domains' norms, and negatives under the other.

    Args:
        temperature: divides the cosine similarities.
    """

    temperature: PositiveFloat = 0.1

    def __call__(
        self, source: torch.Tensor, target: torch.Tensor, source_as_target: torch.Tensor, target_as_source: torch.Tensor
    ) -> torch.Tensor:
        """Take four ``(batch, features)`` embeddings, paired by index. The negatives are pooled over the batch."""
        if len(source) != len(target):
            raise ValueError(f"source and target need equal batch sizes, but have {len(source)} and {len(target)}.")

        def compute_similarity(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
            return F.cosine_similarity(upcast_to_float32(a), upcast_to_float32(b)) / self.temperature

        positive = compute_similarity(source, target)
        negatives = [
            torch.cat(
                [compute_similarity(anchor, source_as_target), compute_similarity(anchor, target_as_source)]
            ).logsumexp(0)
            for anchor in (source, target)
        ]
        return F.softplus(torch.stack(negatives)[:, None] - positive).mean()
