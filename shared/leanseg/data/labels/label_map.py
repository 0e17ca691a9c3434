"""A label file's integer values, and tests that distinguish class codes from edge and noise values."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
from scipy import ndimage

from ...limits import MAX_CODE

VOID_CODE = 255
WHITE_VALUES = frozenset({*range(250, 256), MAX_CODE})
_MAX_DISTINCT_CLASS_VALUES = 8
_MAX_STRAY_FRACTION = 0.02
_MAX_NEAR_BLACK = 7


@dataclass(frozen=True)
class RawLabelMap:
    """A label as integers, before they are mapped to classes.

    Attributes:
        array: the ``(k, j, i)`` values.
        values: the distinct values in ascending order.
        path: the label file, for messages.
        legend: the ``#rrggbb`` color of each value in a color mask, for comparison between files.
        names: the file's own name for each value.
        indexed: the palette indices as an alternative reading, if a gray palette has a white background at index 0.
    """

    array: np.ndarray
    values: list[int]
    path: Path
    legend: dict[int, str] = field(default_factory=dict)
    names: dict[int, str] = field(default_factory=dict)
    indexed: "RawLabelMap | None" = None

    @cached_property
    def is_black_and_white(self) -> bool:
        """Whether the maximum is white and no value between it and the minimum fills an area as a class would."""
        white = self.values[-1]
        if white not in WHITE_VALUES:
            return False
        if len(self.values) <= 2:
            return True
        # Smoothing and JPEG noise also leave values just below white. Without them, dark areas are classes.
        if sum(value > white // 2 for value in self.values) <= 3 and self._has_intermediate_region:
            return False
        return not _has_gray_plateau(self.array, white)

    @property
    def is_smoothed(self) -> bool:
        """Whether this is a black and white mask with too many values for them to be classes."""
        return len(self.values) > _MAX_DISTINCT_CLASS_VALUES and self.is_black_and_white

    @cached_property
    def has_stray_values(self) -> bool:
        """Whether this is a black and white mask with a few scattered pixels of other values."""
        if len(self.values) <= 2 or not self.is_black_and_white:
            return False
        white_count = np.count_nonzero(self.array == self.values[-1])
        stray_count = np.count_nonzero(self.array > self.values[0]) - white_count
        is_sparse = stray_count <= max(_MAX_STRAY_FRACTION * white_count, min(16, white_count / 4))
        return bool(is_sparse) and not self._has_intermediate_region

    @property
    def is_noisy_binary(self) -> bool:
        """Whether only thresholding gives this mask's classes. A GIF palette may store them as 4 and 252."""
        is_near_black = len(self.values) == 2 and 1 < self.values[0] <= _MAX_NEAR_BLACK and self.is_black_and_white
        return is_near_black or self.is_smoothed or self.has_stray_values

    @property
    def has_void_code(self) -> bool:
        """Whether 255 occurs far above consecutive class codes, where it conventionally marks unlabeled pixels."""
        if len(self.values) <= 2 or self.values[-1] != VOID_CODE or self.is_noisy_binary:
            return False
        return self.values[-2] < min(max(32, 2 * len(self.values)), 200)

    @cached_property
    def _has_intermediate_region(self) -> bool:
        return any(
            find_uniform_pixels(plane, 3)[is_intermediate].any()
            for plane in self.array
            if (is_intermediate := (plane > self.values[0]) & (plane < self.values[-1])).any()
        )


def find_uniform_pixels(plane: np.ndarray, size: int) -> np.ndarray:
    """Return a mask of the pixels of a 2D array whose ``size`` x ``size`` neighborhood has a single value."""
    return ndimage.minimum_filter(plane, size) == ndimage.maximum_filter(plane, size)


def find_border_mode(array: np.ndarray) -> tuple[int, float]:
    """Return the most frequent value on the in-plane border of a ``(k, j, i)`` array, and its fraction there."""
    border = np.concatenate([array[:, [0, -1]].ravel(), array[:, :, [0, -1]].ravel()])
    values, counts = np.unique(border, return_counts=True)
    return int(values[counts.argmax()]), counts.max() / border.size


def _has_gray_plateau(array: np.ndarray, white: int) -> bool:
    """Return whether values far from both black and white fill an area, as a class does and an edge does not."""
    for plane in array:
        is_gray = (plane > white // 8) & (plane < white - white // 8)
        if is_gray.any() and (
            ndimage.minimum_filter(is_gray, 7, mode="constant").any()
            or find_uniform_pixels(plane, 3)[is_gray].mean() > 0.1
        ):
            return True
    return False
