"""Read every case before training, collect all errors, and keep the statistics that planning needs."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from ...errors import InputError, logger
from ...io import Scan
from ...parallel import map_collecting_errors
from ...transforms.field_of_view import estimate_field_of_view, measure_fov_width
from ...transforms.orientation import PLANES, Orientation, Plane, get_acquisition_plane
from ..discovery.cases import SECTIONS, Case, Cases
from ..discovery.patients import PatientGroup, get_patient_identities, group_by_patient, hash_dicom_id
from ..labels.schema import LabelSchema
from ..labels.sparse_slices import check_sparse_slices
from .class_inference import infer_classes
from .consistency import check_consistent_channels, check_consistent_colors, check_data_leakage
from .label_stats import LabelStats, measure_label
from .preprocessing import sample_values

_QUANTILE_LEVELS = np.linspace(0, 1, 201)
_QUANTILE_SAMPLE_SIZE = 2**17


@dataclass(kw_only=True)
class CaseFingerprint:
    """The statistics of one case, so that its arrays need not stay in memory.

    Attributes:
        digest: see :func:`compute_image_digest`.
        channels: the number of channels.
        acquisition_plane: see :func:`get_acquisition_plane`.
        orientations: the orientation for each value of ``Plan.plane``.
        intensity_range: the minimum and maximum over all channels.
        intensity_quantiles: evenly spaced quantiles of the first channel.
        fov_width: the width of the given or estimated field of view, in pixels.
        dicom_id: see :func:`hash_dicom_id`.
        identity: see :func:`get_patient_identities`.
        patient: the case's group within its data set, set by :func:`analyze_dataset`.
    """

    case: Case
    digest: str
    is_2d: bool
    channels: int
    channel_names: tuple[str, ...]
    is_color: bool
    modality: str | None
    acquisition_plane: tuple[Plane | None, bool]
    orientations: dict[str, Orientation]
    voxel_size: float
    intensity_range: tuple[float, float]
    intensity_quantiles: np.ndarray
    fov_width: int
    label: LabelStats | None
    dicom_id: str | None
    identity: str | None = None
    patient: PatientGroup | None = None


@dataclass
class DatasetFingerprint:
    """The fingerprints of a data set's readable cases by section, with its classes and its errors."""

    cases: Cases
    classes: LabelSchema | None = None
    source_classes: LabelSchema | None = None
    fingerprints: dict[str, list[CaseFingerprint]] = field(default_factory=dict)
    errors: list[str] = field(default_factory=list)


def analyze_dataset(cases: Cases, instances: bool = False, test_labels: bool = False) -> DatasetFingerprint:
    """Read all cases, and return their fingerprints together with all errors.

    Args:
        cases: the data set.
        instances: whether labels without a class table hold one id per object.
        test_labels: whether to read the labels of the test cases.
    """
    result = DatasetFingerprint(cases, errors=list(cases.errors))
    if not cases.training:
        result.errors.append(f"{cases.origin}: has no labeled training case (found: {cases.describe_counts()}).")
    result.classes = infer_classes(cases.training + cases.validation, instances, result.errors, cases.select_classes())
    if instances and result.classes and len(result.classes) == 2 and sum(map(len, result.classes.codes)) == 2:
        result.classes = result.classes.model_copy(update={"instances": result.classes.codes[0] == (0,)})
    result.source_classes = infer_classes(
        cases.source, bool(result.classes and result.classes.instances), result.errors, cases.source_classes
    )

    for section in SECTIONS:
        classes = result.source_classes if section == "source" else result.classes
        if section == "test" and not test_labels:
            classes = None
        result.fingerprints[section] = map_collecting_errors(
            partial(extract_case_fingerprint, classes=classes), getattr(cases, section), result.errors
        )
    _demote_unlabeled_cases(result.fingerprints)
    for sections in (SECTIONS[:-1], SECTIONS[-1:]):  # the source set is a separate data set
        fingerprints = [fingerprint for section in sections for fingerprint in result.fingerprints[section]]
        _assign_patients(fingerprints)
        result.errors += check_consistent_channels(fingerprints) + check_consistent_colors(fingerprints)
        result.errors += check_sparse_slices(
            [
                (entry.case.label, entry.label.sparse_slices)
                for entry in fingerprints
                if entry.label and entry.label.quantiles is not None and entry.case.empty_slices is None
            ]
        )
    result.errors += check_data_leakage(result.fingerprints)
    labels = [fingerprint.label for fingerprint in result.fingerprints["training"] if fingerprint.label]
    if (labels or (cases.training and not result.errors)) and all(label.quantiles is None for label in labels):
        result.errors.append(f"{cases.origin}: every training label is empty.")
    elif labels and all(label.unlabeled_fraction and not label.has_background for label in labels):
        result.errors.append(
            f"{cases.origin}: no training label marks any background, so the model could not learn where the "
            "structures end. Label some background too, instead of leaving all of it as 'ignore'."
        )
    return result


def compute_image_digest(scan: Scan) -> str:
    """Return a hash of the image that does not depend on its file format or storage order."""
    data = Orientation.from_scan(scan, "axial")(scan.data)
    return hashlib.sha256(repr(data.shape[1:]).encode() + sample_values(data).tobytes()).hexdigest()


def extract_case_fingerprint(case: Case, classes: LabelSchema | None) -> CaseFingerprint:
    """Read the image of ``case``, and also its label if it has one and ``classes`` is given."""
    scan, fov_mask = case.read()
    intensity_range = float(scan.data.min()), float(scan.data.max())
    if intensity_range[0] == intensity_range[1]:
        raise InputError(f"{scan.path}: the image is blank: every voxel is {intensity_range[0]:g}.")
    if fov_mask is None and scan.is_2d:
        fov_mask = estimate_field_of_view(scan.data)
    sample = sample_values(scan.data[:1], scan.fov_mask, _QUANTILE_SAMPLE_SIZE)
    label_stats = None
    if classes and case.label:  # read without the mask, to measure how much of the label lies outside it
        label_stats = measure_label(
            replace(case, mask=None).read_label(scan, classes, warn=True), scan, classes, fov_mask
        )
    return CaseFingerprint(
        case=case,
        digest=compute_image_digest(scan),
        is_2d=scan.is_2d,
        channels=len(scan.data),
        channel_names=scan.channel_names,
        is_color=scan.is_color,
        modality=scan.modality,
        acquisition_plane=get_acquisition_plane(scan),
        orientations={plane: Orientation.from_scan(scan, plane) for plane in (*PLANES, "acquired")},  # type: ignore[arg-type]
        voxel_size=scan.voxel_size,
        intensity_range=intensity_range,
        intensity_quantiles=np.quantile(sample, _QUANTILE_LEVELS, method="nearest"),
        fov_width=max(scan.shape) if fov_mask is None else measure_fov_width(fov_mask),
        label=label_stats,
        dicom_id=hash_dicom_id(scan.patient_id),
    )


def _demote_unlabeled_cases(sections: dict[str, list[CaseFingerprint]]) -> None:
    """Move the training and validation cases in whose label no voxel is labeled to ``unlabeled``."""
    for section in ("training", "validation"):
        for entry in sections[section]:
            if entry.label and entry.label.unlabeled_fraction == 1:
                logger.info(f"{entry.case.label}: has no labeled voxel, so its case counts as unlabeled.")
                sections["unlabeled"].append(replace(entry, case=replace(entry.case, label=None), label=None))
        sections[section] = [
            entry for entry in sections[section] if not (entry.label and entry.label.unlabeled_fraction == 1)
        ]


def _assign_patients(fingerprints: Sequence[CaseFingerprint]) -> None:
    """Set ``identity`` and ``patient``, which depend on all cases of the data set."""
    cases, dicom_ids = [entry.case for entry in fingerprints], [entry.dicom_id for entry in fingerprints]
    identities, groups = get_patient_identities(cases, dicom_ids), group_by_patient(cases, dicom_ids)
    for fingerprint, identity, group in zip(fingerprints, identities, groups, strict=True):
        fingerprint.identity, fingerprint.patient = identity, group
