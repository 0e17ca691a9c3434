"""Replace NaN and infinite voxels in an image."""

from dataclasses import replace

import numpy as np

from ..errors import InputError, logger
from .scan import Scan

_NEIGHBOR_OFFSETS = np.concatenate([np.eye(3, dtype=int), -np.eye(3, dtype=int)])


def replace_non_finite(scan: Scan, warn: bool = True) -> Scan:
    """Return ``scan`` with floating-point data as float32 and without NaN or infinite voxels.

    Such a voxel gets the mean of its finite face neighbors or, if it has none, the minimum of its channel.

    Args:
        scan: the image, which is not modified.
        warn: log the number of replaced voxels.
    """
    if scan.data.dtype.kind != "f":
        return scan
    data = scan.data.astype(np.float32, copy=False)
    if not (np.isfinite(data.min()) and np.isfinite(data.max())):
        is_finite = np.isfinite(data)
        if not is_finite.any((1, 2, 3)).all():
            raise InputError(f"{scan.path}: every voxel of a channel is NaN or infinite.")
        data = data.copy()
        for channel, finite_mask in zip(data, is_finite, strict=True):
            _fill_from_neighbors(channel, finite_mask)
        if warn:
            replaced_count = is_finite.size - np.count_nonzero(is_finite)
            logger.warning(f"{scan.path}: replaced {replaced_count} voxels that were NaN or infinite.")
    return replace(scan, data=data)


def _fill_from_neighbors(channel: np.ndarray, is_finite: np.ndarray) -> None:
    minimum = channel.min(where=is_finite, initial=np.inf)
    for k in np.flatnonzero(~is_finite.all((1, 2))):
        j, i = np.nonzero(~is_finite[k])
        total, count = np.zeros(len(j)), np.zeros(len(j))
        for offsets in _NEIGHBOR_OFFSETS:
            neighbors = tuple(
                np.clip(index + offset, 0, size - 1)
                for index, offset, size in zip((k, j, i), offsets, channel.shape, strict=True)
            )
            total += np.where(is_finite[neighbors], channel[neighbors], 0)
            count += is_finite[neighbors]
        channel[k, j, i] = np.where(count > 0, total / np.maximum(count, 1), minimum)
