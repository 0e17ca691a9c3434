"""The pixel grid on which 3D Slicer shows a 2D image.

leanseg's readers apply the EXIF orientation tag. Slicer reads images with ITK, which ignores the tag, except that it
applies the flips (but not the transposition) that the tag of a TIFF file specifies.
"""

from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from ....io.pixels import apply_orientation_tag
from ....io.signatures import detect_format, open_decompressed

_ORIENTATION_AFTER_TIFF_FLIPS = {5: 5, 6: 7, 7: 5, 8: 7}
_INVERSE_ORIENTATION = {6: 8, 8: 6}  # every other orientation is its own inverse


def get_ignored_orientation(path: Path) -> int:
    """Return the EXIF orientation (1 to 8) that maps Slicer's grid to leanseg's. It is 1 if the grids are equal."""
    file_format = detect_format(path) if path.is_file() else None
    if file_format == "tiff":
        import tifffile

        with tifffile.TiffFile(path) as tiff:
            return _ORIENTATION_AFTER_TIFF_FLIPS.get(tiff.pages.first.tags.valueof("Orientation"), 1)
    if file_format == "pillow":
        with open_decompressed(path) as stream, Image.open(stream) as image:
            orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        return orientation if orientation in range(1, 9) else 1
    return 1


def convert_to_viewer_grid(array: np.ndarray, orientation: int) -> np.ndarray:
    """Return a view of ``array`` on Slicer's grid.

    Args:
        array: ``(..., rows, columns)`` on leanseg's grid.
        orientation: the result of :func:`get_ignored_orientation`.
    """
    return convert_from_viewer_grid(array, _INVERSE_ORIENTATION.get(orientation, orientation))


def convert_from_viewer_grid(array: np.ndarray, orientation: int) -> np.ndarray:
    """Return a view of ``array`` on leanseg's grid. This is the inverse of :func:`convert_to_viewer_grid`."""
    return np.moveaxis(apply_orientation_tag(np.moveaxis(array, (-2, -1), (0, 1)), orientation), (0, 1), (-2, -1))
