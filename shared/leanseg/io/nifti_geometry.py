"""Resolve the sform, qform, ``pixdim`` and length unit of a NIfTI or Analyze header into one affine."""

from pathlib import Path

import nibabel as nib
import numpy as np
from nibabel.affines import voxel_sizes

from ..errors import InputError
from .scan import LPS_TO_RAS

_MM_PER_UNIT_CODE = {1: 1000.0, 3: 0.001}  # meters and micrometers
_SCANNER_CODE = 1
_SPACING_RTOL = 0.01


def get_mm_per_unit(header: nib.AnalyzeHeader) -> float:
    """Return the header's length unit in millimeters. An unknown unit counts as 1 mm."""
    return _MM_PER_UNIT_CODE.get(int(header["xyzt_units"]) % 8, 1.0) if isinstance(header, nib.Nifti1Header) else 1.0


def has_orientation(header: nib.AnalyzeHeader) -> bool:
    """Return whether the header has a valid sform or qform code."""
    return isinstance(header, nib.Nifti1Header) and bool(header["sform_code"] or header["qform_code"])


def compute_itk_affine(header: nib.AnalyzeHeader) -> np.ndarray:
    """Return the RAS affine with which ITK and 3D Slicer display the file, in the header's length unit."""
    if _has_sform(header) and (header["sform_code"] == _SCANNER_CODE or not header["qform_code"]):
        affine = header.get_sform()
    else:
        affine = header.get_qform() if has_orientation(header) and header["qform_code"] else LPS_TO_RAS
    return affine @ np.diag([*(header["pixdim"][1:4] / voxel_sizes(affine)), 1])


def resolve_affine(header: nib.AnalyzeHeader, has_pixdim: bool, path: Path) -> np.ndarray:
    """Return the true RAS affine, in the header's length unit. Without an orientation, the axes are LAS.

    Args:
        header: a header in which nibabel has replaced zeros in ``pixdim`` with ones.
        has_pixdim: whether ``pixdim`` was nonzero before that replacement.
        path: the file, for error messages.

    Raises:
        InputError: the header has no spacing, or its fields conflict and neither is a placeholder.
    """
    if not _has_sform(header):
        if not has_pixdim or (has_orientation(header) and not header["qform_code"]):
            raise InputError(
                f"{path}: the header has no spacing: pixdim or the sform is zero or not a number. "
                "Set both, for example by saving nibabel.Nifti1Image(array, affine)."
            )
        return header.get_qform() if has_orientation(header) else header.get_base_affine()

    sform, pixdim = header.get_sform(), header["pixdim"][1:4]
    qform = header.get_qform() if header["qform_code"] and has_pixdim else None
    is_consistent = _matches_pixdim(sform, header)
    if not is_consistent and np.allclose(voxel_sizes(sform), 1, atol=1e-4):
        return compute_itk_affine(header) if qform is None else qform
    if qform is not None:
        if _is_placeholder(sform) and not _is_placeholder(qform) and header["sform_code"] != _SCANNER_CODE:
            return qform
        if np.linalg.det(sform) * np.linalg.det(qform) < 0 and min((*header.get_data_shape(), 1, 1)[:3]) > 1:
            raise InputError(
                f"{path}: the qform (axes {''.join(nib.aff2axcodes(qform))}) and the sform (axes "
                f"{''.join(nib.aff2axcodes(sform))}) have opposite handedness, so left and right are ambiguous. "
                "Copy the correct one over the other, with nibabel's set_qform or set_sform, or with "
                "'fslorient -copysform2qform' or '-copyqform2sform'."
            )
    if is_consistent or (np.allclose(pixdim, 1) and (qform is None or _is_placeholder(qform))):
        return sform
    if qform is not None and header["sform_code"] != _SCANNER_CODE:  # the sform is a registration to a template
        return qform
    raise InputError(
        f"{path}: the sform has the spacing {_format_spacing(voxel_sizes(sform))}, but pixdim has "
        f"{_format_spacing(pixdim)}. Set both to the true spacing, for example by saving "
        "nibabel.Nifti1Image(array, affine)."
    )


def _has_sform(header: nib.AnalyzeHeader) -> bool:
    sform = header.get_sform(coded=True)[0] if isinstance(header, nib.Nifti1Header) else None
    return bool(sform is not None and np.isfinite(sform).all() and np.linalg.det(sform) != 0)


def _matches_pixdim(sform: np.ndarray, header: nib.Nifti1Header) -> bool:
    """Compare the spacing along axes longer than 1. With gantry tilt, ``pixdim`` may be the perpendicular distance."""
    pixdim = header["pixdim"][1:4]
    matches = np.isclose(voxel_sizes(sform), pixdim, rtol=_SPACING_RTOL, atol=0)
    matches |= np.isclose(1 / np.linalg.norm(np.linalg.inv(sform)[:3, :3], axis=1), pixdim, rtol=_SPACING_RTOL, atol=0)
    return bool(matches[np.array((*header.get_data_shape(), 1, 1)[:3]) > 1].all())


def _is_placeholder(affine: np.ndarray) -> bool:
    """Return whether ``affine`` is the identity, apart from signs."""
    return np.allclose(abs(affine), np.eye(4), atol=1e-4)


def _format_spacing(spacing: np.ndarray) -> str:
    return " x ".join(f"{step:.4g}" for step in spacing)
