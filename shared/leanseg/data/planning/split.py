"""Split the labeled cases into training and validation cases by patient."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from ...errors import logger
from .fingerprint import CaseFingerprint, DatasetFingerprint


@dataclass(frozen=True)
class Split:
    """The cases of one training run."""

    training: list[CaseFingerprint]
    validation: list[CaseFingerprint]
    unlabeled: list[CaseFingerprint]
    source: list[CaseFingerprint]

    @property
    def patients_known(self) -> bool:
        """Whether the patient of every labeled case is known, so that validation cases are of other patients."""
        return are_patients_known(self.training + self.validation)

    def build_record(self) -> dict[str, list[dict[str, object]]]:
        """Return the sections in datalist form, with the digest of each image."""
        return {
            section: [
                {
                    "image": [str(path.absolute()) for path in fingerprint.case.image],
                    "label": fingerprint.case.label and str(fingerprint.case.label.absolute()),
                    "patient": fingerprint.case.patient,
                    "dicom_id": fingerprint.dicom_id,
                    "sha256": fingerprint.digest,
                }
                for fingerprint in fingerprints
            ]
            for section, fingerprints in vars(self).items()
        }


def are_patients_known(fingerprints: Sequence[CaseFingerprint]) -> bool:
    """Return whether a declared ``patient`` or a DICOM patient ID identifies the patient of every case."""
    return all(fingerprint.patient and fingerprint.patient.is_known for fingerprint in fingerprints)


def describe_patient_count(fingerprints: Sequence[CaseFingerprint]) -> str:
    """Return a count such as ``3 patients``, or such as ``6 cases`` if the patients are not known."""
    is_known = are_patients_known(fingerprints)
    count = len(set(get_patient_indices(fingerprints))) if is_known else len(fingerprints)
    return f"{count} {'patient' if is_known else 'case'}{'s' * (count != 1)}"


def get_patient_indices(fingerprints: Sequence[CaseFingerprint]) -> list[int]:
    """Return each case's patient group as an index from 0. Copies of one image are in the same group."""
    groups = DisjointSet([fingerprint.digest for fingerprint in fingerprints])
    first_digests: dict[int, str] = {}
    for fingerprint in fingerprints:
        if fingerprint.patient is not None:
            groups.merge(fingerprint.digest, first_digests.setdefault(fingerprint.patient.index, fingerprint.digest))
    indices: dict[str, int] = {}
    return [indices.setdefault(groups[fingerprint.digest], len(indices)) for fingerprint in fingerprints]


def split_cases(dataset: DatasetFingerprint, fraction: float = 0.2, seed: int = 0, min_patients: int = 1) -> Split:
    """Hold out validation patients, unless the data set lists its own validation cases.

    Unlabeled cases of validation and test patients, and source copies of validation images, are left out.

    Args:
        dataset: the fingerprint of a data set without errors.
        fraction: the fraction of the labeled patients to hold out, rounded down.
        seed: the seed that selects the patients.
        min_patients: with fewer patients who have a whole label, none is held out. 1 sets no minimum.
    """
    training, validation, test, unlabeled, source = (
        dataset.fingerprints[section] for section in ("training", "validation", "test", "unlabeled", "source")
    )
    indices = get_patient_indices(training)
    if len(set(indices)) < len(training) and not are_patients_known(training):
        logger.info(
            f"Cases that may be of one patient stay together (cases: {len(training)}, groups: {len(set(indices))}). "
            "To change the groups, give each case its 'patient' in a datalist."
        )
    whole_count = len(
        {index for index, case in zip(indices, training, strict=True) if case.label and case.label.is_whole.all()}
    )
    if not validation and (min_patients <= 1 or whole_count >= min_patients):
        held_out = _select_validation_patients(training, indices, fraction, seed)
        validation = [case for index, case in zip(indices, training, strict=True) if index in held_out]
        training = [case for index, case in zip(indices, training, strict=True) if index not in held_out]
    digests = {case.digest for case in validation}
    patients = {case.patient for case in validation + test} - {case.patient for case in training} - {None}
    retained_cases = [case for case in unlabeled if case.digest not in digests and case.patient not in patients]
    if excluded_count := len(unlabeled) - len(retained_cases):
        logger.info(f"Unlabeled cases left out because they may be of validation or test patients: {excluded_count}.")
    return Split(training, validation, retained_cases, [case for case in source if case.digest not in digests])


def _select_validation_patients(
    cases: Sequence[CaseFingerprint], indices: Sequence[int], fraction: float, seed: int
) -> set[int]:
    """Select patient indices at random, except a patient who has most cases or the last example of a class."""
    case_counts = np.bincount(indices)
    has_class = np.zeros((len(case_counts), max(len(case.label.sizes) for case in cases if case.label)), int)
    for index, case in zip(indices, cases, strict=True):
        has_class[index] |= case.label is not None and case.label.sizes > 0
    selected: set[int] = set()
    example_counts = has_class.sum(0)
    for index in np.random.RandomState(seed).permutation(len(has_class)).tolist():
        if (
            len(selected) < int(fraction * len(has_class) + 1e-9)
            and has_class[index, 1:].any()
            and (example_counts[has_class[index] > 0] > 1).all()
            and case_counts[index] <= len(cases) / 2
        ):
            selected.add(index)
            example_counts -= has_class[index]
    return selected
