"""A label that gives, for each voxel, the classes that are still possible."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

UNKNOWN = -1
"""The label value of a voxel for which every class is possible."""

ClassSets = tuple[frozenset[int], ...]


@dataclass(frozen=True)
class Label:
    """A whole or partial label.

    Attributes:
        values: a class index or instance id where one class is possible, ``UNKNOWN`` where all are, and ``-2 - n``
            where those in ``class_sets[n]`` are. A whole label has no negative value.
        class_sets: sets of at least two, but not all, class indices.
        fov_mask: the field of view, if one was applied. ``values`` is ``UNKNOWN`` outside it.
        legend: the ``#rrggbb`` color of each code in a color mask, for comparison between files.
    """

    values: np.ndarray
    class_sets: ClassSets = ()
    fov_mask: np.ndarray | None = None
    legend: dict[int, str] = field(default_factory=dict)

    @classmethod
    def from_possible_classes(
        cls, ids: np.ndarray, possible_classes: Sequence[frozenset[int]], class_count: int
    ) -> "Label":
        """Create a label from ``(k, j, i)`` indices into ``possible_classes``. Negative indices start at its end."""
        class_sets = tuple(dict.fromkeys(classes for classes in possible_classes if 1 < len(classes) < class_count))
        set_values = {classes: -2 - index for index, classes in enumerate(class_sets)}
        table = [
            min(classes) if len(classes) == 1 else set_values.get(classes, UNKNOWN) for classes in possible_classes
        ]
        values = apply_lookup_table(np.array(table, np.int16), ids)
        return cls(values, class_sets) if values.min() < 0 else cls(values.astype(np.uint8))

    @property
    def is_partial(self) -> bool:
        return self.values.dtype.kind == "i" and bool(self.values.min() < 0)

    def get_region_masks(self, class_indices: Collection[int]) -> tuple[np.ndarray, np.ndarray]:
        """Return the voxels that are certainly in a union of classes, and the voxels that may or may not be."""
        region = frozenset(class_indices)
        is_inside, is_uncertain = np.zeros(self.values.shape, bool), self.values == UNKNOWN
        for index in region:
            is_inside |= self.values == index
        for index, classes in enumerate(self.class_sets):
            if classes & region:
                mask = is_inside if classes <= region else is_uncertain
                mask |= self.values == -2 - index
        return is_inside, is_uncertain

    def is_region_labeled(self, class_indices: Collection[int]) -> bool:
        """Return false if the annotator left out a union of classes, as opposed to some part of the image."""
        region = frozenset(class_indices)
        undecided = [classes for classes in self.class_sets if classes & region and not classes <= region]
        if undecided:
            return not any(0 in classes for classes in undecided) and bool(self.get_region_masks(region)[0].any())
        return bool(self.values.max() >= 0 or self.values.min() < UNKNOWN)

    def get_foreground(self) -> np.ndarray:
        """Return the voxels that are certainly not background."""
        is_foreground = self.values > 0
        for index, classes in enumerate(self.class_sets):
            if 0 not in classes:
                is_foreground |= self.values == -2 - index
        return is_foreground

    def map_classes(self, replacements: Sequence[frozenset[int]], class_count: int) -> "Label":
        """Replace each class index with the classes ``replacements[index]`` of a schema of ``class_count`` classes."""
        merged = [frozenset().union(*(replacements[index] for index in classes)) for classes in self.class_sets]
        table = [*replacements, *reversed(merged), frozenset(range(class_count))]
        mapped = Label.from_possible_classes(self.values, table, class_count)
        return replace(self, values=mapped.values, class_sets=mapped.class_sets)

    def mark_unknown(self, is_unknown: np.ndarray) -> "Label":
        """Return a label that is ``UNKNOWN`` where the broadcastable mask ``is_unknown`` is set."""
        return replace(self, values=np.where(is_unknown, np.int16(UNKNOWN), self.values)) if is_unknown.any() else self

    def apply_fov_mask(self, fov_mask: np.ndarray | None) -> "Label":
        """Return a label that is ``UNKNOWN`` outside ``fov_mask``."""
        if fov_mask is None:
            return self
        fov_mask = fov_mask if self.fov_mask is None else fov_mask & self.fov_mask
        return replace(self.mark_unknown(~fov_mask), fov_mask=fov_mask)

    def fill_outside_fov(self) -> "Label":
        """Return a label with background outside the field of view, as a prediction has."""
        return self if self.fov_mask is None else replace(self, values=self.values * self.fov_mask)


def apply_lookup_table(table: np.ndarray, array: np.ndarray) -> np.ndarray:
    """Return ``table[array]``, computed per slice because NumPy converts the indices to 64 bits."""
    result = np.empty(array.shape, table.dtype)
    for plane, result_plane in zip(array, result, strict=True):
        np.take(table, plane, out=result_plane, mode="wrap")
    return result


def build_class_table(class_count: int, class_sets: Sequence[Collection[int]]) -> np.ndarray:
    """Return the possible classes of each label value, as boolean rows that negative values index from the end."""
    set_rows = [[index in classes for index in range(class_count)] for classes in reversed(class_sets)]
    return np.vstack([np.eye(class_count, dtype=bool), *set_rows, np.ones(class_count, bool)])
