"""Image readers and writers. Only this package depends on file formats and their axis order (see :class:`Scan`)."""

from .dicom.references import DicomReference
from .dicom_labels import find_dicom_labels, read_series_reference
from .discover import find_scans, get_case_name, get_natural_sort_key
from .itk_formats import convert_itk_image
from .nifti import convert_nibabel_image
from .non_finite import replace_non_finite
from .read import combine_channels, read_image, read_label
from .scan import Scan
from .structures import Structures, has_structures, read_structures
from .write import copy_file, get_mask_suffix, write_atomically, write_mask, write_text

__all__ = [
    "DicomReference",
    "Scan",
    "Structures",
    "combine_channels",
    "convert_itk_image",
    "convert_nibabel_image",
    "copy_file",
    "find_dicom_labels",
    "find_scans",
    "get_case_name",
    "get_mask_suffix",
    "get_natural_sort_key",
    "has_structures",
    "read_image",
    "read_label",
    "read_series_reference",
    "read_structures",
    "replace_non_finite",
    "write_atomically",
    "write_mask",
    "write_text",
]
