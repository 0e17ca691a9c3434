"""Pair DICOM SEG and RTSTRUCT files with the series that they were drawn on."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from ...io import DicomReference, find_dicom_labels, read_series_reference
from ...io.dicom.header import read_header


def find_adjacent_labels(directory: Path, images: Mapping[str, Path], errors: list[str]) -> dict[str, Path]:
    """Return the SEG or RTSTRUCT of each image key, among those under ``directory`` that leanseg did not predict.

    ``errors`` receives a message for each image that has several.
    """
    references = [
        reference
        for reference in find_dicom_labels(directory)
        if read_header(reference.path).get_text("Manufacturer") != "leanseg"
    ]
    labels: dict[str, Path] = {}
    for path, key in match_dicom_labels(references, images, errors).items():
        if labels.setdefault(key, path) != path:
            errors.append(f"{labels[key]} and {path} both label one image. Remove one, or choose one in a datalist.")
    return labels


def match_dicom_labels(
    labels: Sequence[DicomReference], images: Mapping[str, Path], errors: list[str]
) -> dict[Path, str]:
    """Return the image key of each label that cites one of ``images``, or that lies in the directory of its series.

    The series UID takes precedence over the directory, and the directory over the frame of reference.

    Args:
        labels: the SEG and RTSTRUCT files.
        images: the path of each image by case key.
        errors: a list that receives a message for each label that fits several images.
    """
    references = {
        key: reference for key, path in images.items() if labels and (reference := read_series_reference(path))
    }
    matches = {}
    for label in labels:
        keys = (
            [key for key, image in references.items() if image.series_uids & label.series_uids]
            or [key for key in references if images[key] == label.path.parent]
            or [
                key
                for key, image in references.items()
                if image.frame_of_reference_uids & label.frame_of_reference_uids and not label.series_uids
            ]
        )
        if len(keys) == 1:
            matches[label.path] = keys[0]
        elif keys:
            errors.append(
                f"{label.path}: can be the label of {images[keys[0]]} or of {images[keys[1]]}. Give it the name of its "
                "image in the label directory, or pair them in a datalist."
            )
    return matches
