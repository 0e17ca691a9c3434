"""The number that a DICOM viewer shows for a slice."""

import pydicom

from ..scan import Scan


def read_image_number(scan: Scan, index: int) -> int | None:
    """Return the frame number of slice ``index`` along ``k`` in a multi-frame file, or else its Instance Number."""
    path = scan.slice_files[index]
    if scan.slice_files.count(path) > 1:
        return scan.slice_frames[index] + 1
    number = pydicom.dcmread(path, stop_before_pixels=True, force=True).get("InstanceNumber")
    return int(number) if isinstance(number, int) else None
