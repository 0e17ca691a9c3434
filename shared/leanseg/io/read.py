"""Read any supported file as an image or as a label."""

import glob
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..errors import InputError
from . import dicom
from .align import align_to_image
from .discover import IMAGE_2D_SUFFIXES, ITK_SUFFIXES, NIFTI_SUFFIXES, get_format_suffix, list_dicom_files
from .images_2d import read_2d_image
from .itk_formats import read_metaimage, read_nrrd
from .nifti import read_nifti
from .non_finite import replace_non_finite
from .scan import Scan
from .signatures import detect_format
from .slice_masks import match_slice_masks


def read_image(paths: str | Path | Sequence[str | Path], warn: bool = True) -> Scan:
    """Read an image. NaN and infinite voxels are replaced.

    Args:
        paths: a file or DICOM directory, or one for each channel.
        warn: log the number of replaced voxels.
    """
    channel_paths = [Path(path) for path in ([paths] if isinstance(paths, str | Path) else paths)]
    scans = [_read_scan(path) for path in channel_paths]
    with convert_read_errors(channel_paths[0]):
        return combine_channels(scans, warn)


def combine_channels(scans: Sequence[Scan], warn: bool = True) -> Scan:
    """Concatenate the channels of ``scans`` on the grid of the first one, and replace NaN and infinite voxels.

    Args:
        scans: one or more images, which are not modified.
        warn: log the number of replaced voxels.
    """
    scan, *others = scans
    if others:
        data = np.concatenate([scan.data, *(align_to_image(other, scan) for other in others)])
        fov_masks = [other.fov_mask for other in scans if other.fov_mask is not None]
        fov_mask = np.logical_and.reduce(fov_masks) if fov_masks else None
        names = tuple(name for other in scans for name in other.channel_names)
        names = names if len(set(names)) == len(data) else ()
        scan = replace(scan, data=data, is_color=False, fov_mask=fov_mask, channel_names=names)
    return replace_non_finite(scan, warn)


def read_label(path: Path, image: Scan) -> Scan:
    """Read a label or field of view with its stored values, in the voxel order of ``image``.

    Args:
        path: a file, or a directory with one 2D mask for each slice of a DICOM series.
        image: the image that the label belongs to.
    """
    with convert_read_errors(path):
        is_mask_directory = path.is_dir() and not list_dicom_files(path)
        label = _read_slice_masks(path, image) if is_mask_directory else _read_scan(path, as_label=True)
        if label.data.dtype.kind == "f" and not np.isfinite(label.data).all():
            raise InputError(f"{path}: the label holds NaN or infinite values. Set them to the background code.")
        if len(label.data) > 1 and not label.is_color:
            raise InputError(f"{path}: a label needs one code per voxel, but has {len(label.data)} along a 4th axis.")
        return replace(label, data=align_to_image(label, image), affine=image.affine)


@contextmanager
def convert_read_errors(path: Path) -> Iterator[None]:
    """Convert the exceptions of the format libraries into an :class:`InputError` that names ``path``."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        cause = (str(error).strip().splitlines() or [type(error).__name__])[-1]
        if isinstance(error, MemoryError) or "allocate memory" in cause:  # ITK raises RuntimeError
            raise InputError(f"{path}: there is not enough memory to read it. Crop or downsample it.") from error
        raise InputError(f"{path}: cannot be read ({cause}). It may be damaged or truncated.") from error


def _read_scan(path: Path, as_label: bool = False) -> Scan:
    with convert_read_errors(path):
        if path.name.startswith(dicom.SERIES_PREFIX) and not path.exists():
            series = path.name.removeprefix(dicom.SERIES_PREFIX)
            return dicom.read_dicom(list_dicom_files(path.parent), path, series, as_label)
        if not path.exists():
            raise InputError(f"{path}: no such file.")
        if path.is_dir():
            return dicom.read_dicom(list_dicom_files(path), path, as_label=as_label)
        return _read_file(path, as_label)


def _read_file(path: Path, as_label: bool) -> Scan:
    """Select the reader by the file's signature or, without one, by its suffix."""
    suffix = get_format_suffix(path)
    if suffix.startswith(".img") and any(path.parent.glob(f"{glob.escape(path.name[: -len(suffix)])}.[hH][dD][rR]*")):
        return read_nifti(path, is_pair=True)  # raw voxels, which can resemble any signature
    match detect_format(path):
        case "nifti":
            return read_nifti(path)
        case "nrrd":
            return read_nrrd(path)
        case "metaimage":
            return read_metaimage(path)
        case "tiff":
            from .tiff import read_tiff

            return read_tiff(path, as_label)
        case "pillow":
            return read_2d_image(path, as_label)
    if suffix.startswith(".hdr"):
        return read_nifti(path, is_pair=True)
    if dicom.is_dicom(path):
        return dicom.read_dicom([path], path, as_label=as_label)
    if suffix in IMAGE_2D_SUFFIXES:
        return read_2d_image(path, as_label)
    if suffix.startswith(".nii"):
        return read_nifti(path)
    if suffix in (".mha", ".mhd"):  # the header's keys are free text, so not every file has the signature
        return read_metaimage(path)
    if suffix in (*NIFTI_SUFFIXES, *ITK_SUFFIXES):
        raise ValueError(f"no valid header for the suffix {suffix}")
    raise InputError(
        f"{path}: not a format that leanseg reads. Use NIfTI, NRRD, MHA, DICOM, TIFF, PNG or JPEG. If the file is "
        "neither a scan nor a label, move it out of the directory."
    )


def _read_slice_masks(directory: Path, image: Scan) -> Scan:
    masks = [_read_scan(path, as_label=True) for path in match_slice_masks(directory, image)]
    channel_count = max(len(mask.data) for mask in masks)
    for mask in masks:
        if mask.shape[1:] != image.shape[1:]:
            raise InputError(f"{mask.path} ({mask.describe()}) is not the size of {image.path} ({image.describe()}).")
    data = np.concatenate([np.broadcast_to(mask.data, (channel_count, *mask.shape)) for mask in masks], axis=1)
    indices = [mask.palette_indices for mask in masks if mask.palette_indices is not None]
    palette_indices = np.concatenate(indices) if len(indices) == len(masks) else None
    return Scan(data, image.affine, directory, is_color=channel_count == 3, palette_indices=palette_indices)
