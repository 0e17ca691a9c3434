"""The tags and references that a SEG or RTSTRUCT takes from its source series."""

import re
from collections import Counter
from typing import Any

from ..scan import Scan
from .geometry import Frame, read_frames
from .header import Header, read_header

SERIES_DESCRIPTION = "leanseg (research only)"
# The standard allows these tags to be empty but not absent.
REQUIRED_STUDY_TAGS = (
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex", "StudyID", "StudyDate", "StudyTime"),
    *("AccessionNumber", "ReferringPhysicianName", "PositionReferenceIndicator"),
)
_OPTIONAL_STUDY_TAGS = (
    *("StudyInstanceUID", "FrameOfReferenceUID", "IssuerOfPatientID", "StudyDescription"),
    *("PatientIdentityRemoved", "DeidentificationMethod"),
)


def read_source_frames(scan: Scan) -> list[Frame]:
    """Return the frame of each slice of a DICOM series, in the order of ``k``."""
    frames_by_file = {file: read_frames(read_header(file)) for file in dict.fromkeys(scan.slice_files)}
    return [frames_by_file[file][index] for file, index in zip(scan.slice_files, scan.slice_frames, strict=True)]


def make_item(**tags: Any) -> Any:
    """Return a ``pydicom.Dataset`` with the given values by keyword."""
    from pydicom import Dataset

    item = Dataset()
    item.update(tags)
    return item


def format_long_string(text: str) -> str:
    """Return ``text`` as a valid LO value: at most 64 characters, without backslashes or control characters."""
    return re.sub(r"[\x00-\x1f]", " ", text.replace("\\", "/"))[:64]


def make_instance_reference(header: Header) -> Any:
    """Return the sequence item that references a file."""
    from pydicom import uid

    return make_item(
        ReferencedSOPClassUID=header.sop_class_uid or uid.SecondaryCaptureImageStorage,
        ReferencedSOPInstanceUID=header.get_text("SOPInstanceUID"),
    )


def make_frame_references(frames: list[Frame]) -> list[Any]:
    """Return the sequence item that references each frame.

    The item is ``None`` if the ``SOPInstanceUID`` is missing or shared with another file, because a viewer could
    resolve it to the wrong slice.
    """
    uid_counts = Counter(header.get_text("SOPInstanceUID") for header in {frame.header for frame in frames})
    references = []
    for frame in frames:
        instance_uid = frame.header.get_text("SOPInstanceUID")
        reference = make_instance_reference(frame.header) if instance_uid and uid_counts[instance_uid] == 1 else None
        if reference is not None and frame.header.frame_count > 1:
            reference.ReferencedFrameNumber = frame.index + 1
        references.append(reference)
    return references


def copy_study_tags(header: Header, dataset: Any) -> None:
    """Copy the patient and study tags. Identifiers are copied verbatim, and invalid dates and codes are omitted."""
    from pydicom.valuerep import DA, TM

    for keyword in (*REQUIRED_STUDY_TAGS, *_OPTIONAL_STUDY_TAGS):
        try:
            value: Any = header.get_decoded_text(keyword)
            if value and keyword.endswith(("Date", "Time")):
                value = DA(value).strftime("%Y%m%d") if keyword.endswith("Date") else str(TM(value))
            if value and (keyword != "PatientSex" or value in ("M", "F", "O")):
                setattr(dataset, keyword, value)
        except ValueError:
            continue
