"""Distances between the surfaces of two masks."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.spatial import cKDTree

from ..transforms.objects import get_bounding_box


def find_surface_points(mask: np.ndarray) -> np.ndarray:
    """Return the ``(points, ndim)`` indices of the voxels that share a face with the background or the border."""
    box = get_bounding_box(mask)
    padded = np.pad(mask[box], 1)
    center = (slice(1, -1),) * mask.ndim
    interior = padded[center].copy()
    for axis in range(mask.ndim):
        for shift in (slice(None, -2), slice(2, None)):
            interior &= padded[(*center[:axis], shift, *center[axis + 1 :])]
    return np.argwhere(padded[center] & ~interior) + [extent.start for extent in box]


def compute_surface_distances(
    y_pred: np.ndarray, y_true: np.ndarray, spacing_mm: Sequence[float]
) -> tuple[float, float]:
    """Return the average symmetric surface distance and the 95th-percentile Hausdorff distance, as MONAI defines them.

    If one mask is empty, both are the length of the image's diagonal. If both masks are empty, both are NaN.

    Args:
        y_pred, y_true: boolean masks of the same shape. Axes of length 1 are dropped, so one slice is measured in 2D.
        spacing_mm: the voxel spacing along each axis.
    """
    spacing = np.asarray(spacing_mm, float)[np.array(y_true.shape) > 1]
    masks = y_pred.squeeze(), y_true.squeeze()
    num_nonempty = sum(bool(mask.any()) for mask in masks)
    if num_nonempty < 2:
        return (float(np.linalg.norm(spacing * masks[0].shape)) if num_nonempty else math.nan,) * 2
    pred_points, true_points = (find_surface_points(mask) * spacing for mask in masks)
    # With SciPy's defaults, points far from the other surface take ten times as long.
    trees = (
        cKDTree(points, leafsize=48, compact_nodes=False, balanced_tree=False) for points in (true_points, pred_points)
    )
    pred_to_true, true_to_pred = (
        tree.query(points, workers=-1)[0] for tree, points in zip(trees, (pred_points, true_points), strict=True)
    )
    return float(np.concatenate([pred_to_true, true_to_pred]).mean()), float(
        max(np.percentile(pred_to_true, 95), np.percentile(true_to_pred, 95))
    )
