"""Read DICOM files as a volume or a 2D image."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from ...errors import InputError
from ...limits import MAX_PIXELS, check_size
from ..pixels import make_2d_scan
from ..scan import Scan
from .geometry import Frame, compute_affine, is_single_plane, is_slice_image, list_missing_plane_tags
from .header import Header, read_header, translate_errors
from .pixels import read_pixel_values
from .selection import select_frames, select_series


def read_dicom(files: list[Path], path: Path, series: str | None = None, as_label: bool = False) -> Scan:
    """Read one series.

    Args:
        files: DICOM files in any order. Objects that are not images are ignored.
        path: the file or directory that the user gave, for the result and for error messages.
        series: the number or UID of the series to read, if ``files`` has several.
        as_label: whether to skip the replacement of padding and the inversion of MONOCHROME1.

    Raises:
        InputError: if a file is damaged, or the files are not one evenly spaced volume or one 2D image.
    """
    with translate_errors(path):
        headers = select_series(_read_image_headers(files, path), path, series)
        if any(map(is_slice_image, headers)) and not (len(headers) == 1 and is_single_plane(headers[0])):
            header, scan = _read_volume(headers, path, as_label)
        else:
            header, scan = headers[0], _read_2d_image(headers, path, as_label)
        return replace(scan, modality=header.modality or None, patient_id=header.get_decoded_text("PatientID") or None)


def _read_image_headers(files: list[Path], path: Path) -> list[Header]:
    headers = [read_header(file) for file in files]
    if images := [header for header in headers if header.is_image]:
        return images
    for header in headers:
        if header.label_type:
            raise InputError(
                f"{header.path}: is a {header.label_type}, which holds named structures and no image or label map. "
                "Give the series that it was drawn on as the image, and this file as its label."
            )
    if dose_grids := [header for header in headers if header.has_pixels]:
        return dose_grids
    raise InputError(f"{path}: holds no DICOM image.")


def _get_size(header: Header) -> tuple[int, ...]:
    """Return the number of columns and rows, and for a color image of samples."""
    with translate_errors(header.path):
        sample_count = header.dataset.get("SamplesPerPixel") or 1
        return (header.dataset.Columns or 0, header.dataset.Rows or 0, *[sample_count] * (sample_count > 1))


def _check_intercepts(frames: list[Frame]) -> None:
    """Refuse a slice without ``RescaleIntercept`` if the other slices need one, because its values would be offset."""
    intercepts = [frame.header.get_number("RescaleIntercept", frame.index) for frame in frames]
    if None in intercepts and any(intercepts):
        raise InputError(
            f"{frames[intercepts.index(None)].header.path}: RescaleIntercept is missing, but other slices of the "
            "series have one. Export the series again."
        )


def _read_volume(headers: list[Header], path: Path, as_label: bool) -> tuple[Header, Scan]:
    for header in headers:
        check_size(header.path, (*_get_size(header), header.frame_count))
    frames = select_frames(headers, path)
    check_size(path, (*_get_size(frames[0].header), len(frames)))
    affine = compute_affine(frames, path)
    _check_intercepts(frames)
    volume = read_pixel_values([(frame.header, frame.index) for frame in frames], as_label)
    is_color = volume.ndim == 4
    if is_color and all(np.array_equal(volume[..., 0], volume[..., channel]) for channel in (1, 2)):
        volume, is_color = np.ascontiguousarray(volume[..., 0]), False
    return frames[0].header, Scan(
        np.moveaxis(volume, -1, 0) if is_color else volume[None],
        affine,
        path,
        is_color=is_color,
        slice_files=tuple(frame.header.path for frame in frames),
        slice_frames=tuple(frame.index for frame in frames),
    )


def _read_2d_image(headers: list[Header], path: Path, as_label: bool) -> Scan:
    header = headers[0]
    if (frame_count := sum(item.frame_count for item in headers)) > 1:
        raise InputError(
            f"{path}: has {frame_count} frames without {' or '.join(list_missing_plane_tags(header))}, so their "
            "positions in the patient are unknown. Export a volume with its geometry, or a single frame."
        )
    check_size(path, _get_size(header)[:2], MAX_PIXELS)
    return make_2d_scan(read_pixel_values([(header, 0)], as_label)[0], path)
