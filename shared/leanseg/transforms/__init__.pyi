from .augment import Augment
from .dictionary import HUWindowd, PercentileNormalized
from .intensity import FixedScale, HUWindow, PercentileNormalize, ZScore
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
