"""Draft labels: label maps in which only the slices that a user has edited count as labeled.

A JSON file beside the draft records each suggested slice as it was written. Each such slice also has a marker in one
corner, which the user erases to confirm a slice that needs no other edit.
"""

import zlib
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import numpy as np
from pydantic import BaseModel, Field, ValidationError

from ...errors import InputError, logger
from ...io import Scan
from ...limits import MAX_CODE
from ...transforms.orientation import Orientation
from .schema import LabelSchema

RECORD_SUFFIX = ".draft.json"
_MARKER_FRACTION = 0.04
_MIN_MARKER_PIXELS = 2


class DraftRecord(BaseModel):
    """What a draft held when it was written.

    Attributes:
        shape: the ``(k, j, i)`` shape of the image.
        axis: the axis of ``(k, j, i)`` that slice indices refer to.
        ignore_code: the code of unlabeled voxels.
        marker_code: the code of the markers.
        labeled_slices: the slices that were labeled before.
        suggested_slices: the checksum of each suggested slice.
    """

    shape: tuple[int, ...]
    axis: int = Field(ge=0, le=2)
    ignore_code: int = Field(ge=0, le=MAX_CODE)
    marker_code: int = Field(ge=0, le=MAX_CODE)
    labeled_slices: list[int]
    suggested_slices: dict[int, int]


def choose_draft_codes(classes: LabelSchema, is_2d: bool) -> tuple[int, int]:
    """Return an ignore code and a marker code that no class has. In a 2D mask, white usually means foreground."""
    start = MAX_CODE if classes.instances else 127 if is_2d else 255
    used_codes = {*classes.code_to_index, *classes.ignore}
    free_codes = (code for code in (*range(start, 0, -1), *range(start + 1, MAX_CODE)) if code not in used_codes)
    return next((code for code in classes.ignore if code), None) or next(free_codes), next(free_codes)


def build_draft(
    codes: np.ndarray,
    scan: Scan,
    labeled_slices: Collection[int],
    suggested_slices: Collection[int],
    ignore_code: int,
    marker_code: int,
) -> tuple[np.ndarray, DraftRecord]:
    """Return a ``(k, j, i)`` draft and its record.

    Args:
        codes: ``(k, j, i)`` codes, of which only ``labeled_slices`` and ``suggested_slices`` are used.
        scan: the image. Slice indices are in its storage order, and slices are in its plane of acquisition.
        labeled_slices: the slices that are already labeled.
        suggested_slices: the slices to correct.
        ignore_code: the code of all other slices.
        marker_code: the code of the markers.
    """
    orientation = Orientation.from_scan(scan, "acquired")
    axis, kept = orientation.order[0], [*labeled_slices, *suggested_slices]
    draft = np.full(scan.shape, ignore_code, np.uint16)
    planes = np.moveaxis(draft, axis, 0)
    planes[kept] = np.moveaxis(codes, axis, 0)[kept]
    is_marker = np.zeros(scan.shape, bool)
    side = max(_MIN_MARKER_PIXELS, round(_MARKER_FRACTION * min(orientation.shape[1:])))
    orientation(is_marker)[:, :side, :side] = True
    for index in suggested_slices:
        planes[index][np.moveaxis(is_marker, axis, 0)[index]] = marker_code
    return draft, DraftRecord(
        shape=scan.shape,
        axis=axis,
        ignore_code=ignore_code,
        marker_code=marker_code,
        labeled_slices=sorted(labeled_slices),
        suggested_slices={index: _compute_checksum(planes[index]) for index in sorted(suggested_slices)},
    )


def get_record_path(path: Path) -> Path:
    """Return the path of the record of the draft ``path``."""
    return path.parent / (path.name + RECORD_SUFFIX)


def restrict_draft(label: Scan, warn: bool = False) -> Scan:
    """Give the ignore code to the markers of a draft, and to all slices that are neither edited nor labeled before.

    Args:
        label: a draft on its image's grid.
        warn: whether to log the unedited slices, and the outlines that are not used.
    """
    record_path = get_record_path(label.path)
    try:
        record = DraftRecord.model_validate_json(record_path.read_bytes())
    except ValidationError as error:
        raise InputError(f"{record_path}: is damaged, so the corrected slices of its draft are unknown.") from error
    if record.shape != label.shape:
        raise InputError(f"{record_path}: describes a draft for an image of another size or axis order.")
    if label.is_color and label.palette_indices is not None:
        label = replace(label, data=label.palette_indices[None], is_color=False)
    data = label.data.astype(np.promote_types(label.data.dtype, np.min_scalar_type(record.ignore_code)))
    unedited_slices, extra_slices = [], []
    for index, plane in enumerate(np.moveaxis(data, record.axis + 1, 0)):
        if index in record.suggested_slices:
            if all(_compute_checksum(channel) == record.suggested_slices[index] for channel in plane):
                unedited_slices.append(index)
                plane[...] = record.ignore_code
            plane[:, (plane == record.marker_code).all(0)] = record.ignore_code
        elif index not in record.labeled_slices:
            if ((plane != 0) & (plane != record.ignore_code)).any():
                if plane.min() == plane.max():
                    raise InputError(
                        f"{label.path}: its unlabeled slices have the code {plane.min():g} in place of "
                        f"{record.ignore_code}, so the editor has renumbered the codes. Save it with the codes of "
                        "dataset.json; in 3D Slicer, export it with the color table."
                    )
                extra_slices.append(index)
            plane[...] = record.ignore_code
    if warn and unedited_slices:
        logger.warning(
            f"{label.path}: the suggested slices {unedited_slices} (from 0) are unedited, so they count as unlabeled. "
            "To confirm a slice as it is, erase the marker in its corner."
        )
    if warn and extra_slices:
        logger.warning(
            f"{label.path}: the outlines on the slices {extra_slices} (from 0) are not used, because these were not "
            f"suggested. If they are complete, add them to 'labeled_slices' in {record_path.name}."
        )
    return replace(label, data=data, palette_indices=None)


def _compute_checksum(plane: np.ndarray) -> int:
    return zlib.crc32(np.rint(plane).astype("<i4", order="C"))
