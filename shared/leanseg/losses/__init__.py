"""Losses. They take logits ``(batch, classes, *size)`` and labels ``(batch, *size)``, and accumulate in float32."""

from .capsule import MarginLoss, compute_reconstruction_loss
from .contrast import CrossDomainContrast
from .dice import DiceCELoss
from .object_dice import ObjectDiceLoss
from .pairwise import PairwiseDiceLoss, ProxyLoss, compute_proxy_targets
from .relation import compute_relation_loss
from .segment import PixelLoss, SegmentLoss

__all__ = [
    "CrossDomainContrast",
    "DiceCELoss",
    "MarginLoss",
    "ObjectDiceLoss",
    "PairwiseDiceLoss",
    "PixelLoss",
    "ProxyLoss",
    "SegmentLoss",
    "compute_proxy_targets",
    "compute_reconstruction_loss",
    "compute_relation_loss",
]
