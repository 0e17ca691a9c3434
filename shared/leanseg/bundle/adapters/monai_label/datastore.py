"""Read what MONAI Label's local datastore records about the studies and their submitted labels."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from ....data.discovery.cases import Case
from ....data.discovery.datalist import read_json

PROPOSAL_KEY = "leanseg_proposal"
"""The key in an image's info that records that the server proposed a mask before a label was submitted."""

_INDEX_FILE = "datastore_v2.json"
_LOCK_FILE = ".lock"


@dataclass(frozen=True)
class Study:
    """A study in the datastore.

    Attributes:
        case: the image and, if one was submitted, the label.
        label_info: the ``{"name": ..., "idx": ...}`` entry of each submitted segment. Empty if the client sent none.
        had_proposal: see ``PROPOSAL_KEY``.
    """

    case: Case
    label_info: tuple[Mapping[str, Any], ...] = ()
    had_proposal: bool = False


def read_studies(labeled_cases: Iterable[Case]) -> tuple[list[Study], list[Case]]:
    """Add the datastore's records to the labeled cases, which MONAI Label passes to training as bare paths.

    Returns:
        One study for each of ``labeled_cases``, in order, and the datastore's cases that have no label.
    """
    cases = list(labeled_cases)
    # MONAI Label resolves symbolic links in the paths, so they do not always lead back to the studies directory.
    candidates = [Path(os.environ["MONAI_LABEL_STUDIES"])] if os.environ.get("MONAI_LABEL_STUDIES") else []
    candidates += [case.label.parent.parent.parent for case in cases if case.label]
    directory = next((path for path in candidates if (path / _INDEX_FILE).is_file()), None)
    recorded = _read_index(directory) if directory else []
    by_label = {study.case.label: study for study in recorded if study.case.label}
    studies = [by_label.get(case.label.resolve(), Study(case)) for case in cases if case.label]
    return studies, [study.case for study in recorded if not study.case.label]


def _read_index(directory: Path) -> list[Study]:
    with FileLock(directory / _LOCK_FILE):  # the server rewrites the index in place on every submission
        index = read_json(directory / _INDEX_FILE)
    studies = []
    for name, entry in index["objects"].items():
        if name.startswith("."):  # MONAI Label also lists hidden files, such as the "._" files of macOS
            continue
        image = (directory / index["images_dir"] / f"{name}{entry['image']['ext']}").resolve()
        if final := entry["labels"].get("final"):
            label = (directory / index["labels_dir"] / "final" / f"{name}{final['ext']}").resolve()
            label_info = tuple(final["info"].get("label_info") or ())
            studies.append(Study(Case((image,), label, name=name), label_info, PROPOSAL_KEY in entry["image"]["info"]))
        else:
            studies.append(Study(Case((image,), name=name)))
    return studies
