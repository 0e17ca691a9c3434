"""Write named masks as a DICOM RT Structure Set that references its series."""

import colorsys
import warnings
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np

from .. import __version__
from ..errors import InputError
from .dicom.codes import find_structure_codes, make_code_items
from .dicom.derived import (
    REQUIRED_STUDY_TAGS,
    SERIES_DESCRIPTION,
    copy_study_tags,
    format_long_string,
    make_frame_references,
    make_item,
    read_source_frames,
)
from .dicom.geometry import Frame
from .polygons import trace_polygons
from .scan import Scan
from .write import write_atomically

_STUDY_SOP_CLASS_UID = "1.2.840.10008.3.1.2.3.1"
_HUE_STEP = 0.382  # the golden angle, which keeps consecutive colors distinct


def write_rtstruct(structures: Mapping[str, np.ndarray], like: Scan, path: Path) -> None:
    """Write an RTSTRUCT in the study of a DICOM series. Its contours follow the voxel edges, with keyholes for holes.

    Args:
        structures: the boolean ``(k, j, i)`` mask of each ROI on the grid of ``like``. Masks may overlap. An empty
            mask gives an ROI without contours.
        like: the series that was segmented.
        path: the output file.

    Raises:
        InputError: if ``like`` is not a DICOM series.
    """
    from pydicom import uid
    from pydicom.dataset import FileMetaDataset

    if not like.slice_files:
        raise InputError(
            f"{like.path}: is not a DICOM series, so no RTSTRUCT can be written for it: a structure set references "
            "the slices of a series. Give the original DICOM series, or omit --rtstruct."
        )
    frames = read_source_frames(like)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about nonstandard values that are copied from the series
        dataset = _make_structure_set(frames)
        references = make_frame_references(frames)
        for number, (name, mask) in enumerate(structures.items(), 1):
            if mask.shape != like.shape:
                raise ValueError(f"The mask '{name}' has the shape {mask.shape}, but {like.path} has {like.shape}.")
            contours = [
                _make_contour(polygon, frame, reference)
                for plane, frame, reference in zip(mask, frames, references, strict=True)
                for polygon in trace_polygons(plane)
            ]
            _add_roi(dataset, number, name, contours)
        # Some planning systems reject UTF-8, so it is declared only where it is needed.
        texts = [*structures, *(str(element.value) for element in dataset if element.VR != "SQ")]
        if not all(text.isascii() for text in texts):
            dataset.SpecificCharacterSet = "ISO_IR 192"
        dataset.file_meta = FileMetaDataset()
        dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian  # explicit VR limits a contour to 64 KiB
        with write_atomically(path) as partial_path:
            dataset.save_as(partial_path, enforce_file_format=True)


def _make_structure_set(frames: list[Frame]) -> Any:
    """Return a structure set without ROIs. UIDs that the series lacks are generated."""
    from pydicom import uid

    now = datetime.now().astimezone()
    dataset = make_item(
        **dict.fromkeys((*REQUIRED_STUDY_TAGS, "OperatorsName"), ""),
        **{f"{name}UID": uid.generate_uid() for name in ("StudyInstance", "SeriesInstance", "SOPInstance")},
        FrameOfReferenceUID=uid.generate_uid(),
        SOPClassUID=uid.RTStructureSetStorage,
        Modality="RTSTRUCT",
        SeriesNumber=901,
        InstanceNumber=1,
        SeriesDescription=SERIES_DESCRIPTION,
        Manufacturer="leanseg",
        ManufacturerModelName="leanseg",
        SoftwareVersions=__version__,
        StructureSetLabel="leanseg",
        StructureSetName=SERIES_DESCRIPTION,
        StructureSetDate=now.strftime("%Y%m%d"),
        StructureSetTime=now.strftime("%H%M%S"),
        ApprovalStatus="UNAPPROVED",
        StructureSetROISequence=[],
        ROIContourSequence=[],
        RTROIObservationsSequence=[],
    )
    copy_study_tags(frames[0].header, dataset)
    frame_of_reference = make_item(FrameOfReferenceUID=dataset.FrameOfReferenceUID)
    if references := [reference for reference in make_frame_references(frames) if reference is not None]:
        series_uid = frames[0].header.get_text("SeriesInstanceUID") or uid.generate_uid()
        study = make_item(
            ReferencedSOPClassUID=_STUDY_SOP_CLASS_UID,
            ReferencedSOPInstanceUID=dataset.StudyInstanceUID,
            RTReferencedSeriesSequence=[make_item(SeriesInstanceUID=series_uid, ContourImageSequence=references)],
        )
        frame_of_reference.RTReferencedStudySequence = [study]
    dataset.ReferencedFrameOfReferenceSequence = [frame_of_reference]
    return dataset


def _make_contour(polygon: np.ndarray, frame: Frame, reference: Any) -> Any:
    """Return the contour item for ``(n, 2)`` pixel coordinates in ``frame``."""
    points = frame.position + (polygon * frame.pixel_spacing[::-1]) @ frame.directions
    text = "\\".join(f"{value:.6f}" for value in points.ravel().tolist())
    contour = make_item(ContourGeometricType="CLOSED_PLANAR", NumberOfContourPoints=len(points))
    # Implicit VR does not store "OB", which keeps pydicom from creating an object for each number.
    contour.add_new("ContourData", "OB", (text + " " * (len(text) % 2)).encode())
    if reference is not None:
        contour.ContourImageSequence = [reference]
    return contour


def _add_roi(dataset: Any, number: int, name: str, contours: list[Any]) -> None:
    dataset.StructureSetROISequence.append(
        make_item(
            ROINumber=number,
            ReferencedFrameOfReferenceUID=dataset.FrameOfReferenceUID,
            ROIName=format_long_string(name),
            ROIGenerationAlgorithm="AUTOMATIC",
        )
    )
    color = [round(255 * value) for value in colorsys.hsv_to_rgb((number - 1) * _HUE_STEP % 1, 0.8, 1)]
    roi_contour = make_item(ReferencedROINumber=number, ROIDisplayColor=color)
    if contours:
        roi_contour.ContourSequence = contours
    dataset.ROIContourSequence.append(roi_contour)
    structure_codes = find_structure_codes(name)
    dataset.RTROIObservationsSequence.append(
        make_item(
            ObservationNumber=number,
            ReferencedROINumber=number,
            RTROIInterpretedType="ORGAN" if structure_codes.category.meaning == "Anatomical Structure" else "",
            ROIInterpreter="",
            **make_code_items(structure_codes, "RTROIIdentificationCodeSequence"),
        )
    )
