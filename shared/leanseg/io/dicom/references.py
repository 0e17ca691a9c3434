"""The identifiers that link a DICOM SEG or RTSTRUCT to its image."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Any

from ...errors import InputError
from ..scan import Scan
from .header import Header, get_raw_text, is_dicom, read_header, translate_errors


@dataclass(frozen=True)
class DicomReference:
    """The series that a label cites, or that an image belongs to. A set is empty if its tags are missing.

    Attributes:
        path: the file.
        series_uids: the ``SeriesInstanceUID`` values.
        frame_of_reference_uids: the ``FrameOfReferenceUID`` values, which the series of one study often share.
        patient_id: the ``PatientID``, or an empty string.
    """

    path: Path
    series_uids: frozenset[str]
    frame_of_reference_uids: frozenset[str]
    patient_id: str


def get_reference(header: Header) -> DicomReference:
    """Return the identifiers that a SEG or RTSTRUCT cites or, for an image, its own."""
    root = [header.dataset]
    with translate_errors(header.path):
        frames_of_reference = list_items(root, "ReferencedFrameOfReferenceSequence")
        series = [
            *list_items(root, "ReferencedSeriesSequence"),
            *list_items(root, "StudiesContainingOtherReferencedInstancesSequence", "ReferencedSeriesSequence"),
            *list_items(frames_of_reference, "RTReferencedStudySequence", "RTReferencedSeriesSequence"),
        ]
        return DicomReference(
            header.path,
            _collect_values(series if header.label_type else root, "SeriesInstanceUID"),
            _collect_values(root + frames_of_reference, "FrameOfReferenceUID")
            | _collect_values(list_items(root, "StructureSetROISequence"), "ReferencedFrameOfReferenceUID"),
            header.get_decoded_text("PatientID"),
        )


def list_items(datasets: Iterable[Any], *keywords: str) -> list[Any]:
    """Return all items of the nested sequences ``keywords`` in ``datasets``. A missing sequence has no items."""
    for keyword in keywords:
        datasets = [item for dataset in datasets for item in dataset.get(keyword) or ()]
    return list(datasets)


class Match(Enum):
    """What the UIDs of a label confirm about an image."""

    SERIES = auto()
    FRAME_OF_REFERENCE = auto()
    NONE = auto()


def check_identity(label: Header, image: Scan) -> Match:
    """Return whether a label cites the series of ``image``, only its frame of reference, or neither.

    Anonymizers break these references, so a label without them is refused only if other tags contradict the image's.

    Raises:
        InputError: if the label shares no UID with the image, and has another patient or study date.
    """
    image_path = image.slice_files[0] if image.slice_files else image.path
    if not (image_path.is_file() and is_dicom(image_path, require_preamble=not image.slice_files)):
        return Match.NONE
    source = read_header(image_path)
    cited, actual = get_reference(label), get_reference(source)
    if cited.series_uids & actual.series_uids:
        return Match.SERIES
    if cited.frame_of_reference_uids & actual.frame_of_reference_uids:
        return Match.FRAME_OF_REFERENCE
    for keyword in ("PatientID", "PatientName", "StudyDate"):
        values = {re.sub(r"\W", "", header.get_decoded_text(keyword)).casefold() for header in (label, source)}
        if len(values - {""}) > 1:
            raise make_mismatch_error(
                label.path, f"it cites another series and frame of reference, and has another {keyword}", image
            )
    return Match.NONE


def make_mismatch_error(path: Path, cause: str, image: Scan) -> InputError:
    """Return the error for the label ``path`` that does not belong to ``image``."""
    return InputError(
        f"{path}: does not lie on the grid of {image.path} ({image.describe()}): {cause}. Pair the label with the "
        "series that it was drawn on, or export it with this image as the reference."
    )


def _collect_values(datasets: Iterable[Any], keyword: str) -> frozenset[str]:
    return frozenset(get_raw_text(dataset, keyword) for dataset in datasets) - {""}
