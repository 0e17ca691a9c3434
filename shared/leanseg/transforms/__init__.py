"""Intensity handling, resampling, augmentation and the maps that are derived from labels."""

from .augment import Augment
from .intensity import FixedScale, HUWindow, HUWindowd, PercentileNormalize, PercentileNormalized, ZScore
from .vessel_segments import VesselSegments

__all__ = [
    "Augment",
    "FixedScale",
    "HUWindow",
    "HUWindowd",
    "PercentileNormalize",
    "PercentileNormalized",
    "VesselSegments",
    "ZScore",
]
