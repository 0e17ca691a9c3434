"""Write named masks as a DICOM Segmentation that references its series.

highdicom rejects the missing and malformed tags of anonymized series. It is therefore given valid placeholder
sources, one per slice, and the identifiers of the real files are written into the result afterwards.
"""

import warnings
from collections.abc import Mapping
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
    make_instance_reference,
    read_source_frames,
)
from .dicom.geometry import Frame
from .scan import Scan
from .write import write_atomically


def write_dicom_seg(structures: Mapping[str, np.ndarray], like: Scan, path: Path) -> None:
    """Write a binary DICOM SEG in the study of a DICOM series.

    Args:
        structures: the boolean ``(k, j, i)`` mask of each segment on the grid of ``like``. Masks may overlap.
        like: the series that was segmented.
        path: the output file.
    """
    import highdicom as hd
    from pydicom.sr.codedict import codes

    frames = read_source_frames(like)
    algorithm = hd.AlgorithmIdentificationSequence("leanseg", codes.DCM.ArtificialIntelligence, __version__)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about nonstandard values that are copied from the series
        try:
            sources = _make_placeholder_sources(frames, like)
            segments = [
                hd.seg.SegmentDescription(
                    number, format_long_string(name), codes.SCT.Tissue, codes.SCT.Tissue, "AUTOMATIC", algorithm
                )
                for number, name in enumerate(structures, 1)
            ]
            for segment, name in zip(segments, structures, strict=True):
                segment.update(make_code_items(find_structure_codes(name), "SegmentedPropertyTypeCodeSequence"))
            segmentation = hd.seg.Segmentation(
                source_images=sources,
                pixel_array=_combine_masks(structures, like.shape),
                segmentation_type="BINARY",
                segment_descriptions=segments,
                series_instance_uid=hd.UID(),
                series_number=900,
                sop_instance_uid=hd.UID(),
                instance_number=1,
                manufacturer="leanseg",
                manufacturer_model_name="leanseg",
                software_versions=__version__,
                device_serial_number="none",
                series_description=SERIES_DESCRIPTION,
                content_label="SEGMENTATION",
                specific_character_set="ISO_IR 192",
            )
            copy_study_tags(frames[0].header, segmentation)
            _replace_references(segmentation, sources, frames)
        except (ValueError, AttributeError, KeyError, TypeError) as error:
            raise InputError(f"{like.path}: no DICOM SEG can be written for this series ({error}).") from error
        with write_atomically(path) as partial_path:
            segmentation.save_as(partial_path)


def _combine_masks(structures: Mapping[str, np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    """Return ``(k, j, i)`` segment numbers or, if masks overlap, the much larger ``(k, j, i, segments)`` stack."""
    labels = np.zeros(shape, np.min_scalar_type(len(structures)))
    for number, mask in enumerate(structures.values(), 1):
        if labels[mask].any():
            return np.stack(list(structures.values()), axis=-1).view(np.uint8)
        labels[mask] = number
    return labels


def _make_placeholder_sources(frames: list[Frame], like: Scan) -> list[Any]:
    """Return a valid single-frame header with the geometry of each frame and newly generated UIDs."""
    from pydicom import Dataset, uid
    from pydicom.valuerep import format_number_as_ds

    def format_decimals(values: np.ndarray) -> list[str]:
        return [format_number_as_ds(round(float(value), 9)) for value in values.ravel()]

    shared_tags = {
        **dict.fromkeys(REQUIRED_STUDY_TAGS, ""),
        **{key: uid.generate_uid() for key in ("StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID")},
        "SOPClassUID": uid.CTImageStorage,
        "Modality": "CT",
        "Rows": like.shape[1],
        "Columns": like.shape[2],
        "ImageOrientationPatient": format_decimals(frames[0].directions),
        "PixelSpacing": format_decimals(frames[0].pixel_spacing),
        "SliceThickness": round(like.voxel_size / float(frames[0].pixel_spacing.prod()), 6),
        "LossyImageCompression": "01" if frames[0].header.get_text("LossyImageCompression") == "01" else "00",
    }
    template = Dataset()
    template.update(shared_tags)
    sources = []
    for frame in frames:
        source = Dataset()
        source.update(template)
        source.SOPInstanceUID, source.ImagePositionPatient = uid.generate_uid(), format_decimals(frame.position)
        sources.append(source)
    return sources


def _replace_references(segmentation: Any, sources: list[Any], frames: list[Frame]) -> None:
    """Replace the references to the placeholder ``sources`` with references to the real ``frames``."""
    references = dict(zip((source.SOPInstanceUID for source in sources), make_frame_references(frames), strict=True))
    # The segments of one slice share a reference item, so all items are resolved before any is changed.
    frame_groups = segmentation.PerFrameFunctionalGroupsSequence
    items = [groups.DerivationImageSequence[0].SourceImageSequence[0] for groups in frame_groups]
    replacements = [references[item.ReferencedSOPInstanceUID] for item in items]
    for groups, item, replacement in zip(frame_groups, items, replacements, strict=True):
        if replacement is None:
            groups.DerivationImageSequence = []
        else:
            item.update(replacement)

    headers_by_uid = {frame.header.get_text("SOPInstanceUID"): frame.header for frame in frames}
    headers = [header for instance_uid, header in headers_by_uid.items() if instance_uid]
    if not headers:
        del segmentation.SourceImageSequence, segmentation.ReferencedSeriesSequence
        return
    series = segmentation.ReferencedSeriesSequence[0]
    series.SeriesInstanceUID = headers[0].get_text("SeriesInstanceUID") or series.SeriesInstanceUID
    series.ReferencedInstanceSequence = list(map(make_instance_reference, headers))
    segmentation.SourceImageSequence = list(map(make_instance_reference, headers))
