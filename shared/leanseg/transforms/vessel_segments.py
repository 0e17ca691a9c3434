"""Split a vessel label into short segments, each with a search range (Yan, Yang and Cheng, IEEE TBME 2018)."""

from dataclasses import dataclass

import numpy as np
from pydantic import PositiveInt
from scipy import ndimage

from .objects import label_components
from .thinning import thin_mask

_NEIGHBOR_OFFSETS = [(row, column) for column in (-1, 0, 1) for row in (-1, 0, 1) if row or column]


@dataclass(frozen=True, kw_only=True)
class VesselSegments:
    """Computes the targets of the segment-level loss, once per 2D label.

    Each pixel belongs to its nearest segment or to none, so search ranges do not overlap and a perfect prediction has
    no mismatch.

    Args:
        min_length: skeleton branches with fewer pixels are discarded.
        max_length: longer branches are split into segments of at least this many pixels and fewer than twice as many.
        margin: the search radius in pixels beyond the vessel's own radius.
        radius: a fixed search radius in pixels, which replaces the vessel's radius and ``margin``.
    """

    min_length: int = 4
    max_length: PositiveInt = 8
    margin: float = 2.0
    radius: float | None = None

    def __call__(self, label: np.ndarray, fov_mask: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """For a ``(rows, columns)`` label, return each pixel's search range id (0 for none) and the skeleton."""
        label = np.asarray(label) > 0
        fov_mask = np.ones_like(label) if fov_mask is None else np.asarray(fov_mask) > 0
        skeleton = thin_mask(label)
        segments = self.split_skeleton(skeleton) * fov_mask
        if not segments.any():
            return segments, skeleton
        distance, nearest = ndimage.distance_transform_edt(segments == 0, return_indices=True)
        nearest = tuple(nearest)
        search_radius = (
            self.radius if self.radius is not None else ndimage.distance_transform_edt(label)[nearest] + self.margin
        )
        return segments[nearest] * ((np.floor(distance) <= search_radius) & fov_mask), skeleton

    def split_skeleton(self, skeleton: np.ndarray) -> np.ndarray:
        """Return segment ids on the skeleton, with 0 at junctions and on branches shorter than ``min_length``."""
        neighbor_count = ndimage.convolve(skeleton.astype(np.uint8), np.ones((3, 3), np.uint8), mode="constant")
        components = label_components(skeleton & (neighbor_count < 4))
        segments = np.zeros(skeleton.shape, np.int32)
        segment_count = 0
        for rows, columns in ndimage.value_indices(components, ignore_value=0).values():
            length = len(rows)
            if length < self.min_length:
                continue
            num_segments = max(1, length // self.max_length)
            path = _trace_path(set(zip(rows.tolist(), columns.tolist(), strict=True)))
            segment_indices = np.minimum(np.arange(length) // int(length / num_segments + 0.5), num_segments - 1)
            segments[tuple(np.transpose(path))] = segment_count + 1 + segment_indices
            segment_count += num_segments
        return segments


def _trace_path(pixels: set[tuple[int, int]]) -> list[tuple[int, int]]:
    """Order the pixels of a simple path or loop, from the first endpoint (or pixel) in column-major order."""

    def get_neighbors(pixel: tuple[int, int]) -> list[tuple[int, int]]:
        return [
            neighbor for row, column in _NEIGHBOR_OFFSETS if (neighbor := (pixel[0] + row, pixel[1] + column)) in pixels
        ]

    path = [min(pixels, key=lambda pixel: (len(get_neighbors(pixel)) > 1, pixel[1], pixel[0]))]
    pixels.remove(path[0])
    while pixels:
        path.append(get_neighbors(path[-1])[0])
        pixels.remove(path[-1])
    return path
