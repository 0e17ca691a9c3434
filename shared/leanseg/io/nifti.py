"""Read NIfTI and Analyze files and write NIfTI masks, through nibabel."""

import math
from pathlib import Path
from typing import IO, Any

import nibabel as nib
import numpy as np
from nibabel.arrayproxy import ArrayProxy
from nibabel.filename_parser import types_filenames
from nibabel.spatialimages import SpatialImage
from nibabel.volumeutils import array_from_file
from numpy.lib.recfunctions import structured_to_unstructured

from ..errors import InputError
from ..limits import check_size
from .nifti_geometry import compute_itk_affine, get_mm_per_unit, has_orientation, resolve_affine
from .scan import Scan, convert_to_millimeters
from .signatures import open_decompressed

_QUATERNION_FIELDS = ("quatern_b", "quatern_c", "quatern_d")
_GEOMETRY_FIELDS = (
    *("qform_code", *_QUATERNION_FIELDS, "qoffset_x", "qoffset_y", "qoffset_z"),
    *("sform_code", "srow_x", "srow_y", "srow_z"),
)


def read_nifti(path: Path, is_pair: bool = False) -> Scan:
    """Read a NIfTI or Analyze file. Axes after the third become channels.

    Args:
        path: the file, which may be compressed with gzip.
        is_pair: ``path`` is either file of a ``.hdr`` and ``.img`` pair.
    """
    header_path, data_path = _get_pair_paths(path) if is_pair else (path, path)
    with open_decompressed(header_path) as stream:
        header = _read_header(stream)
    check_size(path, header.get_data_shape())
    with open_decompressed(data_path) as stream:
        proxy = ArrayProxy(stream, header)
        offset = proxy.offset if is_pair else max(proxy.offset, header.sizeof_hdr + 4)
        data = array_from_file(proxy.shape, proxy.dtype, stream, offset, mmap=False)
        stream.read(1)  # gzip verifies its checksum only at the end of the stream
    if (proxy.slope, proxy.inter) != (1, 0) and data.dtype.kind in "iuf":
        data = data.astype(np.float32, copy=False)
        data *= np.float32(proxy.slope)
        data += np.float32(proxy.inter)
    return _make_scan(data, header, path)


def convert_nibabel_image(image: SpatialImage, path: Path) -> Scan:
    """Convert an in-memory nibabel image with the checks of :func:`read_nifti`.

    Args:
        image: the image, which is not modified. The result may share its array.
        path: the name to use in error messages.
    """
    check_size(path, image.shape)
    if image.affine is None and not has_orientation(image.header) and set(image.header.get_zooms()) == {1}:
        raise InputError(f"{path}: the image has no affine, so its spacing is unknown. Create it with its affine.")
    image_class = type(image) if isinstance(image, nib.Nifti1Pair) else nib.Nifti1Image
    if isinstance(image, nib.AnalyzeImage) and not isinstance(image, nib.Nifti1Pair):
        header = image.header.copy()
    else:  # the constructor writes a modified `image.affine` into its copy of the header
        header = image_class(image.dataobj, image.affine, image.header).header
    return _make_scan(np.asarray(image.dataobj), header, path)


def write_nifti(mask: np.ndarray, reference: Scan, path: Path) -> None:
    """Write a ``(k, j, i)`` mask with the geometry fields of ``reference`` and none of its header's text."""
    header = reference.header
    if isinstance(header, nib.Nifti1Header):
        image_class = nib.Nifti2Image if isinstance(header, nib.Nifti2Header) else nib.Nifti1Image
        image = image_class(mask.T.reshape(header.get_data_shape()[:3]), None)
        for name in _GEOMETRY_FIELDS:
            image.header[name] = header[name]
        image.header["pixdim"][:4] = header["pixdim"][:4]
        image.header["xyzt_units"] = header["xyzt_units"] % 8
    else:
        affine = reference.viewer_affines[0] if reference.viewer_affines else reference.affine
        is_in_mm = np.allclose(nib.affines.voxel_sizes(affine)[::-1], reference.spacing)
        image = nib.Nifti1Image(mask.T.squeeze(2) if reference.has_two_axes else mask.T, affine)
        image.set_sform(affine, code="scanner")
        image.set_qform(affine, code="scanner")
        image.header.set_xyzt_units("mm" if is_in_mm else "unknown")
    nib.save(image, path)


def _get_pair_paths(path: Path) -> tuple[Path, Path]:
    """Return the header and data paths. Either file of the pair may be compressed."""
    names = types_filenames(path, nib.AnalyzeImage.files_types, trailing_suffixes=(".gz",))
    header_path, data_path = (
        next(filter(Path.exists, map(Path, (name, f"{name}.gz", name.removesuffix(".gz")))), Path(name))
        for name in (names["header"], names["image"])
    )
    return header_path, data_path


def _read_header(stream: IO[bytes]) -> Any:
    """Read a header without nibabel's repairs, which would replace a missing spacing with 1."""
    prefix = stream.read(nib.Nifti2Header.sizeof_hdr)
    for header_class in (nib.Nifti2Header, nib.Nifti1Header, nib.Spm2AnalyzeHeader):
        if header_class.may_contain_header(prefix):
            return header_class(prefix[: header_class.sizeof_hdr], check=False)
    raise ValueError("no NIfTI or Analyze header")


def _make_scan(data: np.ndarray, header: Any, path: Path) -> Scan:
    """Make a scan from an ``(i, j, k, ...)`` array. ``header`` is repaired in place."""
    if data.dtype.kind == "c":
        raise InputError(f"{path}: the voxels are complex numbers. Save their magnitude.")
    data = data.reshape((*(*data.shape, 1, 1)[:3], -1), order="F")
    is_color = data.dtype.names is not None
    if is_color:
        data = structured_to_unstructured(data[..., 0])[..., :3]
    data = data.T.astype(data.dtype.newbyteorder("="), copy=False)

    is_valid = np.nan_to_num(header["pixdim"][1:4], posinf=0, neginf=0) != 0
    has_pixdim = bool(is_valid[np.array(data.shape[:0:-1]) > 1].all())
    header["pixdim"][1:4] = np.where(is_valid, header["pixdim"][1:4], 1)
    header.check_fix()
    if isinstance(header, nib.Nifti1Header):  # as in ITK, a quaternion that is too long is normalized
        norm = max(1.0, math.hypot(*(header[name] for name in _QUATERNION_FIELDS)))
        for name in _QUATERNION_FIELDS:
            header[name] /= norm
    mm_per_unit = get_mm_per_unit(header)
    affine = convert_to_millimeters(resolve_affine(header, has_pixdim, path), mm_per_unit, data.shape[1:], path)
    itk_affine = np.diag([mm_per_unit] * 3 + [1]) @ compute_itk_affine(header)
    return Scan(
        data,
        affine,
        path,
        has_orientation=has_orientation(header),
        is_color=is_color,
        header=header if isinstance(header, nib.Nifti1Header) else None,
        viewer_affines=(itk_affine, header.get_best_affine()),
    )
