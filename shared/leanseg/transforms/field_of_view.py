"""Estimate the field of view of a 2D image, such as the circular one of a fundus photograph."""

import numpy as np
from scipy import ndimage

from .resample import resize_image

_THUMBNAIL_SIZE = 256


def estimate_field_of_view(image: np.ndarray) -> np.ndarray:
    """Return a boolean ``(1, rows, columns)`` mask for a ``(channels, 1, rows, columns)`` image.

    It is the convex hull of the largest region that is brighter than the background in the first (red) channel, or the
    whole image if the corners are not dark. The threshold is well below Otsu's, which would exclude a dim periphery.
    """
    from skimage.filters import threshold_otsu
    from skimage.morphology import convex_hull_image

    shape = image.shape[1:]
    thumbnail_shape = [1, *(max(1, round(side * min(1, _THUMBNAIL_SIZE / max(shape)))) for side in shape[1:])]
    red = ndimage.median_filter(resize_image(image[:1], thumbnail_shape)[0, 0].numpy(), 3)
    background = float(np.median(red[np.ix_([0, -1], [0, -1])]))
    otsu_threshold = float(threshold_otsu(red))
    if min(red.shape) < 8 or background - red.min() >= 0.4 * (otsu_threshold - red.min()):
        return np.ones(shape, bool)
    components, _ = ndimage.label(ndimage.binary_opening(red > background + 0.25 * (otsu_threshold - background)))
    sizes = np.bincount(components.ravel())[1:]
    if sizes.max(initial=0) < 0.2 * red.size:
        return np.ones(shape, bool)
    hull = convex_hull_image(components == sizes.argmax() + 1)
    return resize_image(hull[None, None], shape)[0].numpy() > 0.5


def measure_fov_width(fov_mask: np.ndarray) -> int:
    """Return the longer side of the bounding box of ``fov_mask``, which is the diameter even of a cropped circle."""
    return max(1, *(int(np.count_nonzero(fov_mask.any((0, axis)))) for axis in (1, 2)))
