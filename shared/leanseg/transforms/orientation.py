"""Convert between any storage order and one canonical orientation, without copying."""

from dataclasses import dataclass
from typing import Literal, TypeVar

import nibabel as nib
import numpy as np

from ..io import Scan

Plane = Literal["sagittal", "coronal", "axial"]
PLANES: tuple[Plane, ...] = ("sagittal", "coronal", "axial")
# For each plane, the RAS axis and sign along which slices, rows and columns advance: the radiological view.
_VIEWS = {
    "axial": ((2, 1), (1, -1), (0, -1)),
    "coronal": ((1, -1), (2, -1), (0, -1)),
    "sagittal": ((0, -1), (2, -1), (1, -1)),
}
_Indices = TypeVar("_Indices", int, np.ndarray)
_MIN_THICK_SLICE_RATIO = 1.5
_OBLIQUE_COSINE = np.cos(np.radians(25))


def get_acquisition_plane(scan: Scan) -> tuple[Plane | None, bool]:
    """Return the anatomical plane nearest to a scan's slices, and whether the slices are oblique to it.

    The plane is ``None`` unless the scan has thick slices or a single slice.
    """
    if scan.affine is None:
        return None, False
    spacing, shape = scan.spacing[::-1], scan.shape[::-1]
    axis = int(np.argmin(shape) if min(shape) == 1 else spacing.argmax())
    if shape[axis] > 1 and spacing[axis] < _MIN_THICK_SLICE_RATIO * np.median(spacing):
        return None, False
    world = int(nib.io_orientation(scan.affine)[axis, 0])
    return PLANES[world], bool(abs(scan.affine[world, axis]) < _OBLIQUE_COSINE * spacing[axis])


@dataclass(frozen=True)
class Orientation:
    """The permutation and flips that convert a scan's ``(k, j, i)`` to ``(slice, row, column)``."""

    order: tuple[int, ...]
    flips: tuple[int, ...]
    shape: tuple[int, ...]
    spacing: tuple[float, ...]

    @classmethod
    def from_scan(cls, scan: Scan, plane: Plane | Literal["acquired"] = "axial") -> "Orientation":
        """Return the orientation with slices in ``plane``. Single slices and thick oblique slices keep their plane."""
        if scan.affine is None:
            return cls((0, 1, 2), (), scan.shape, (1.0, 1.0, 1.0))
        acquired_plane, is_oblique = get_acquisition_plane(scan)
        if acquired_plane and (plane == "acquired" or is_oblique or min(scan.shape) == 1):
            plane = acquired_plane
        directions = nib.io_orientation(scan.affine)[::-1]
        view = _VIEWS["axial" if plane == "acquired" else plane]
        order = tuple(list(directions[:, 0]).index(world) for world, _ in view)
        flips = tuple(axis - 3 for axis, (_, sign) in enumerate(view) if directions[order[axis], 1] != sign)
        return cls(order, flips, tuple(scan.shape[axis] for axis in order), tuple(scan.spacing[list(order)].tolist()))

    def __call__(self, stored: np.ndarray) -> np.ndarray:
        """Return a ``(..., slices, rows, columns)`` view of a ``(..., k, j, i)`` array."""
        return np.flip(np.moveaxis(stored, [axis - 3 for axis in self.order], [-3, -2, -1]), self.flips)

    def flip_indices(self, indices: _Indices, axis: int = 0) -> _Indices:
        """Convert indices along the oriented ``axis`` to storage order, or back."""
        return self.shape[axis] - 1 - indices if axis - 3 in self.flips else indices

    def inverse(self, oriented: np.ndarray) -> np.ndarray:
        """Return a ``(..., k, j, i)`` view of a ``(..., slices, rows, columns)`` array."""
        return np.moveaxis(np.flip(oriented, self.flips), [-3, -2, -1], [axis - 3 for axis in self.order])
