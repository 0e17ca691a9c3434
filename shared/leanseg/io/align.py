"""Reorder a label or an additional channel onto an image's grid, if only the storage order differs."""

from itertools import product

import numpy as np

from ..errors import InputError
from .scan import Scan

_TOLERANCE_VOXELS = 0.2


def align_to_image(other: Scan, image: Scan) -> np.ndarray:
    """Return ``other.data`` as ``(channels, k, j, i)`` in the voxel order of ``image``, without interpolation.

    Raises:
        InputError: the voxel centers of the two scans do not coincide.
    """
    if other.affine is None or image.affine is None:
        if other.shape == image.shape and (other.is_2d == image.is_2d or image.shape[0] == 1):
            return other.data
    else:
        other_affines, image_affines = (other.affine, *other.viewer_affines), (image.affine, *image.viewer_affines)
        for other_affine, image_affine in product(other_affines, image_affines):
            data = _reorder_voxels(other, np.linalg.solve(image_affine, other_affine), image.shape)
            if data is not None:
                return data
    raise InputError(
        f"{other.path} ({other.describe()}) is not on the grid of {image.path} ({image.describe()}). "
        "Export it with that image as the reference."
    )


def _reorder_voxels(scan: Scan, to_image: np.ndarray, image_shape: tuple[int, ...]) -> np.ndarray | None:
    """Apply the 4 x 4 index transform ``to_image`` if it only permutes and flips axes. Otherwise return ``None``."""
    size = np.array(scan.shape[::-1])
    if (size == 1).any() and scan.shape == image_shape:  # the thickness of a single slice is irrelevant
        to_image[:, :3][:, size == 1] = np.eye(4, 3)[:, size == 1]
    rounded = np.rint(to_image)
    corners = np.array([(*corner, 1) for corner in product(*[(0, length - 1) for length in size])]).T
    steps = rounded[:3, :3]
    is_permutation = (abs(steps).sum(0) == 1).all() and (abs(steps).sum(1) == 1).all()
    if not is_permutation or abs((to_image - rounded) @ corners).max() > _TOLERANCE_VOXELS:
        return None

    source_axes = abs(steps).argmax(1)[::-1]
    data = scan.data.transpose(0, *(3 - source_axes))
    data = np.flip(data, tuple(3 - axis for axis in range(3) if steps[axis].sum() < 0))
    pad_before = (rounded @ corners)[2::-1].min(1).astype(int)
    pad_after = np.array(image_shape) - pad_before - data.shape[1:]
    if not (pad_before.any() or pad_after.any()):
        return data
    if scan.names and min(pad_before.min(), pad_after.min()) >= 0:  # 3D Slicer may crop a segmentation
        return np.pad(data, [(0, 0), *zip(pad_before, pad_after, strict=True)])
    return None
