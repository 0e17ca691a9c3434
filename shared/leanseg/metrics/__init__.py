"""Metrics that compare predicted masks with labels, as NumPy arrays."""

from .objects import ObjectScores, rank_sum, score_objects
from .overlap import Confusion
from .surface import compute_surface_distances

__all__ = ["Confusion", "ObjectScores", "compute_surface_distances", "rank_sum", "score_objects"]
