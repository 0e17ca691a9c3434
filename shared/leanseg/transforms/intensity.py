"""Intensity normalization of channel-first arrays or tensors. Each class also works in MONAI's ``Compose``."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from pydantic import FiniteFloat

from ..errors import InputError

_MAX_FAT_HU = -20.0  # every CT field of view contains fat or air, which are below this value
_MIN_AIR_HU = -1100.0  # lower values are padding outside the reconstruction circle


def is_hounsfield(values: np.ndarray) -> bool:
    """Return whether ``values`` can be Hounsfield units, unlike rescaled CT, CT without its intercept, or MR.

    Args:
        values: a uniform sample of the voxels, or evenly spaced quantiles of them, in any shape.
    """
    unpadded = values[values > _MIN_AIR_HU]
    if not (unpadded.size and unpadded.min() < _MAX_FAT_HU and unpadded.max() > 0):
        return False
    # Interpolated padding, noise or a padding value near -1000 can also be negative.
    return not has_offset_tissue_peak(values)


def has_offset_tissue_peak(values: np.ndarray) -> bool:
    """Return whether fat and soft tissue form a peak near +1000, as in CT without its rescale intercept.

    True Hounsfield units have only a small part of their bone there.

    Args:
        values: a uniform sample of the voxels, or evenly spaced quantiles of them, in any shape.
    """
    unpadded = values[values > max(_MIN_AIR_HU, values.min())]
    peak_count = np.count_nonzero((unpadded > 850) & (unpadded < 1250))
    air_and_fat_count, dense_count = np.count_nonzero(unpadded < -80), np.count_nonzero(unpadded > 400)
    return bool(peak_count > max(float(air_and_fat_count), 0.6 * float(dense_count), 0.05 * unpadded.size))


class IntensityNormalization:
    """``(image - low) / (high - low)`` per channel, where a subclass computes ``low`` and ``high``.

    Computing and applying the range are separate steps, so that a large volume can be normalized in chunks.
    """

    clip = True

    def compute_intensity_range(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the intensities that map to 0 and to 1 in each channel, given a ``(channels, count)`` sample."""
        raise NotImplementedError

    def apply(self, image: torch.Tensor, intensity_range: tuple[np.ndarray, np.ndarray]) -> torch.Tensor:
        """Normalize a ``(channels, ...)`` image into a new float32 tensor."""
        low, high = (
            torch.tensor(bound, dtype=torch.float32, device=image.device).reshape(-1, *[1] * (image.ndim - 1))
            for bound in intensity_range
        )
        scaled = (image.float() - low).div_(torch.where(high > low, high - low, 1))
        return scaled.clamp_(0, 1) if self.clip else scaled

    def __call__(self, img: Any) -> Any:
        from monai.utils import convert_to_dst_type, convert_to_numpy

        values = convert_to_numpy(img, dtype=np.float32)
        scaled = self.apply(torch.tensor(values), self.compute_intensity_range(values.reshape(len(values), -1)))
        return convert_to_dst_type(scaled, img, dtype=torch.float32)[0]


class HUWindow(IntensityNormalization):
    """Clip CT to ``[low, high]`` Hounsfield units and scale that to [0, 1].

    Unlike MONAI's ``ScaleIntensityRange``, it refuses a scan that has already been rescaled, which would otherwise
    give a plausible but wrong image.

    Args:
        low: the value that maps to 0.
        high: the value that maps to 1.
    """

    def __init__(self, low: FiniteFloat = -200.0, high: FiniteFloat = 250.0) -> None:
        if low >= high:
            raise InputError(f"The window's low ({low}) must be less than its high ({high}).")
        self.low, self.high = low, high

    def compute_intensity_range(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if not is_hounsfield(values):
            raise InputError(
                f"values run from {values.min():.4g} to {values.max():.4g}, but the window {self.low:g} to "
                f"{self.high:g} requires Hounsfield units (about -1000 to 1000 or more, with air at -1000 and water "
                "at 0, apart from padding). Use the CT with its rescale intercept applied and no other scaling."
            )
        return np.array([self.low]), np.array([self.high])


class PercentileNormalize(IntensityNormalization):
    """Clip each channel to two of its own percentiles and scale that to [0, 1].

    Args:
        lower: the percentile that maps to 0.
        upper: the percentile that maps to 1. With ``lower=0`` and ``upper=100``, this is min-max scaling.
    """

    def __init__(self, lower: float = 2.0, upper: float = 98.0) -> None:
        if not 0 <= lower < upper <= 100:
            raise InputError(f"Percentiles need 0 <= lower < upper <= 100, not {lower} and {upper}.")
        self.lower, self.upper = lower, upper

    def compute_intensity_range(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        low, high = np.percentile(values, [self.lower, self.upper], axis=1)
        return low, np.where(high > low, high, values.max(1))  # a small object on a constant background


class ZScore(IntensityNormalization):
    """Normalize each channel to mean 0 and standard deviation 1."""

    clip = False

    def compute_intensity_range(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        mean = values.mean(1, dtype=np.float64)
        return mean, mean + values.std(1, dtype=np.float64)


class FixedScale(IntensityNormalization):
    """Compute ``(image - offset) / scale`` with the same constants for every scan.

    Args:
        offset: one value, or one per channel.
        scale: one value, or one per channel.
        clip: clip the result to [0, 1].
    """

    def __init__(
        self,
        offset: FiniteFloat | Sequence[FiniteFloat] = 0.0,
        scale: float | Sequence[float] = 1.0,
        clip: bool = False,
    ):
        self.offset, self.scale, self.clip = offset, scale, clip

    def compute_intensity_range(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        offset, scale = np.broadcast_arrays(np.atleast_1d(self.offset), np.atleast_1d(self.scale))
        if len(offset) not in (1, len(values)):
            raise InputError(f"has {len(values)} channels, but the intensity scale is given for {len(offset)}.")
        return offset, offset + scale


INTENSITY_NORMALIZATIONS = {cls.__name__: cls for cls in (HUWindow, PercentileNormalize, ZScore, FixedScale)}
