"""Rasterize the contours of a DICOM RTSTRUCT on an image. They are placed by their coordinates alone."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from nibabel.affines import apply_affine

from ...errors import InputError
from ..polygons import draw_outline, fill_polygons
from ..scan import LPS_TO_RAS, Scan
from .geometry import MAX_STEP_DEVIATION
from .header import Header, get_raw_text, parse_numbers
from .references import Match, check_identity, get_reference, list_items, make_mismatch_error

_XOR_TYPE = "CLOSEDPLANAR_XOR"
_CLOSED_TYPES = ("CLOSED_PLANAR", _XOR_TYPE, "INTERPOLATED_PLANAR")
_EDGE_TOLERANCE_VOXELS = 2
_CENTER_TOLERANCE_VOXELS = 0.02


def list_rois(header: Header, image: Scan) -> list[tuple[str, Callable[[], np.ndarray]]]:
    """Return the name of each ROI with a closed contour, and a function that returns its ``(k, j, i)`` mask."""
    if image.affine is None:
        raise make_mismatch_error(header.path, "contours need an image with a position in the patient", image)
    _check_complete(header)
    match = check_identity(header, image)
    names: dict[int, str] = {}
    for roi in list_items([header.dataset], "StructureSetROISequence"):
        name = Header(header.path, roi).get_decoded_text("ROIName")
        if names.setdefault(int(roi.ROINumber), name) != name:
            raise InputError(f"{header.path}: two structures have the ROINumber {roi.ROINumber}. Export it again.")
    rois: list[tuple[str, Callable[[], np.ndarray]]] = []
    contours_by_number = defaultdict(list)
    for item in list_items([header.dataset], "ROIContourSequence"):
        for contour in list_items([item], "ContourSequence"):
            if _get_contour_type(contour) in _CLOSED_TYPES and contour.get_item("ContourData") is not None:
                contours_by_number[int(item.ReferencedROINumber)].append(contour)
    for number in dict.fromkeys([*names, *contours_by_number]):
        if contours := contours_by_number.get(number):
            name = names.get(number) or f"ROI {number}"
            rois.append((name, partial(_rasterize_roi, header, name, contours, image, match)))
    return rois


def _check_complete(header: Header) -> None:
    """Refuse a truncated file, of which pydicom would parse the first contours without an error."""
    element = header.dataset.get_item("ROIContourSequence")
    if element is None or (element.is_raw and len(element.value or b"") < element.length):
        raise InputError(f"{header.path}: damaged DICOM file: its contours are missing or cut off. Export it again.")


def _get_contour_type(contour: Any) -> str:
    return get_raw_text(contour, "ContourGeometricType").upper() or "CLOSED_PLANAR"


def _read_points(header: Header, name: str, contour: Any) -> np.ndarray:
    """Return the ``(n, 3)`` points of a contour in RAS millimeters."""
    text = get_raw_text(contour, "ContourData")
    numbers = parse_numbers(text, text.count("\\") + 1) if text else np.empty(0)
    declared_count = get_raw_text(contour, "NumberOfContourPoints")
    # Writers disagree about whether a repeated first point counts.
    if numbers is None or len(numbers) % 3 or (declared_count.isdigit() and len(numbers) < 3 * int(declared_count) - 3):
        raise InputError(f"{header.path}: the ContourData of '{name}' is incomplete or not numeric. Export it again.")
    return numbers.reshape(-1, 3) @ LPS_TO_RAS[:3, :3]


def _rasterize_roi(header: Header, name: str, contours: list[Any], image: Scan, match: Match) -> np.ndarray:
    assert image.affine is not None
    mask = np.zeros(image.shape, bool)
    point_arrays = [points for contour in contours if len(points := _read_points(header, name, contour))]
    if not point_arrays:
        raise InputError(f"{header.path}: the ContourData of '{name}' is empty. Export it again.")
    to_indices = np.linalg.inv(image.affine)
    polygons = [apply_affine(to_indices, points)[:, ::-1] for points in point_arrays]  # (k, j, i)
    # A converted volume may store the acquired slices along any axis.
    axis = int(np.max([np.ptp(polygon, axis=0) for polygon in polygons], axis=0).round(2).argmin())
    cause = _find_mismatch(polygons, axis, image.shape, is_cited=match is not Match.NONE)
    if not cause and match is Match.FRAME_OF_REFERENCE and get_reference(header).series_uids:
        gaps = np.diff(np.unique([round(polygon[0, axis]) for polygon in polygons]))
        if len(gaps) > 1 and np.gcd.reduce(gaps) > 1:
            cause = "were drawn on another series with thicker slices"
    if cause:
        all_points = np.concatenate(point_arrays)
        start, end = (", ".join(f"{x:.1f}" for x in corner) for corner in (all_points.min(0), all_points.max(0)))
        description = f"the contours of '{name}', from ({start}) to ({end}) mm, {cause}"
        raise make_mismatch_error(header.path, description, image)

    polygons_by_slice = defaultdict(list)
    for polygon in polygons:
        polygons_by_slice[round(polygon[0, axis])].append(np.delete(polygon, axis, 1)[:, ::-1])
    # Contours that were traced from a mask by OpenCV run through the centers of its boundary pixels.
    vertices = np.delete(np.concatenate(polygons), axis, 1)
    is_on_centers = abs(vertices - vertices.round()).max() < _CENTER_TOLERANCE_VOXELS
    use_xor = any(_get_contour_type(contour) == _XOR_TYPE for contour in contours)
    for index, slice_polygons in polygons_by_slice.items():
        plane = np.moveaxis(mask, axis, 0)[index]
        fill_polygons(plane, slice_polygons, use_xor)
        for polygon in slice_polygons if is_on_centers else ():
            draw_outline(plane, polygon.round().astype(int))
    return mask


def _find_mismatch(polygons: list[np.ndarray], axis: int, shape: tuple[int, ...], is_cited: bool) -> str | None:
    """Return why ``(n, 3)`` polygons in voxel indices do not lie on the slices along ``axis``, or ``None``."""
    if max(np.ptp(polygon[:, axis]) for polygon in polygons) > 2 * MAX_STEP_DEVIATION:
        return "are not parallel to its slices"
    points = np.concatenate(polygons)
    slice_indices = points[:, axis].round()
    if slice_indices.min() < 0 or slice_indices.max() >= shape[axis]:
        return "extend beyond its first or last slice"
    if max(abs(polygon[:, axis] - round(polygon[0, axis])).max() for polygon in polygons) > MAX_STEP_DEVIATION:
        return "lie between its slices"
    # A margin or a couch may leave the field of view, which is accepted if the UIDs confirm the image.
    distances = np.maximum(-points, points - np.subtract(shape, 1)).max(1)
    outside_fraction = np.mean(distances > _EDGE_TOLERANCE_VOXELS)
    if outside_fraction > (0.5 if is_cited else 0) or distances.max() > 4 * max(shape):
        return "extend beyond its field of view"
    return None
