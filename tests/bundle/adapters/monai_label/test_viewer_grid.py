"""The viewer's grid, compared with ITK's readers."""

import numpy as np
import pytest
import SimpleITK as sitk
from PIL import ExifTags, Image

from leanseg.bundle.adapters.monai_label.viewer_grid import (
    convert_from_viewer_grid,
    convert_to_viewer_grid,
    get_ignored_orientation,
)
from leanseg.io import read_image
from tests.helpers import save_2d_image


@pytest.mark.parametrize("suffix", [".JPG", ".png", ".tiff"])
@pytest.mark.parametrize("exif_orientation", range(1, 9))
def test_viewer_grid_equals_the_grid_that_itk_reads(suffix, exif_orientation, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = exif_orientation
    pixels = np.kron(40 * np.arange(6).reshape(2, 3), np.ones((8, 8))).astype(np.uint8)
    path = save_2d_image(tmp_path / f"image{suffix}", pixels, exif=exif)
    upright, orientation = read_image(path).data[0, 0], get_ignored_orientation(path)
    expected = np.atleast_3d(sitk.GetArrayFromImage(sitk.ReadImage(path)))[..., 0]  # ITK reads a flipped TIFF as RGBA
    np.testing.assert_array_equal(convert_to_viewer_grid(upright, orientation), expected)
    np.testing.assert_array_equal(convert_from_viewer_grid(expected, orientation), upright)
