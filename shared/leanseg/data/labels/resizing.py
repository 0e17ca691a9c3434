"""Resize partial labels without losing scribbles or single outlined slices."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy import ndimage

from ...transforms.resample import resize_classes, resize_image, resize_nearest
from .label import UNKNOWN, Label


def resize_label(label: Label, size: Sequence[int]) -> np.ndarray:
    """Resize class indices to ``size``, as uint8 for a whole label and as int16 for a partial one.

    A new voxel is labeled if any voxel in it is. It takes the value that covers most of its labeled part.
    """
    values = label.values
    if not label.is_partial:
        return resize_classes(values.astype(np.uint8, copy=False), size)
    if values.shape == tuple(size):
        return np.ascontiguousarray(values, np.int16)
    result, max_fraction = torch.zeros(tuple(size), dtype=torch.int16), torch.zeros(tuple(size))
    for value in (*range(1, int(values.max()) + 1), *range(-2, int(values.min()) - 1, -1), 0):
        if (mask := values == value).any():
            fraction = resize_image(mask[None], size)[0]
            result[fraction > max_fraction] = value
            max_fraction = torch.maximum(max_fraction, fraction)
    return np.where(resize_any(values != UNKNOWN, size), result.numpy(), np.int16(UNKNOWN))


def resize_any(mask: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """Resize a boolean mask, so that a new voxel is set if it contains the center of any voxel that is set."""
    for axis, (old, new) in enumerate(zip(mask.shape, size, strict=True)):
        if new < old:
            targets = ((np.arange(old) + 0.5) * new / old).astype(int)
            mask = np.logical_or.reduceat(mask, np.searchsorted(targets, np.arange(new)), axis)
    return resize_nearest(mask, size)


def fill_unknown(values: np.ndarray) -> np.ndarray:
    """Give each unlabeled voxel the value of the nearest labeled voxel, or 0 if there is none."""
    if (is_unknown := values == UNKNOWN).all():
        return np.zeros_like(values)
    return values[tuple(ndimage.distance_transform_edt(is_unknown, return_distances=False, return_indices=True))]
