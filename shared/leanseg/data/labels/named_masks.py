"""Combine the named, possibly overlapping masks of a case into one label."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ...errors import InputError, logger
from ...io import Scan, Structures, get_case_name, has_structures
from ...io.itk_formats import read_segment_table
from ...io.signatures import detect_format
from ...transforms.objects import label_components
from .label import Label
from .regions import find_possible_classes
from .schema import BACKGROUND, IGNORE, LabelSchema, normalize_name

_MAX_LISTED_NAMES = 40


@dataclass(frozen=True)
class MaskPartition:
    """The division of an image into parts whose voxels lie in the same masks.

    Attributes:
        ids: the ``(k, j, i)`` part of each voxel.
        memberships: for each part, the normalized names of the masks that contain it. Part 0 is in no mask.
    """

    ids: np.ndarray
    memberships: list[frozenset[str]]


def may_have_named_masks(path: Path) -> bool:
    """Return false for most labels without named masks, without reading their image."""
    return path.is_dir() or has_structures(path)


def has_named_masks(path: Path, image: Scan, include_label_maps: bool = False) -> bool:
    """Return whether a label is read as named masks.

    Args:
        path: the label.
        image: its image.
        include_label_maps: whether that includes a ``.seg.nrrd`` with one layer, which is also a plain label map.
    """
    if not has_structures(path, image):
        return False
    is_nrrd = path.is_file() and detect_format(path) == "nrrd"
    return include_label_maps or not is_nrrd or any(segment.layer for segment in read_segment_table(path))


def group_mask_names(structures: Structures) -> dict[str, list[str]]:
    """Group the names of a case's masks by structure name, which excludes the name of the case's directory."""
    case_name = re.escape(get_case_name(structures.path))
    affix = re.compile(rf"^{case_name}[._ -]+(?=.)|(?<=.)[._ -]+{case_name}$", re.IGNORECASE)
    names: dict[str, str] = {}
    groups: dict[str, list[str]] = {}
    for mask_name in structures:
        name = " ".join((affix.sub("", mask_name) if structures.path.is_dir() else mask_name).split())
        groups.setdefault(names.setdefault(normalize_name(name), name), []).append(mask_name)
    return groups


def partition_masks(structures: Structures, keys: Collection[str], shape: Sequence[int]) -> MaskPartition:
    """Decode the masks whose normalized structure names are in ``keys``, one at a time, and intersect them."""
    ids, memberships = np.zeros(shape, np.int32), [frozenset[str]()]
    for name, mask_names in group_mask_names(structures).items():
        for mask_name in mask_names if normalize_name(name) in keys else ():
            mask = structures[mask_name]
            old_ids = ids[mask]
            present = np.flatnonzero(np.bincount(old_ids))
            ids[mask] = len(memberships) + np.searchsorted(present, old_ids)
            memberships += [memberships[index] | {normalize_name(name)} for index in present]
    return MaskPartition(ids, memberships)


def combine_masks(structures: Structures, image: Scan, classes: LabelSchema, selected: Sequence[str] = ()) -> Label:
    """Return the label that named masks describe. A region without a mask was not outlined, and may be anywhere.

    Args:
        structures: the masks. Those named ``ignore`` and ``background`` have that meaning.
        image: their image.
        classes: the schema, whose regions are matched by name. Other masks are not read.
        selected: if not empty, only these structures are read.
    """
    names = list(group_mask_names(structures))
    keys = set(map(normalize_name, names)) - {BACKGROUND, IGNORE}
    keys &= set(map(normalize_name, selected or keys))
    regions = {normalize_name(name): frozenset(indices) for name, indices in classes.get_regions().items()}
    if classes.instances or (classes.is_unnamed and len(classes) == 2 and len(keys) == 1):
        regions = dict.fromkeys(keys, frozenset({1}))
    regions = {key: region for key, region in regions.items() if key in keys}
    if not regions:
        message = (
            f"{structures.path}: none of its structures ({format_names(names)}) is among "
            f"{format_names(list(selected or classes.get_regions()))}."
        )
        if not selected:
            raise InputError(f"{message} Give corresponding structures and classes the same name.")
        logger.warning(f"{message} The case counts as unlabeled.")
    partition = partition_masks(structures, {*regions, BACKGROUND, IGNORE}, image.shape)
    if any(BACKGROUND in members for members in partition.memberships):
        regions[BACKGROUND] = frozenset({0})
    possible_classes = [
        frozenset(range(len(classes)))
        if IGNORE in members
        else find_possible_classes([regions[key] for key in members], regions.values(), len(classes))
        for members in partition.memberships
    ]
    label = Label.from_possible_classes(partition.ids, possible_classes, len(classes))
    if not classes.instances:
        return label
    is_object = label.values > 0  # one mask holds all objects, or each mask holds one
    if len(keys) == 1:
        return Label(np.where(is_object, label_components(is_object), label.values))
    is_overlap = np.array([len(members) > 1 for members in partition.memberships])[partition.ids]
    return Label(np.where(is_object, partition.ids, label.values)).mark_unknown(is_overlap)


def format_names(names: Sequence[str]) -> str:
    """Return a comma-separated list of bounded length."""
    return ", ".join(names[:_MAX_LISTED_NAMES]) + ", ..." * (len(names) > _MAX_LISTED_NAMES) or "none"
