"""Infer classes and nested regions from labels that consist of named masks."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from ...errors import InputError
from ...io import read_structures
from ...io.dicom import is_dicom
from ...parallel import map_collecting_errors
from ..discovery.cases import Case
from ..labels.named_masks import format_names, group_mask_names, has_named_masks, may_have_named_masks, partition_masks
from ..labels.schema import BACKGROUND, IGNORE, LabelSchema, match_names, normalize_name

_MAX_UNSELECTED_DICOM_STRUCTURES = 20
_MIN_NESTED_FRACTION = 0.85
_MAX_OVERLAP_FRACTION = 0.5


@dataclass(frozen=True)
class MaskStats:
    """The named masks of one case.

    Attributes:
        path: the label.
        names: its structure names.
        label_values: the label value by normalized name, for a ``.seg.nrrd`` file.
        overlaps: the number of voxels in both masks, for each pair of normalized names that was read. A name that is
            paired with itself gives the size of its mask.
    """

    path: Path
    names: list[str]
    label_values: dict[str, int]
    overlaps: Counter[tuple[str, str]]


def collect_mask_stats(cases: Sequence[Case], classes: LabelSchema | None, errors: list[str]) -> list[MaskStats]:
    """Return the statistics of each label that consists of named masks. Read errors are appended to ``errors``."""
    candidates = [case for case in cases if case.label and may_have_named_masks(case.label)]
    mask_stats = map_collecting_errors(partial(_measure_masks, classes=classes), candidates, errors)
    if not any(stats and not is_label_map for stats, is_label_map in mask_stats):
        return []
    return [stats for stats, _ in mask_stats if stats]


def create_schema(mask_stats: Sequence[MaskStats], selected: Sequence[str]) -> LabelSchema:
    """Return a schema with a class for each structure in ``selected`` or, by default, for each one in any case."""
    spellings: dict[str, str] = {}
    for name in (name for stats in mask_stats for name in stats.names):
        spellings.setdefault(normalize_name(name), name)
    names = match_names(selected, spellings.values(), "structure") if selected else list(spellings.values())
    if not names:
        raise InputError(f"{mask_stats[0].path}: holds no structure, and neither do the other labels.")
    values = {key: value for stats in reversed(mask_stats) for key, value in stats.label_values.items()}
    codes = [values.get(normalize_name(name), 0) for name in names]
    are_codes_usable = all(codes) and len(set(codes)) == len(codes)
    return LabelSchema.from_table(dict(zip(codes if are_codes_usable else itertools.count(1), names, strict=False)))


def infer_regions(mask_stats: Sequence[MaskStats], classes: LabelSchema) -> LabelSchema:
    """Return ``classes`` with a region for each structure, which includes the structures that lie inside it.

    Raises:
        InputError: if two structures mostly overlap, but neither clearly lies inside the other.
    """
    if classes.regions or classes.instances:
        return classes
    keys = {index: normalize_name(name) for index, name in enumerate(classes.names) if index}
    regions = {index: {index} for index in keys}
    for (index, key), (other_index, other_key) in itertools.combinations(keys.items(), 2):
        if not (example := next((stats for stats in mask_stats if stats.overlaps[key, other_key]), None)):
            continue
        shared = [
            stats.overlaps for stats in mask_stats if stats.overlaps[key, key] and stats.overlaps[other_key, other_key]
        ]
        fractions = {
            inner: np.mean([overlaps[key, other_key] / overlaps[name, name] for overlaps in shared])
            for inner, name in ((index, key), (other_index, other_key))
        }
        outer, inner = sorted(fractions, key=fractions.__getitem__)
        if fractions[outer] < _MIN_NESTED_FRACTION <= fractions[inner]:
            regions[outer].add(inner)
        elif fractions[inner] > _MAX_OVERLAP_FRACTION:
            raise InputError(
                f"{example.path}: on average {fractions[inner]:.0%} of '{classes.names[inner]}' and "
                f"{fractions[outer]:.0%} of '{classes.names[outer]}' lie in their overlap, so they are neither "
                "separate nor nested. Choose one of them with --structures, or declare regions under 'labels'."
            )
    for middle, outer in itertools.product(regions, regions):  # transitive closure
        if middle in regions[outer]:
            regions[outer] |= regions[middle]
    return classes.replace_regions({classes.names[index]: region for index, region in regions.items()})


def _measure_masks(case: Case, classes: LabelSchema | None) -> tuple[MaskStats | None, bool]:
    """Return the statistics of a label with named masks, and whether the label can also be read as a label map."""
    assert case.label is not None
    scan, _ = case.read(warn=False)
    if not has_named_masks(case.label, scan, include_label_maps=True):
        return None, True
    structures = read_structures(case.label, scan)
    groups = {
        name: group
        for name, group in group_mask_names(structures).items()
        if normalize_name(name) not in (BACKGROUND, IGNORE)
    }
    selected = case.structures or (classes.get_regions() if classes else ())
    has_dicom = not case.label.is_dir() or any(
        is_dicom(file, require_preamble=True) for file in case.label.glob("*.*") if file.is_file()
    )
    if not selected and has_dicom and not structures.label_values and len(groups) > _MAX_UNSELECTED_DICOM_STRUCTURES:
        raise InputError(
            f"{case.label}: holds {len(groups)} structures ({format_names(list(groups))}). Choose those to learn with "
            "--structures, or with 'structures' in the datalist."
        )
    keys = set(map(normalize_name, groups)) & set(map(normalize_name, selected or groups))
    overlaps: Counter[tuple[str, str]] = Counter()
    if len(keys) > 1:
        partition = partition_masks(structures, keys, scan.shape)
        for index, size in enumerate(np.bincount(partition.ids[partition.ids > 0]).tolist()):
            for key, other_key in itertools.product(partition.memberships[index], repeat=2):
                overlaps[key, other_key] += size
    values = {normalize_name(name): structures.label_values.get(group[0], 0) for name, group in groups.items()}
    is_label_map = not (case.structures or has_named_masks(case.label, scan))
    return MaskStats(case.label, list(groups), values, overlaps), is_label_map
