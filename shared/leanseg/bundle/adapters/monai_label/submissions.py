"""Read a submitted label: which segment each voxel value denotes, and on which grid the label lies."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ....data.labels.decoding import apply_lookup_table, convert_to_indices, decode_label_map
from ....data.labels.label_map import RawLabelMap
from ....data.labels.schema import BACKGROUND, LabelSchema, normalize_name
from ....errors import InputError
from ....io import Scan, read_image, read_label
from .datastore import Study
from .viewer_grid import convert_from_viewer_grid, convert_to_viewer_grid, get_ignored_orientation

_MAX_OMITTED_SEGMENTS = 3  # Slicer omits "background", "foreground_scribbles" and "background_scribbles"
_RESUBMIT = "Open the study in 3D Slicer, check its segments and submit it again."


@dataclass(frozen=True)
class Submission:
    """A submitted label on the grid of its image.

    Attributes:
        scan: the image.
        label_map: the stored values. For a label with ``label_info``, its ``names`` covers every nonzero value.
        segment_names: the normalized names of all submitted segments, empty ones included. Empty without
            ``label_info``.
    """

    scan: Scan
    label_map: RawLabelMap
    segment_names: frozenset[str]

    def get_outlined_names(self) -> list[str]:
        """Return the names of the segments that have at least one voxel, in the order of their values."""
        names = (self.label_map.names.get(value, BACKGROUND) for value in self.label_map.values if value)
        return [name for name in names if normalize_name(name) != BACKGROUND]

    def map_segments_to_indices(self, name_to_index: Mapping[str, int]) -> np.ndarray:
        """Return ``(k, j, i)`` class indices. A segment whose normalized name is not a key becomes background."""
        table = np.zeros(self.label_map.values[-1] + 1, np.uint8)
        for value in filter(None, self.label_map.values):
            table[value] = name_to_index.get(normalize_name(self.label_map.names[value]), 0)
        return apply_lookup_table(table, self.label_map.array)

    def map_values_to_indices(self, classes: LabelSchema) -> np.ndarray:
        """Return ``(k, j, i)`` class indices or instance IDs for a label without ``label_info``.

        Such a label holds either the model's label codes, as proposals did up to leanseg 0.3.0, or class indices, as
        proposals do now. It is refused if both readings are possible and differ.
        """
        label_map, readings = self.label_map, []
        if classes.instances or label_map.names or label_map.legend or label_map.values[-1] >= len(classes):
            return convert_to_indices(label_map, classes)
        with suppress(InputError):
            readings.append(convert_to_indices(label_map, classes))
        if readings and not np.array_equal(readings[0], label_map.array):
            raise InputError(
                f"{label_map.path}: has no segment names, and its values {label_map.values} are valid both as class "
                f"indices and as the model's label codes {classes.output_codes.tolist()}. {_RESUBMIT}"
            )
        return label_map.array.astype(np.uint8)


def read_submission(study: Study, colors: Mapping[str, int] | None = None) -> Submission:
    """Read a labeled study.

    Args:
        study: a study that has a label.
        colors: the label code of each ``#rrggbb``, for a color mask without ``label_info``.
    """
    scan = read_image(study.case.image, warn=False)
    label_map = _read_label_map(study, scan, {} if study.label_info else dict(colors or {}))
    if not study.label_info:
        return Submission(scan, label_map, frozenset())
    names = label_map.names or _get_segment_names(study.label_info, label_map.values)  # a .seg.nrrd has its own names
    if unnamed := [value for value in label_map.values if value and value not in names]:
        raise InputError(f"{label_map.path}: the values {unnamed} match no segment in its label_info. {_RESUBMIT}")
    segment_names = {*names.values(), *(str(entry.get("name", "")) for entry in study.label_info)}
    return Submission(scan, replace(label_map, names=names), frozenset(map(normalize_name, segment_names)))


def _get_segment_names(label_info: Sequence[Mapping[str, Any]], values: Collection[int]) -> dict[int, str]:
    """Map voxel values to segment names.

    Slicer numbers the exported segments by position from 1, but its ``idx`` also counts the segments that it omits.
    ``idx`` is therefore used only if the list or the values cannot have come from Slicer.
    """
    names = [str(entry.get("name", "")) for entry in label_info]
    indices = [int(entry.get("idx", position)) for position, entry in enumerate(label_info, 1)]
    is_from_slicer = (
        indices == sorted(indices)
        and indices[0] >= 1
        and indices[-1] <= len(names) + _MAX_OMITTED_SEGMENTS
        and max(values) <= len(names)
    )
    return dict(enumerate(names, 1) if is_from_slicer else zip(indices, names, strict=True))


def _read_label_map(study: Study, scan: Scan, colors: dict[str, int]) -> RawLabelMap:
    """Read the label onto the grid of ``scan``, which differs from Slicer's grid if ITK ignores its EXIF tag."""
    path, orientation = study.case.label, get_ignored_orientation(study.case.image[0])
    assert path is not None
    if orientation == 1 or get_ignored_orientation(path) != 1:
        return decode_label_map(read_label(path, scan), colors)
    viewer_scan = replace(scan, data=convert_to_viewer_grid(scan.data, orientation))
    if not study.label_info:  # only the size can show which grid another client used
        if viewer_scan.shape == scan.shape:
            raise InputError(
                f"{path}: has no label_info, so it is unknown whether it was drawn with the EXIF orientation of "
                f"{scan.path} applied. {_RESUBMIT}"
            )
        with suppress(InputError):
            return decode_label_map(read_label(path, scan), colors)
    label_map = decode_label_map(read_label(path, viewer_scan), colors)
    return replace(label_map, array=convert_from_viewer_grid(label_map.array, orientation))
