"""The files of a studies directory that MONAI Label lists."""

from collections import defaultdict
from pathlib import Path

from ...errors import logger
from ...io.discover import (
    IMAGE_2D_SUFFIXES,
    ITK_SUFFIXES,
    NIFTI_SUFFIXES,
    get_case_name,
    get_format_suffix,
    list_dicom_files,
    list_visible_entries,
)

# The data file of a header and data pair is not a study of its own, and ".nrrd" covers ".seg.nrrd".
_STUDY_SUFFIXES = {*NIFTI_SUFFIXES, *ITK_SUFFIXES, *IMAGE_2D_SUFFIXES} - {".img", ".img.gz", ".seg.nrrd"}


def list_study_files(studies: Path) -> list[Path]:
    """Return the image files directly in ``studies`` whose format MONAI Label can serve."""
    return [path for path in list_visible_entries(studies) if get_format_suffix(path) in _STUDY_SUFFIXES]


def get_study_patterns(studies: Path) -> list[str]:
    """Return the file name patterns that make MONAI Label list the images in ``studies``.

    Its matching is case-sensitive, and it derives a study's ID correctly only from a literal suffix.
    """
    suffixes = {*_STUDY_SUFFIXES, *map(str.upper, _STUDY_SUFFIXES)}
    suffixes |= {path.name[-len(get_format_suffix(path)) :] for path in list_study_files(studies)}
    return [f"*{suffix}" for suffix in sorted(suffixes)]


def warn_about_unlisted_studies(studies: Path) -> None:
    """Log the images in ``studies`` that MONAI Label will not offer."""
    files_by_id = defaultdict(list)
    for path in list_study_files(studies):
        files_by_id[get_case_name(path)].append(path.name)
    for study_id, file_names in files_by_id.items():
        if len(file_names) > 1:
            logger.warning(f"{', '.join(file_names)}: MONAI Label lists one study per ID '{study_id}'. Rename them.")
    if dicom_files := list_dicom_files(studies):
        logger.warning(
            f"{studies}: MONAI Label does not list DICOM files ({len(dicom_files)} here, such as "
            f"{dicom_files[0].name}). Convert them to NIfTI or NRRD."
        )
