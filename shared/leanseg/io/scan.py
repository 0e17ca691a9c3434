"""The array and geometry representation that every reader returns."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np

from ..errors import InputError

LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
_MAX_EXTENT_MM = 10_000


@dataclass(frozen=True)
class Scan:
    """An image or label in the voxel order of its file.

    Attributes:
        data: ``(channels, k, j, i)``, where ``i`` is the file's fastest axis. A 2D image is ``(channels, 1, rows,
            columns)`` in display orientation. Slope and intercept are applied.
        affine: maps the voxel center ``(i, j, k, 1)`` to RAS millimeters. ``None`` for a 2D image.
        path: the file or DICOM directory, for messages.
        has_orientation: whether the file defines the anatomical direction of its axes.
        is_color: whether the channels are red, green and blue.
        modality: the DICOM modality code, if the file has one.
        header: the NIfTI header, from which a mask copies its geometry fields.
        slice_files: the files of a DICOM series, in the order of ``k``.
        slice_frames: the frame index of each slice within its file.
        names: the name of each label code, if a label file has names.
        palette_indices: the ``(k, j, i)`` palette indices of an indexed-color image.
        fov_mask: boolean ``(k, j, i)`` field of view that the file itself defines, such as its opaque pixels.
        patient_id: the DICOM ``PatientID``, used only to group cases by patient.
        channel_names: the name of each channel, or empty if the names are unknown.
        viewer_affines: the affines that ITK (first) and nibabel derive from the header. They differ from ``affine``
            if the header is incomplete or inconsistent, and a label saved by either library may carry them.
        has_two_axes: whether a one-slice volume comes from a 2D file, so that its mask is also written in 2D.
    """

    data: np.ndarray
    affine: np.ndarray | None
    path: Path
    has_orientation: bool = True
    is_color: bool = False
    modality: str | None = None
    header: Any = None
    slice_files: tuple[Path, ...] = ()
    slice_frames: tuple[int, ...] = ()
    names: dict[int, str] = field(default_factory=dict)
    palette_indices: np.ndarray | None = None
    fov_mask: np.ndarray | None = None
    patient_id: str | None = None
    channel_names: tuple[str, ...] = ()
    viewer_affines: tuple[np.ndarray, ...] = ()
    has_two_axes: bool = False

    def __post_init__(self) -> None:
        if self.affine is not None and not (np.isfinite(self.affine).all() and np.linalg.det(self.affine) != 0):
            raise InputError(f"{self.path}: the header's spacing or direction is zero or not a number.")

    @property
    def is_2d(self) -> bool:
        return self.affine is None

    @property
    def shape(self) -> tuple[int, ...]:
        """The spatial shape ``(k, j, i)``."""
        return self.data.shape[1:]

    @property
    def spacing(self) -> np.ndarray:
        """The spacing along ``(k, j, i)`` in millimeters, or ones for a 2D image."""
        return np.ones(3) if self.affine is None else np.linalg.norm(self.affine[:3, :3], axis=0)[::-1]

    @property
    def voxel_size(self) -> float:
        """The voxel volume in cubic millimeters, or 1 for a 2D image."""
        return 1.0 if self.affine is None else float(abs(np.linalg.det(self.affine[:3, :3])))

    def describe(self) -> str:
        """Format the size, spacing, axis codes and origin for a message."""
        if self.affine is None:
            slices = f" x {self.shape[0]} slices" if self.shape[0] > 1 else ""
            return f"{self.shape[2]} x {self.shape[1]} pixels{slices}"
        size = " x ".join(str(side) for side in self.shape[::-1])
        spacing = " x ".join(f"{step:.4g}" for step in self.spacing[::-1])
        origin = ", ".join(f"{position:.1f}" for position in self.affine[:3, 3])
        axes = "".join(code or "?" for code in nib.aff2axcodes(self.affine))
        return f"{size} voxels of {spacing} mm, axes {axes}, origin ({origin})"


def convert_to_millimeters(affine: np.ndarray, mm_per_unit: float, shape: tuple[int, ...], path: Path) -> np.ndarray:
    """Scale ``affine`` to millimeters. Refuse a unit that makes a volume of ``(k, j, i)`` ``shape`` exceed 10 m."""
    scaled = np.diag([mm_per_unit] * 3 + [1]) @ affine
    extent_mm = (nib.affines.voxel_sizes(scaled) * np.subtract(shape[::-1], 1)).max()
    if mm_per_unit > 1 and extent_mm > _MAX_EXTENT_MM:
        raise InputError(
            f"{path}: with the header's length unit of {mm_per_unit:g} mm, the spacing makes the volume "
            f"{extent_mm / 1000:.0f} m wide. Correct the unit: 'xyzt_units' in NIfTI, 'space units' in NRRD."
        )
    return scaled
