"""Infer which slices of a submitted volume label the annotator did not outline. 3D Slicer does not record that."""

import numpy as np
from scipy import ndimage

from ....data.labels.label import Label
from ....data.labels.sparse_slices import detect_sparse_slices, find_empty_slices
from ....io import Scan

_MAX_SPARSE_RUN_SLICES = 3
_MIN_END_AREA_FRACTION = 0.6
_MIN_RUN_VOXELS = 25
_MIN_RUN_VOLUME_FRACTION = 0.1
_MAX_INTENSITY_CHANGE_RATIO = 2


def find_unlabeled_voxels(
    indices: np.ndarray, is_marked_empty: np.ndarray, scan: Scan, had_proposal: bool = False
) -> np.ndarray:
    """Return the ``(k, j, i)`` mask of the background voxels that are not known to be background.

    In a sparse label, these are all slices without an outline. Otherwise they are the slices that follow where the
    outline of a structure stops although the image continues unchanged.

    Args:
        indices: the ``(k, j, i)`` class indices.
        is_marked_empty: the voxels with which the annotator marked slices that contain no structure.
        scan: the image.
        had_proposal: whether the annotator started from a proposal. A structure is then complete even if it ends
            abruptly, as a ventricle does at its base.
    """
    foreground, is_unlabeled = indices > 0, np.zeros(indices.shape, bool)
    if scan.is_2d:
        return is_unlabeled
    if is_marked_empty.any() or _is_sparse(foreground, scan):
        return is_unlabeled | find_empty_slices(foreground, foreground | is_marked_empty, scan)
    for index in np.unique(indices[foreground]):
        mask = indices == index
        if evidence := detect_sparse_slices(Label(mask.view(np.uint8)), scan):
            is_unlabeled |= ~mask.any(tuple({0, 1, 2} - {evidence.axis}), keepdims=True)
        for axis in () if had_proposal else range(3):
            arrays = (np.moveaxis(array, axis, 0) for array in (mask, foreground, scan.data[0]))
            np.moveaxis(is_unlabeled, axis, 0)[_find_slices_after_open_ends(*arrays)] = True
    return is_unlabeled & ~foreground


def _find_runs(areas: np.ndarray) -> list[slice]:
    return [run for (run,) in ndimage.find_objects(ndimage.label(areas)[0])]


def _is_sparse(foreground: np.ndarray, scan: Scan) -> bool:
    """Short runs of slices always count as sparse, because an ignored slice does less harm than a wrong one."""
    areas_by_axis = (np.count_nonzero(foreground, tuple({0, 1, 2} - {axis})) for axis in range(3))
    run_lengths = [max((run.stop - run.start for run in _find_runs(areas)), default=0) for areas in areas_by_axis]
    is_short = 0 < min(run_lengths) <= _MAX_SPARSE_RUN_SLICES
    return is_short or detect_sparse_slices(Label(foreground.view(np.uint8)), scan) is not None


def _find_slices_after_open_ends(mask: np.ndarray, foreground: np.ndarray, image: np.ndarray) -> np.ndarray:
    """Return, along axis 0, the empty slices between each open end of ``mask`` and the next outline or the edge.

    An end is open if the outline does not taper there, no other structure follows it, and the intensities inside it
    change about as little toward the next slice as toward the previous one. A single slice has two open ends.
    """
    areas = np.count_nonzero(mask, (1, 2))
    gap_ids, is_open = ndimage.label(areas == 0)[0], np.zeros(len(areas), bool)
    for run in _find_runs(areas):
        if areas[run].sum() < max(_MIN_RUN_VOXELS, _MIN_RUN_VOLUME_FRACTION * areas.sum()):
            continue
        for end, step in ((run.start, -1), (run.stop - 1, 1)):
            if not 0 < end < len(areas) - 1 or areas[end] < _MIN_END_AREA_FRACTION * areas[run].max():
                continue
            if foreground[end + step][mask[end]].mean() > 0.5:
                continue
            previous, current, following = (image[end + n * step][mask[end]].astype(np.float32) for n in (-1, 0, 1))
            max_change = _MAX_INTENSITY_CHANGE_RATIO * np.median(np.abs(previous - current))
            if run.stop - run.start == 1 or np.median(np.abs(following - current)) <= max_change:
                is_open |= gap_ids == gap_ids[end + step]
    return is_open
