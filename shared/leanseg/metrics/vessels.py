"""The evaluation protocols of the retinal vessel literature. Only pixels inside the field of view are counted."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from ..transforms.thinning import thin_mask
from ..transforms.vessel_segments import VesselSegments
from .overlap import Confusion

_THIN_VESSEL_WIDTH = 3
_SEARCH_RADII = {"thin": 5, "thick": 10}


@dataclass(frozen=True)
class ScoreHistogram:
    """The number of vessel and background pixels at each distinct probability, in ascending order, without binning."""

    values: np.ndarray
    positives: np.ndarray
    negatives: np.ndarray

    @classmethod
    def from_scores(cls, probability: np.ndarray, y_true: np.ndarray) -> "ScoreHistogram":
        """Count the pixels of the boolean mask ``y_true`` by their vessel ``probability``, of the same shape."""
        return cls.aggregate([cls(probability.ravel(), y_true.ravel(), ~y_true.ravel())])

    @classmethod
    def aggregate(cls, histograms: Iterable["ScoreHistogram"]) -> "ScoreHistogram":
        """Pool the counts of ``histograms``."""
        values, *counts = map(
            np.concatenate,
            zip(
                *((histogram.values, histogram.positives, histogram.negatives) for histogram in histograms), strict=True
            ),
        )
        distinct, inverse = np.unique(values, return_inverse=True)
        return cls(distinct, *(np.bincount(inverse, count) for count in counts))

    @property
    def auc(self) -> float:
        """The area under the ROC curve."""
        num_pairs = self.positives.sum() * self.negatives.sum()
        return (
            float(self.positives @ (self.negatives.cumsum() - self.negatives / 2) / num_pairs)
            if num_pairs
            else math.nan
        )

    def find_best_threshold(self, metric: str = "f1") -> tuple[float, Confusion]:
        """Return the threshold that maximizes ``metric`` (``f1`` or ``accuracy``), and the counts at that threshold."""
        tp, fp = (count[::-1].cumsum()[::-1] for count in (self.positives, self.negatives))
        index = int((tp / (tp + fp + tp[0]) if metric == "f1" else tp - fp).argmax())
        threshold = (float(self.values[index]) + float(self.values[max(index - 1, 0)])) / 2
        return threshold, Confusion(int(tp[index]), int(fp[index]), int(tp[0] - tp[index]), int(fp[0] - fp[index]))


def score_threshold_free(probability: np.ndarray, y_true: np.ndarray, fov_mask: np.ndarray) -> Confusion:
    """Return the counts at the Otsu threshold of the probability map, quantized to 256 levels."""
    from skimage.filters import threshold_otsu

    levels = np.rint(255 * probability * fov_mask).astype(np.uint8)
    return Confusion.from_masks((levels > threshold_otsu(levels))[fov_mask], y_true[fov_mask])


def score_by_thickness(y_pred: np.ndarray, y_true: np.ndarray, fov_mask: np.ndarray) -> dict[str, Confusion]:
    """Return the counts near ``thin`` vessels (under 3 pixels wide) and near ``thick`` ones, for 2D boolean masks.

    A vessel pixel has the thickness of its nearest segment. Each group is scored within 5 or 10 pixels of its own
    vessel pixels, excluding those of the other group.
    """
    skeleton = thin_mask(y_true)
    segments = VesselSegments().split_skeleton(skeleton)
    if not segments.any():
        return dict.fromkeys(_SEARCH_RADII, Confusion())
    segment_ids = segments[
        tuple(ndimage.distance_transform_edt(segments == 0, return_distances=False, return_indices=True))
    ]
    area, length = (np.bincount(segment_ids[mask], minlength=segment_ids.max() + 1) for mask in (y_true, skeleton))
    is_thin = (area < _THIN_VESSEL_WIDTH * length)[segment_ids]
    scores = {}
    for group, group_mask in (("thin", y_true & is_thin), ("thick", y_true & ~is_thin)):
        search_range = (
            fov_mask
            & (ndimage.distance_transform_edt(~group_mask) <= _SEARCH_RADII[group])
            & (group_mask | ~y_true)
            & group_mask.any()
        )
        scores[group] = Confusion.from_masks(y_pred[search_range], y_true[search_range])
    return scores
