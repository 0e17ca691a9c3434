"""Cross-validation folds by patient, for comparing methods."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from ...errors import InputError
from ..discovery.cases import Case, Cases
from .fingerprint import DatasetFingerprint
from .split import are_patients_known, get_patient_indices


@dataclass(frozen=True)
class Fold:
    """The training cases and the held-out cases of one fold.

    Attributes:
        labeled: the labeled cases of each training patient, in random order.
        scored: the cases of each held-out patient, by a patient index that is the same in every fold.
        other_cases: the unlabeled and source cases, without those of held-out patients.
        patients_known: whether the groups are known patients, as opposed to groups inferred from paths.
    """

    labeled: list[list[Case]]
    scored: dict[int, list[Case]]
    other_cases: Cases
    patients_known: bool = False

    def get_training_cases(self, count: int | None = None) -> Cases:
        """Return the data set with the labels of the first ``count`` patients. The other cases become unlabeled."""
        labeled = [case for group in self.labeled[:count] for case in group]
        unlabeled = [replace(case, label=None) for group in (self.labeled[count:] if count else []) for case in group]
        return replace(self.other_cases, training=labeled, unlabeled=unlabeled + self.other_cases.unlabeled)


def make_folds(dataset: DatasetFingerprint, kind: str, seed: int = 0) -> Iterator[Fold]:
    """Yield the folds of a data set.

    Args:
        dataset: the fingerprint of a data set without errors.
        kind: a number of folds, ``loo`` to leave out one patient at a time, or ``test`` to score the test cases.
        seed: the seed that orders the patients.
    """
    sections = ("training", "validation", "test", "unlabeled")
    entries = [
        (section, fingerprint)
        for section in sections
        for fingerprint in dataset.fingerprints[section]
        if fingerprint.label or section == "unlabeled"
    ]
    fingerprints = [fingerprint for _, fingerprint in entries]
    groups: dict[str, dict[int, list[Case]]] = {section: {} for section in sections}
    for index, (section, fingerprint) in zip(get_patient_indices(fingerprints), entries, strict=True):
        groups["training" if section == "validation" else section].setdefault(index, []).append(fingerprint.case)
    labeled, digests = groups["training"], {fingerprint.case: fingerprint.digest for fingerprint in fingerprints}
    patients_known = are_patients_known([fingerprint for fingerprint in fingerprints if fingerprint.label])
    order = np.random.RandomState(seed).permutation(list(labeled)).tolist()
    if kind == "test":
        held_out_sets = [groups["test"]]
    else:
        fold_count = len(order) if kind == "loo" else min(int(kind), len(order))
        held_out_sets = [{index: labeled[index] for index in order[start::fold_count]} for start in range(fold_count)]
    if sum(map(len, held_out_sets)) < 2:
        raise InputError(
            f"{dataset.cases.origin}: a comparison needs at least two labeled {'test ' * (kind == 'test')}patients."
            + " If cases with similar paths are of different patients, give each its 'patient' in a datalist."
            * (not patients_known)
        )
    for held_out in held_out_sets:
        unlabeled = [case for index, group in groups["unlabeled"].items() if index not in held_out for case in group]
        held_out_digests = {digests[case] for group in held_out.values() for case in group}
        source = [entry.case for entry in dataset.fingerprints["source"] if entry.digest not in held_out_digests]
        other_cases = replace(dataset.cases, validation=[], test=[], unlabeled=unlabeled, source=source)
        other_cases = replace(other_cases, classes=dataset.classes, source_classes=dataset.source_classes)
        # With kind="test", the data set's own split is kept even where an inferred group spans both sides.
        training = [labeled[index] for index in order if kind == "test" or index not in held_out]
        yield Fold(training, held_out, other_cases, patients_known)
