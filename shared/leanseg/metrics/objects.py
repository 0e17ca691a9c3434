"""The object-level metrics of the GlaS challenge (Sirinukunwattana et al., Medical Image Analysis 2017)."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from functools import cache
from typing import Any

import numpy as np
from scipy import ndimage, sparse
from scipy.spatial import cKDTree

from ..transforms.objects import relabel_sequential
from .surface import find_surface_points


@dataclass(frozen=True)
class ObjectScores:
    """Sums over the objects of one or more images.

    If neither the prediction nor the label has an object, Dice and F1 are 1 and the distance is 0. If only one has,
    Dice and F1 are 0 and the distance is the length of the image's diagonal.

    Attributes:
        area, weighted_dice, weighted_distance: the sum over predicted objects, then the sum over true objects.
        standard, script: true positives, false positives and false negatives under each convention for F1.
        one_sided: the number of images in which only the prediction or only the label has objects.
    """

    area: np.ndarray
    weighted_dice: np.ndarray
    weighted_distance: np.ndarray
    standard: np.ndarray
    script: np.ndarray
    one_sided: int

    @classmethod
    def aggregate(cls, images: Iterable["ObjectScores"]) -> "ObjectScores":
        """Pool the objects of all images."""
        images = list(images)
        sums: dict[str, Any] = {
            field.name: sum(getattr(image, field.name) for image in images) for field in fields(cls)
        }
        return cls(**sums)

    def summarize(self) -> dict[str, float]:
        """Return the metrics. ``object_f1`` matches at half the true area; ``object_f1_script`` follows GlaS's code."""
        has_objects = self.area > 0
        if not has_objects.any():
            return {"object_dice": 1.0, "object_f1": 1.0, "object_f1_script": 1.0, "object_hausdorff": 0.0}
        dice, distance = (
            float((sums[has_objects] / self.area[has_objects]).mean())
            for sums in (self.weighted_dice, self.weighted_distance)
        )
        standard, script = (float(2 * tp / max(2 * tp + fp + fn, 1)) for tp, fp, fn in (self.standard, self.script))
        return {"object_dice": dice, "object_f1": standard, "object_f1_script": script, "object_hausdorff": distance}

    summarize = summarize


def score_objects(y_pred: np.ndarray, y_true: np.ndarray, distances: bool = True) -> ObjectScores:
    """Compute the object-level metrics of one image.

    Args:
        y_pred, y_true: instance ids of the same shape, with 0 for background.
        distances: whether to compute Hausdorff distances, in pixels between filled objects. Otherwise they are NaN.
    """
    ids = relabel_sequential(y_pred), relabel_sequential(y_true)
    areas = [np.bincount(id_map.ravel())[1:] for id_map in ids]
    intersection = (ids[0] > 0) & (ids[1] > 0)
    entries = np.ones(np.count_nonzero(intersection), int), (ids[0][intersection] - 1, ids[1][intersection] - 1)
    counts = len(areas[0]), len(areas[1])
    total = np.array([side.sum() for side in areas], float)
    if not all(counts):
        diagonal = np.linalg.norm(y_true.squeeze().shape)
        match_counts = np.array([0, *counts])
        return ObjectScores(total, np.zeros(2), total * diagonal, match_counts, match_counts, int(any(counts)))

    overlap_table = sparse.csr_matrix(entries, shape=counts)
    match_indices = [np.asarray(overlap_table.argmax(axis)).ravel() for axis in (1, 0)]
    overlaps = [overlap_table.max(axis).toarray().ravel() for axis in (1, 0)]
    dice = [
        areas[side] @ (2 * overlaps[side] / (areas[side] + areas[1 - side][match_indices[side]])) for side in (0, 1)
    ]
    object_distances = (
        _compute_object_distances(ids, match_indices, overlaps)
        if distances
        else [np.full(count, np.nan) for count in counts]
    )

    coverage = overlaps[0] / areas[1][match_indices[0]]
    standard_tp, script_tp = len(set(match_indices[0][coverage >= 0.5])), int((coverage > 0.5).sum())
    standard = np.array([standard_tp, counts[0] - standard_tp, counts[1] - standard_tp])
    script = np.array([script_tp, counts[0] - script_tp, counts[1] - len(set(match_indices[0][coverage > 0]))])
    return ObjectScores(
        total, np.array(dice), np.array([areas[side] @ object_distances[side] for side in (0, 1)]), standard, script, 0
    )


def _compute_object_distances(
    ids: tuple[np.ndarray, np.ndarray], match_indices: list[np.ndarray], overlaps: list[np.ndarray]
) -> list[np.ndarray]:
    """Return each object's Hausdorff distance to its match or, without one, to the nearest object of the other map."""
    ids = (ids[0][0], ids[1][0]) if ids[0].ndim == 3 and len(ids[0]) == 1 else ids
    boxes = [ndimage.find_objects(id_map) for id_map in ids]
    box_limits = [np.array([[(extent.start, extent.stop) for extent in box] for box in side]) for side in boxes]

    @cache
    def build_boundary_tree(side: int, index: int) -> cKDTree:
        return cKDTree(find_surface_points(ids[side][boxes[side][index]] == index + 1) + box_limits[side][index, :, 0])

    def compute_directed_distance(side: int, index: int, other: int) -> float:
        box = boxes[side][index]
        outside = (
            np.argwhere((ids[side][box] == index + 1) & (ids[1 - side][box] != other + 1))
            + box_limits[side][index, :, 0]
        )
        return _compute_max_distance(outside, build_boundary_tree(1 - side, other))

    @cache
    def compute_hausdorff(pred_index: int, true_index: int) -> float:
        return max(
            compute_directed_distance(0, pred_index, true_index), compute_directed_distance(1, true_index, pred_index)
        )

    def compute_match_distance(side: int, index: int) -> float:
        bounds = abs(box_limits[1 - side] - box_limits[side][index]).max((1, 2))  # lower bounds on the distance
        min_distance = np.inf
        for other in [match_indices[side][index]] if overlaps[side][index] else np.argsort(bounds):
            if bounds[other] >= min_distance:
                break
            min_distance = min(
                min_distance, compute_hausdorff(index, other) if side == 0 else compute_hausdorff(other, index)
            )
        return min_distance

    return [np.array([compute_match_distance(side, index) for index in range(len(boxes[side]))]) for side in (0, 1)]


def _compute_max_distance(points: np.ndarray, tree: cKDTree, cell_size: int = 8) -> float:
    """Return the maximum distance from ``points`` to ``tree``. One sample per grid cell excludes most cells."""
    if len(points) > 512:
        cells = points // cell_size
        keys = np.ravel_multi_index(tuple(cells.T), tuple(cells.max(0) + 1))
        _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
        sample_distances = tree.query(points[first])[0]
        points = points[(sample_distances + cell_size * np.sqrt(points.shape[1]) >= sample_distances.max())[inverse]]
    return float(tree.query(points)[0].max(initial=0))


def rank_sum(methods: Mapping[str, Mapping[str, float]]) -> dict[str, int]:
    """Add each method's ranks on Dice, F1 and Hausdorff distance, as the challenge does. Lower is better.

    Args:
        methods: the result of :meth:`ObjectScores.summarize` by method name. Tied methods share the better rank.
    """
    from scipy.stats import rankdata

    signs = {"object_dice": -1, "object_f1": -1, "object_hausdorff": 1}
    ranks = [rankdata([sign * scores[name] for scores in methods.values()], "min") for name, sign in signs.items()]
    return dict(zip(methods, np.sum(ranks, 0).tolist(), strict=True))
