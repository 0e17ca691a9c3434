"""Group cases by patient, from declared identifiers, DICOM patient IDs and file paths."""

import hashlib
import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from ...io import get_case_name
from .cases import Case

_PLACEHOLDER_ID = re.compile(
    r"[\W_0x]*|(anon(ym\w*?)?|unknown|none|null|n/?a|no|removed|de-?identified|dummy|default|patient)[\W_]*(patient|id)?"
)
# Patterns that mark a patient identifier anywhere in a path, in order of precedence.
_PATIENT_MARKERS = (
    re.compile(r"(?<![a-z])(?:patient|participant|subject|subj|sub|pat|pt)[-_ ]?0*(\d+)"),
    re.compile(r"(?<![a-z])(?:patient|subject|sub)[-_]([a-z0-9]+)(?=[-_]ses|/)"),
    re.compile(r"(?<![a-z])case[-_ ]?0*(\d+)"),
)
# Parts of a path that distinguish the scans of one patient, or that only describe the directory layout.
_SCAN_QUALIFIER = re.compile(
    r"(?<![a-z])(?:(?:frame|slice|ses|session|visit|timepoint|tp|phase|run|view|tile|patch|day|week|month)[-_ ]?\d+"
    r"|(?:left|right|o[ds]|e[ds]|pre|post|baseline|follow-?up|ct|mri?|pet|t[12](?:w|ce?)?|flair)(?![a-z0-9])"
    r"|(?:image|img)s?(?:tr|ts|val)?(?![a-z]))"
    r"|(?<![^/])(?:train|training|val|valid|validation|test|testing|unlabell?ed)/"
)
_WORD = re.compile(r"\d{4}[-_]\d\d[-_]\d\d(?!\d)|\d+(?:\.\d+)+|[^\W_]+")  # a date or UID is one word
_NUMBER_WITH_SUFFIX = re.compile(r"([a-z]*\d+)[a-z]+\d*")


@dataclass(frozen=True)
class PatientGroup:
    """Cases that are, or may be, of one patient.

    Attributes:
        index: the group's number, in order of first occurrence.
        name: the declared ``patient``, or else the name of the first case. It is never a DICOM patient ID.
        is_known: whether every case of the group has the same declared ``patient`` or DICOM patient ID.
    """

    index: int
    name: str
    is_known: bool


def group_by_patient(cases: Sequence[Case], dicom_ids: Sequence[str | None] | None = None) -> list[PatientGroup]:
    """Return the group of each case.

    Cases are joined if they share a declared ``patient``, a DICOM patient ID or a path stem. An ID or stem that is
    shared by different declared patients is ignored.

    Args:
        cases: all cases of one data set.
        dicom_ids: ``Scan.patient_id`` of each case, or its :func:`hash_dicom_id`.
    """
    from scipy.cluster.hierarchy import DisjointSet  # slow to import, and not needed for prediction

    identities = get_patient_identities(cases, dicom_ids)
    groups = DisjointSet(range(len(cases)))
    for keys in (identities, _infer_path_stems(cases)):
        first_indices: dict[str, int] = {}
        for index, key in enumerate(_remove_contradicted_keys(cases, keys)):
            if key is not None:
                groups.merge(index, first_indices.setdefault(key, index))
    result: dict[int, PatientGroup] = {}
    for group_index, members in enumerate(sorted(map(sorted, groups.subsets()))):
        name = next(filter(None, (cases[index].patient for index in members)), cases[members[0]].name)
        is_known = identities[members[0]] is not None and len({identities[index] for index in members}) == 1
        result |= dict.fromkeys(members, PatientGroup(group_index, name, is_known))
    return [result[index] for index in range(len(cases))]


def get_patient_identities(cases: Sequence[Case], dicom_ids: Sequence[str | None] | None = None) -> list[str | None]:
    """Return a key for each case whose patient is declared or has a DICOM patient ID, and ``None`` for the others.

    An ID such as ``Anonymous``, or one ID that all DICOM cases share, is a placeholder and identifies no patient.
    """
    ids = [hash_dicom_id(dicom_id) for dicom_id in dicom_ids or [None] * len(cases)]
    is_constant = len(set(filter(None, ids))) == 1 and sum(map(bool, ids)) > 1
    keys = _remove_contradicted_keys(cases, [None] * len(ids) if is_constant else ids)
    declared = {key: f"declared:{case.patient}" for case, key in zip(cases, keys, strict=True) if key and case.patient}
    return [
        f"declared:{case.patient}" if case.patient else key and declared.get(key, key)
        for case, key in zip(cases, keys, strict=True)
    ]


def hash_dicom_id(dicom_id: str | None) -> str | None:
    """Return a hash to store instead of a DICOM patient ID, or ``None`` for a placeholder. A hash is returned as is."""
    text = (dicom_id or "").strip().casefold()
    if _PLACEHOLDER_ID.fullmatch(text):
        return None
    return text if text.startswith("sha256:") else f"sha256:{hashlib.sha256(text.encode()).hexdigest()}"


def _remove_contradicted_keys(cases: Sequence[Case], keys: Sequence[str | None]) -> list[str | None]:
    """Replace each key that occurs with more than one declared ``patient`` by ``None``."""
    patients = defaultdict(set)
    for case, key in zip(cases, keys, strict=True):
        if case.patient:
            patients[key].add(case.patient)
    return [key if len(patients[key]) < 2 else None for key in keys]


def _infer_path_stems(cases: Sequence[Case]) -> list[str | None]:
    """Return the part of each image path that may identify the patient, or ``None`` if there is none."""
    if not cases:
        return []
    directories = [Path(os.path.abspath(case.image[0])).parent.parts for case in cases]
    depth = _count_common_prefix(directories)
    paths = [
        "/".join((*parts[depth:], case.name if len(case.image) > 1 else get_case_name(case.image[0]))).casefold()
        for parts, case in zip(directories, cases, strict=True)
    ]
    markers = [next((match[1] for pattern in _PATIENT_MARKERS if (match := pattern.search(p))), None) for p in paths]
    if len(set(markers)) == 1:  # a number that all cases share may be a year or a site
        markers = [None] * len(cases)
    word_lists = [_split_words(path) for path in paths]
    prefix_length = _count_common_prefix([words for words in word_lists if words])
    first_words = Counter(words[prefix_length] for words in word_lists if len(words) > prefix_length)
    # Many first words with few cases each are names (ann_1, bob_1); a few with many cases each are categories.
    has_names = len(first_words) >= max([3, *first_words.values()])
    has_names &= not any(word.startswith(("train", "test", "val")) for word in first_words)
    stems: list[str | None] = []
    for case, marker, words in zip(cases, markers, word_lists, strict=True):
        if case.is_independent or not (marker or words):
            stems.append(None)
        else:
            stems.append(f"#{marker}" if marker else " ".join(_get_stem(words[prefix_length:], has_names)))
    return stems


def _count_common_prefix(sequences: Sequence[Sequence[str]]) -> int:
    return len(list(takewhile(lambda column: len(set(column)) == 1, zip(*sequences, strict=False))))


def _split_words(path: str) -> list[str]:
    """Split ``path`` into words and ``/`` separators, without the parts that distinguish one patient's scans."""
    components = (_WORD.findall(component) for component in _SCAN_QUALIFIER.sub(" ", path).split("/"))
    words = [word for component in components if component for word in (*component, "/")]
    return [match[1] if (match := _NUMBER_WITH_SUFFIX.fullmatch(word)) else word for word in words]


def _get_stem(words: list[str], has_names: bool) -> list[str]:
    """Return ``words`` up to the first number or the end of the first directory name, or else the first word."""
    for index, word in enumerate(words[:-1]):
        if not has_names and (word == "/" or any(map(str.isdigit, word))):
            return words[: index + (word != "/")]
    return words[:1]
