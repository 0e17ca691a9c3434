"""Decide from the training labels which classes are fixed anatomical structures, and whether their side matters."""

import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.spatial.distance import pdist

from ..labels.schema import LabelSchema
from .fingerprint import CaseFingerprint
from .split import get_patient_indices
from .structures import Structure

_LESION_NAME = re.compile(
    r"tumou?r|lesion|metasta|nodul|cyst|cancer|neoplas|oma(ta|s)?\b|edema|necro|enhanc|polyp|infarct|stroke|ischa?em"
    r"|ha?emorrh|bleed|plaque|aneurysm|thromb|embol|absces|stone|scar\b|\bmass|\b(gtv|mets)",
    re.IGNORECASE,
)
_REPEATED_NAME = re.compile(r"vertebra|spine|\bribs?\b|\bdis[ck]s?\b|node|teeth|bone|bowel|vessel", re.IGNORECASE)
_MIN_LARGE_ORGAN_ML = 500
_MIN_SINGLE_CLUSTER_FRACTION = 0.8
_MIN_SPREAD_MM = 5
_MIN_SIDE_OFFSET = 1.5  # in standard deviations of the voxel positions; two touching rectangles are 1.73 apart


@dataclass(frozen=True)
class _ClassDistribution:
    """Where a class lies in each patient, and its size. Lengths are in units of the body's RMS radius.

    Attributes:
        positions: the ``(3,)`` offset from the centroid of the body, for each patient who shows the class.
        radius: the mean RMS radius of the class.
        position_difference: the mean distance between the positions of two patients.
        size_difference: the mean absolute difference between the log volumes of two patients.
        min_volume_ml: the smallest volume in any case.
        has_sizes: false if some labels are slices or scribbles, which do not show the volume.
    """

    positions: dict[int, np.ndarray]
    radius: float
    position_difference: float
    size_difference: float
    min_volume_ml: float
    has_sizes: bool

    @property
    def patient_count(self) -> int:
        return len(self.positions)


def find_fixed_structures(cases: Sequence[CaseFingerprint], classes: LabelSchema) -> tuple[int, ...]:
    """Return the indices of the classes that every patient has exactly once, at a similar position and size.

    One patient is no evidence, and the lesions of a few patients can be similar by chance. The tolerance therefore
    grows with the evidence: more patients, a size that lesions rarely reach, or another class that agrees.
    """
    patients = np.array(get_patient_indices(cases))
    if cases[0].is_2d or classes.instances:
        return ()
    candidates = {}
    for index, name in enumerate(classes.names):
        if index and not _LESION_NAME.search(name.replace("_", " ")) and _has_evidence(cases, patients, index, name):
            distribution = _measure_distribution(cases, patients, index)
            if distribution.position_difference < 0.75 and distribution.size_difference < 1:
                candidates[index] = distribution
    fixed = set()
    for index, entry in candidates.items():
        tolerance = min(0.5, 0.05 * (entry.patient_count + 1)) if entry.patient_count > 2 else 0
        if entry.position_difference < (0.5 if entry.min_volume_ml > _MIN_LARGE_ORGAN_ML else tolerance):
            fixed.add(index)
    for pair in itertools.combinations(candidates, 2):
        if _is_constant_pair(candidates[pair[0]], candidates[pair[1]]):
            fixed.update(pair)
    return tuple(index for index in sorted(fixed) if _is_large_single_component(cases, index))


def _has_evidence(cases: Sequence[CaseFingerprint], patients: np.ndarray, index: int, name: str) -> bool:
    """Return whether enough patients show the class, and no label shows that it is absent."""
    if any(case.label and case.label.is_whole[index] and not case.label.structures[index] for case in cases):
        return False
    observations = _list_observations(cases, index)
    patient_count = len({patients[position] for position, _, _ in observations})
    if not any(structure.is_open.any() for _, _, structure in observations):
        return patient_count >= 2
    # Slices do not show whether a structure repeats along their axis, as paired organs do along the left-right axis.
    return (
        patient_count >= max(3, (patients.max() + 1) / 3)
        and not _REPEATED_NAME.search(name.replace("_", " "))
        and not any(
            (structure.open_axis == 0) == (case.acquisition_plane[0] == "sagittal") and structure.open_axis in (0, 2)
            for _, case, structure in observations
        )
    )


def _measure_distribution(cases: Sequence[CaseFingerprint], patients: np.ndarray, index: int) -> _ClassDistribution:
    observations, rows = _list_observations(cases, index), []
    for _, case, structure in observations:
        assert case.label is not None and case.label.body is not None
        body_centroid, body_spread = case.label.body
        spacing = np.array(case.orientations["acquired"].spacing)
        scale = spacing / np.linalg.norm(body_spread * spacing)
        log_volume_ml = np.log(structure.component_sizes.sum() * case.voxel_size / 1000)
        position = (structure.centroid - body_centroid) * scale
        rows.append([*position, log_volume_ml, np.linalg.norm(structure.spread * scale)])
    values, observed_patients = np.array(rows), patients[[position for position, _, _ in observations]]
    # The annotator chose the position and the number of the slices, so these are no evidence.
    if open_axes := [axis for _, _, structure in observations if (axis := structure.open_axis) is not None]:
        values[:, [max(open_axes, key=open_axes.count), 3]] = 0
    means = {patient: values[observed_patients == patient].mean(0) for patient in np.unique(observed_patients)}
    table = np.array(list(means.values()))
    return _ClassDistribution(
        positions={int(patient): row[:3] for patient, row in means.items()},
        radius=table[:, 4].mean(),
        position_difference=pdist(table[:, :3]).mean(),
        size_difference=pdist(table[:, 3:4]).mean(),
        min_volume_ml=np.exp(values[:, 3].min()),
        has_sizes=not open_axes,
    )


def _is_constant_pair(first: _ClassDistribution, second: _ClassDistribution) -> bool:
    """Return whether two classes are both nearly constant, or are separate and have a constant offset."""
    if all(
        entry.has_sizes
        and entry.position_difference < min(0.5, 0.25 + 0.05 * entry.patient_count)
        and entry.size_difference < 0.2 * entry.patient_count
        for entry in (first, second)
    ):
        return True
    offsets = np.array(
        [
            position - second.positions[patient]
            for patient, position in first.positions.items()
            if patient in second.positions
        ]
    )
    if len(offsets) < (2 if first.has_sizes and second.has_sizes else 3):
        return False
    distance = np.linalg.norm(offsets.mean(0))
    is_separate = distance > 0.5 * (first.radius + second.radius)  # unlike the concentric subregions of a lesion
    return bool(is_separate and pdist(offsets).mean() < distance * (0.3 if len(offsets) == 2 else 0.75))


def has_sided_classes(cases: Sequence[CaseFingerprint]) -> bool:
    """Return whether a class keeps to one side: of the image, of another class, or of a similar unlabeled structure.

    Mirroring would remove that information. A chance agreement among few cases costs only some augmentation.
    """
    offsets: dict[tuple[int, int | str], list[np.ndarray]] = {}
    for case in cases:
        structures = {index: entry for index, entry in enumerate(case.label.structures if case.label else ()) if entry}
        center = (np.array(case.orientations["acquired"].shape) - 1) / 2
        for index, structure in structures.items():
            offsets.setdefault((index, "center"), []).append((structure.centroid - center) / structure.spread)
            twin_offset = np.zeros(3) if structure.twin_offset is None else structure.twin_offset
            offsets.setdefault((index, "twin"), []).append(twin_offset / (2 * structure.spread))
        for (index, first), (other_index, second) in itertools.combinations(structures.items(), 2):
            offset = (first.centroid - second.centroid) / (first.spread + second.spread)
            offsets.setdefault((index, other_index), []).append(offset)
    # A class that few cases have gives no evidence beside classes that all have.
    min_case_count = min(3, max(map(len, offsets.values()), default=0))
    labels = [case.label for case in cases if case.label]
    return any(
        len(rows)
        >= min(min_case_count, sum(bool(label.is_whole[index] or label.structures[index]) for label in labels))
        and _keeps_side(sign * np.array(rows))
        for (index, _), rows in offsets.items()
        for sign in (1, -1)
    )


def _keeps_side(offsets: np.ndarray) -> bool:
    """Return whether, along any axis, ``(cases, 3)`` offsets are positive in nearly all cases and large in most."""
    return bool(((compute_lower_decile(offsets) >= 0) & (np.median(offsets, 0) > _MIN_SIDE_OFFSET)).any())


def compute_lower_decile(rows: np.ndarray | Sequence[np.ndarray] | Sequence[float]) -> np.ndarray:
    """Return the 10th percentile along axis 0, which is the minimum of up to ten rows."""
    return np.quantile(np.asarray(rows), 0.1, axis=0, method="lower")


def _list_observations(cases: Sequence[CaseFingerprint], index: int) -> list[tuple[int, CaseFingerprint, Structure]]:
    """Return the position in ``cases``, the case and the structure for each label that shows the class ``index``."""
    return [
        (position, case, structure)
        for position, case in enumerate(cases)
        if case.label and (structure := case.label.structures[index])
    ]


def _is_large_single_component(cases: Sequence[CaseFingerprint], index: int) -> bool:
    """Return whether the class is one component in every case, and usually above 30 ml or 1% of the image.

    Slices and scribbles must form one cluster in nearly every case, and usually be as wide as such a structure.
    """
    rows, open_rows = [], []
    for _, case, structure in _list_observations(cases, index):
        sizes, voxel_count = structure.component_sizes, math.prod(case.orientations["axial"].shape)
        if structure.is_open.any():
            spread_mm = (structure.spread * case.orientations["acquired"].spacing).max()
            open_rows.append([structure.footprint_fraction, spread_mm])
        else:
            rows.append([sizes.max() / sizes.sum(), sizes.sum() * case.voxel_size / 1000, sizes.sum() / voxel_count])
    if open_rows:
        fractions, spreads_mm = np.transpose(open_rows)
        if np.mean(fractions > 0.9) < _MIN_SINGLE_CLUSTER_FRACTION or np.median(spreads_mm) < _MIN_SPREAD_MM:
            return False
    if not rows:
        return True
    largest_fraction, volume_ml, image_fraction = compute_lower_decile(np.array(rows))
    is_single = largest_fraction > 0.97 and min(row[0] for row in rows) > 0.9
    return bool(is_single and (volume_ml > 30 or image_fraction > 0.01))
