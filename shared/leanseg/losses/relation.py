"""The pairwise relation loss of PRS² (Xie et al., MICCAI 2020)."""

import torch
import torch.nn.functional as F


def compute_relation_loss(features: torch.Tensor) -> torch.Tensor:
    """Compute the distance between each feature map and its sum with the attention-weighted features of its partner.

    The sums are targets without gradient, so one attention call with scale 1 serves both directions of every pair.
    Differences of sigmoids are below 1, where the paper's smooth L1 loss is half the squared error. The two directions
    are added.

    Args:
        features: ``(2n, channels, *size)``. Image ``k`` is paired with image ``k + n``.
    """
    if len(features) % 2:
        raise ValueError(f"The relation loss needs an even number of images, not {len(features)}.")
    tokens = features.flatten(2).transpose(1, 2).to(torch.promote_types(features.dtype, torch.float32))
    with torch.no_grad(), torch.autocast(features.device.type, enabled=False):
        queries = tokens.contiguous()[:, None]
        keys = queries.roll(len(tokens) // 2, 0)
        target = (queries + F.scaled_dot_product_attention(queries, keys, keys, scale=1.0))[:, 0].sigmoid()
    return F.mse_loss(tokens.sigmoid(), target)
