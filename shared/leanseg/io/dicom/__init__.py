"""Read DICOM series, multi-frame objects and 2D images. Works with pydicom 2.4 and 3."""

from .header import is_dicom
from .selection import SERIES_PREFIX
from .series import read_dicom

__all__ = ["SERIES_PREFIX", "is_dicom", "read_dicom"]
