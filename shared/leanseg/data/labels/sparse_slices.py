"""Recognize volume labels that are outlined on only some slices."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from scipy import ndimage

from ...io import Scan
from ...transforms.objects import get_bounding_box
from ...transforms.orientation import Orientation
from .label import UNKNOWN, Label

EmptySlices = Literal["ignore", "background"]

_MAX_SLAB_SLICES = 3
_MIN_WIDTH_PIXELS = 5
_MIN_FLATNESS = 2
_CONCLUSIVE_FLATNESS = 5
_MAX_LISTED_SLICES = 8


@dataclass(frozen=True)
class SparseSlices:
    """The evidence that a label was outlined on only some slices.

    Attributes:
        axis: the axis of ``(k, j, i)`` along which slices were skipped.
        indices: the slices with an outline.
        is_conclusive: false if a flat lesion could have the same label.
    """

    axis: int
    indices: list[int]
    is_conclusive: bool


def detect_sparse_slices(label: Label, scan: Scan) -> SparseSlices | None:
    """Return the evidence that the foreground of ``label`` skips slices that are labeled as background, or ``None``."""
    evidence = _detect_in_mask(label.get_foreground(), scan)
    if evidence and label.is_partial:
        planes = np.moveaxis(label.values, evidence.axis, 0)
        neighbors = {index + step for index in evidence.indices for step in (-1, 1)} - {
            *evidence.indices,
            -1,
            len(planes),
        }
        is_outlined = label.get_foreground().any(evidence.axis)
        if neighbors and np.mean([planes[index][is_outlined] == UNKNOWN for index in neighbors]) > 0.5:
            return None
    return evidence


def _detect_in_mask(foreground: np.ndarray, scan: Scan) -> SparseSlices | None:
    if min(scan.shape) == 1 or not foreground.any():
        return None
    box = get_bounding_box(foreground)
    cropped = foreground[box]
    candidates = [_detect_along_axis(cropped, box[axis].start, axis, scan) for axis in range(3)]
    if evidence := max(filter(None, candidates), key=lambda entry: entry.is_conclusive, default=None):
        return evidence
    planes = _find_orthogonal_slices(foreground)
    return SparseSlices(*next(iter(planes.items())), is_conclusive=True) if planes else None


def find_empty_slices(foreground: np.ndarray, is_drawn: np.ndarray, scan: Scan) -> np.ndarray:
    """Return a mask, broadcastable to ``(k, j, i)``, of the voxels that lie in no outlined slice.

    Args:
        foreground: the outlined voxels, from which the direction of the slices is inferred.
        is_drawn: the voxels that have any code other than the background's.
        scan: the image. Its plane of acquisition is the default direction.
    """
    if planes := _find_orthogonal_slices(foreground):
        is_empty = np.ones(foreground.shape, bool)
        for axis, indices in planes.items():
            np.moveaxis(is_empty, axis, 0)[indices] = False
        return is_empty
    axis = Orientation.from_scan(scan, "acquired").order[0]
    if evidence := _detect_in_mask(foreground, scan):
        axis = evidence.axis
    elif foreground.any():  # a structure too small to be evidence still shows the plane that it was drawn in
        is_single_slice = [np.diff(np.flatnonzero(_count_per_slice(foreground, other))) for other in range(3)]
        flat_axes = [other for other, steps in enumerate(is_single_slice) if (steps > 1).all()]
        axis = flat_axes[0] if len(flat_axes) == 1 else axis
    return np.logical_not(is_drawn.any(tuple({0, 1, 2} - {axis}), keepdims=True))


def check_sparse_slices(labels: Sequence[tuple[Path | None, SparseSlices | None]]) -> list[str]:
    """Return an error if any label is conclusively sparse, or if at least half of them appear to be.

    Args:
        labels: the path and the evidence of each nonempty label whose ``empty_slices`` is not set.
    """
    sparse = [(path, evidence) for path, evidence in labels if evidence]
    if 2 * len(sparse) < len(labels):
        sparse = [(path, evidence) for path, evidence in sparse if evidence.is_conclusive]
    if not sparse:
        return []
    path, evidence = sparse[0]
    slices = ", ".join(map(str, evidence.indices[:_MAX_LISTED_SLICES]))
    return [
        f"{path}: appears to be outlined on only some slices (index {slices}"
        f"{', ...' * (len(evidence.indices) > _MAX_LISTED_SLICES)} along axis {'kji'[evidence.axis]}; such labels: "
        f"{len(sparse)}). Set empty_slices, in the datalist or as --empty_slices, to 'ignore' if the other slices were "
        "not outlined, or to 'background' if they contain none of the structures."
    ]


def _count_per_slice(mask: np.ndarray, axis: int) -> np.ndarray:
    return np.count_nonzero(mask, tuple({0, 1, 2} - {axis}))


def _detect_along_axis(foreground: np.ndarray, offset: int, axis: int, scan: Scan) -> SparseSlices | None:
    """Examine the runs of nonempty slices in ``foreground``, which is cropped from slice ``offset`` on."""
    planes, areas = np.moveaxis(foreground, axis, 0), _count_per_slice(foreground, axis)
    runs = [run for (run,) in ndimage.find_objects(ndimage.label(areas)[0])]
    if len(runs) == 1 and len(areas) > _MAX_SLAB_SLICES:
        return None
    spacing = scan.spacing.tolist()
    step = spacing.pop(axis)
    lengths = np.array([run.stop - run.start for run in runs])
    widths = np.array([_measure_width(planes[run.start + areas[run].argmax()], spacing) for run in runs])
    sizes = np.array([areas[run].sum() for run in runs])
    # A structure tapers toward its true ends, unless it is cut off by the edge of the image or by the annotator.
    is_cut = np.array([areas[[run.start, run.stop - 1]] >= 0.6 * areas[run].max() for run in runs])
    is_interior = np.array([offset + run.start > 0 and offset + run.stop < scan.shape[axis] for run in runs])
    # A sphere that shows on n slices is at most n + 1 slices wide.
    flatness = widths / ((lengths + 1) * step) * (is_cut.all(1) & is_interior & (lengths <= _MAX_SLAB_SLICES))
    is_slab = widths > 1.5 * lengths * step
    is_interrupted, gap_count = np.zeros(len(runs), bool), 0
    for index in np.flatnonzero(is_slab[:-1] & is_cut[:-1, 1] & is_slab[1:] & is_cut[1:, 0]):
        before, after = planes[runs[index].stop - 1], planes[runs[index + 1].start]
        if np.count_nonzero(before & after) > 0.5 * min(np.count_nonzero(before), np.count_nonzero(after)):
            is_interrupted[index : index + 2], gap_count = True, gap_count + 1
    if sizes[is_interrupted | (flatness > _MIN_FLATNESS)].sum() <= sizes.sum() / 2:
        return None
    is_conclusive = gap_count > 1 or flatness.max() > (_MIN_FLATNESS if gap_count else _CONCLUSIVE_FLATNESS)
    return SparseSlices(axis, (np.flatnonzero(areas) + offset).tolist(), bool(is_conclusive))


def _measure_width(plane: np.ndarray, spacing: Sequence[float]) -> float:
    """Return the diameter of the largest circle inside a 2D outline, or 0 if that is only a few pixels."""
    filled = ndimage.binary_fill_holes(np.pad(plane[get_bounding_box(plane)], 1))
    width = 2 * float(ndimage.distance_transform_edt(filled, spacing).max()) - min(spacing)
    return width if width >= _MIN_WIDTH_PIXELS * min(spacing) else 0.0


def _find_orthogonal_slices(foreground: np.ndarray) -> dict[int, list[int]]:
    """Return the outlined slices by axis, if the foreground consists of single slices along several axes."""
    if not foreground.any():
        return {}
    box = get_bounding_box(foreground)
    remaining, planes = foreground[box].copy(), {}
    for axis in range(3):
        areas = np.pad(_count_per_slice(foreground[box], axis), 1)
        is_peak = areas[1:-1] > np.maximum(2 * np.maximum(areas[:-2], areas[2:]), _MIN_WIDTH_PIXELS**2)
        oriented = np.moveaxis(foreground[box], axis, 0)
        if indices := [index for index in np.flatnonzero(is_peak) if _measure_width(oriented[index], (1, 1))]:
            planes[axis] = [int(box[axis].start + index) for index in indices]
            np.moveaxis(remaining, axis, 0)[indices] = False
    is_covered = len(planes) > 1 and np.count_nonzero(remaining) <= 0.1 * np.count_nonzero(foreground)
    return planes if is_covered else {}
