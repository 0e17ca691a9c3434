"""Guo-Hall thinning (Communications of the ACM 32(3), 1989)."""

from functools import cache

import numpy as np

_NEIGHBOR_OFFSETS = np.array([(0, 1), (-1, 1), (-1, 0), (-1, -1), (0, -1), (1, -1), (1, 0), (1, 1)])  # from the east


@cache
def _build_deletion_tables() -> list[np.ndarray]:
    """For each subiteration, map the 8-bit neighborhood code of a pixel to whether the pixel is deleted."""
    bits = (np.arange(256) >> np.arange(8)[:, None]) & 1
    sides, corners, next_sides = bits[::2], bits[1::2], np.roll(bits[::2], -1, 0)
    is_simple_point = ((1 - sides) & (corners | next_sides)).sum(0) == 1
    neighbor_count = np.minimum((sides | corners).sum(0), (corners | next_sides).sum(0))
    direction_conditions = [bits[k] & (bits[k + 1] | bits[k + 2] | 1 - bits[k - 1]) == 0 for k in (0, 4)]
    return [
        is_simple_point & (neighbor_count >= 2) & (neighbor_count <= 3) & condition
        for condition in direction_conditions
    ]


def thin_mask(mask: np.ndarray) -> np.ndarray:
    """Return the boolean one-pixel skeleton of a ``(rows, columns)`` mask.

    The result equals ``skimage.morphology.thin``, which also visits the background in every iteration and takes 330 ms
    instead of 20 ms on a CHASE_DB1 vessel label.
    """
    padded = np.pad(mask > 0, 1).astype(np.uint8, order="C")
    flat, offsets, tables = padded.ravel(), _NEIGHBOR_OFFSETS @ (padded.shape[1], 1), _build_deletion_tables()
    indices, previous_count = np.flatnonzero(flat), -1
    while len(indices) != previous_count:
        previous_count = len(indices)
        for table in tables:
            is_deleted = table[sum(flat[indices + offset] << bit for bit, offset in enumerate(offsets))]
            flat[indices[is_deleted]] = 0
            indices = indices[~is_deleted]
    return padded[1:-1, 1:-1] > 0
