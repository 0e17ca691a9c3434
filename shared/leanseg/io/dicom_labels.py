"""Find DICOM SEG and RTSTRUCT files, and the identifiers that pair them with a series."""

import os
from contextlib import suppress
from pathlib import Path

from ..errors import InputError
from .dicom import SERIES_PREFIX
from .dicom.header import is_dicom, read_header
from .dicom.references import DicomReference, get_reference
from .dicom.selection import select_series
from .discover import list_dicom_files, walk_directories


def find_dicom_labels(root: Path) -> list[DicomReference]:
    """Return every SEG and RTSTRUCT file under ``root``, also among the slices of a series, with what it cites.

    Damaged files are skipped, because ``find_scans`` lists them.
    """
    labels = []
    for directory, files in walk_directories(root):
        for file in list_dicom_files(directory) if files else ():
            with suppress(InputError):
                if (header := read_header(file)).label_type:
                    labels.append(get_reference(header))
    return labels


def read_series_reference(path: Path) -> DicomReference | None:
    """Return the identifiers of a DICOM scan without reading its pixels, or ``None`` for any other or damaged scan.

    Args:
        path: a file, a series directory, or ``DIRECTORY/series=N``.
    """
    with suppress(InputError, OSError):
        series = None
        if path.name.startswith(SERIES_PREFIX) and not path.exists():
            series, files = path.name.removeprefix(SERIES_PREFIX), list_dicom_files(path.parent)
        else:
            files = list_dicom_files(path) if os.path.isdir(path) else [path] * is_dicom(path, require_preamble=True)
        if headers := [header for header in map(read_header, files) if header.is_image]:
            return get_reference(select_series(headers, path, series)[0])
    return None
