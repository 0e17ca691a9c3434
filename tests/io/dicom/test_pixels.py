from pathlib import Path

import imagecodecs
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from pydicom import uid
from pydicom.encaps import encapsulate

from leanseg.errors import InputError
from leanseg.io import read_image
from leanseg.io.dicom import read_dicom
from tests.helpers import save_series
from tests.io.dicom_files import VOLUME, make_item, save_2d_dicom

PYDICOM_FILES = Path(pydicom.__file__).parent / "data/test_files"


def read_row(tmp_path, stored, dtype=np.uint16, as_label=False, **tags):
    path = save_2d_dicom(tmp_path / "image.dcm", np.array([stored], dtype), **tags)
    return read_dicom([path], path, as_label=as_label).data.ravel().tolist()


def replace_pixel_data(path, syntax, stream):
    dataset = pydicom.dcmread(path)
    dataset.file_meta.TransferSyntaxUID, dataset.PixelData = syntax, encapsulate([stream])
    dataset["PixelData"].VR = "OB"
    dataset.save_as(path)


CT = {"Modality": "CT", "RescaleSlope": 1, "RescaleIntercept": -1024}
INVERTED = {"photometric_interpretation": "MONOCHROME1", "bits_stored": 12}


@pytest.mark.parametrize(
    ("stored", "tags", "expected"),
    [
        ([0xF001, 0x0FFF], {"bits_stored": 12}, [1, 4095]),
        ([0x0FFF, 0xF7FF, 0x0800], {"bits_stored": 12, "PixelRepresentation": 1}, [-1, 2047, -2048]),
        ([0x0010, 0xFFF0], {"bits_stored": 12, "HighBit": 15}, [1, 4095]),
        ([1, 4095], {"bits_stored": 12, "HighBit": 15}, [1, 4095]),
        ([0, 60001], {"RescaleSlope": 0.5, "RescaleIntercept": 1}, [1, 30001.5]),
        ([0, 95, 4095], INVERTED, [4095, 4000, 0]),
        ([0, 95], INVERTED | {"PresentationLUTShape": "INVERSE"}, [4095, 4000]),
        ([0, 95], INVERTED | {"as_label": True}, [0, 95]),
        ([24, 1074], INVERTED | CT, [-1000, 50]),
        ([-2000, 100, 1074], CT | {"dtype": np.int16, "PixelPaddingValue": -2000}, [-1000, -924, 50]),
        ([4000, 4095, 100], CT | {"PixelPaddingValue": 4095, "PixelPaddingRangeLimit": 4000}, [-1000, -1000, -924]),
        ([-2000, 24, 1074], {"Modality": "CT", "dtype": np.int16, "PixelPaddingValue": -2000}, [24, 24, 1074]),
        ([65535, 7, 90], {"PixelPaddingValue": 65535}, [7, 7, 90]),
        ([0, 95, 1095], INVERTED | {"PixelPaddingValue": 0}, [3000, 4000, 3000]),
        ([0, 255], {"PixelPaddingValue": 0, "as_label": True}, [0, 255]),
    ],
)
def test_stored_values_are_converted_to_physical_values(tmp_path, stored, tags, expected):
    assert read_row(tmp_path, stored, **tags) == expected


def test_modality_lut_is_applied_and_clamped(tmp_path):
    lut = make_item()
    lut.add_new("LUTDescriptor", "US", [3, 10, 16])
    lut.add_new("LUTData", "US", [5, 500, 50000])
    assert read_row(tmp_path, [0, 10, 11, 12, 99], ModalityLUTSequence=[lut]) == [5, 5, 500, 50000, 50000]


def test_slopes_may_differ_between_rle_slices(tmp_path):
    files = save_series(tmp_path, volume := np.tile(VOLUME, (8, 8, 1)))
    for index, file in enumerate(files):
        dataset = pydicom.dcmread(file)
        dataset.RescaleSlope = 0.5 if index == 3 else 1
        dataset.compress(uid.RLELossless, dataset.pixel_array * (2 if index == 3 else 1))
        dataset.save_as(file)
    assert np.array_equal(read_image(tmp_path).data[0], volume.T)
    files[2].write_bytes(files[2].read_bytes()[:-30])
    with pytest.raises(InputError, match=f"{files[2].name}: damaged"), pytest.warns(UserWarning, match="End of file"):
        read_image(tmp_path)


@pytest.mark.parametrize(("compressor", "syntax"), [("JPEG", uid.JPEGLosslessSV1), ("JPEG2000", uid.JPEG2000Lossless)])
def test_signed_pixels_compressed_by_gdcm_are_exact(tmp_path, compressor, syntax):
    pixels = np.tile(VOLUME[..., 0], (8, 8)).astype(np.int16)
    writer = sitk.ImageFileWriter()
    writer.SetImageIO("GDCMImageIO")
    writer.SetCompressor(compressor)
    writer.UseCompressionOn()
    writer.SetFileName(str(path := tmp_path / "image.dcm"))
    writer.Execute(sitk.GetImageFromArray(pixels))
    assert pydicom.dcmread(path).file_meta.TransferSyntaxUID == syntax
    assert np.array_equal(read_image(path).data[0, 0], pixels)


@pytest.mark.parametrize("variant", ["RLE", "bigendian", "implicit", "jp2klossless", "jpeg_ls_lossless"])
def test_lossless_transfer_syntaxes_equal_the_uncompressed_file(variant):
    expected = pydicom.dcmread(PYDICOM_FILES / "MR_small.dcm").pixel_array
    assert np.array_equal(read_image(PYDICOM_FILES / f"MR_small_{variant}.dcm").data[0, 0], expected)


@pytest.mark.parametrize(
    "name",
    [
        *("examples_palette", "examples_jpeg2k", "SC_ybr_full_422_uncompressed", "SC_rgb_dcmtk_+eb+cy+np"),
        *("SC_rgb_dcmtk_+eb+cr", "SC_jpeg_no_color_transform", "ExplVR_BigEnd", "JPGExtended", "image_dfl"),
    ],
)
def test_color_and_compressed_files_match_gdcm(name):
    path = PYDICOM_FILES / f"{name}.dcm"
    expected = sitk.GetArrayFromImage(sitk.ReadImage(str(path))).squeeze()
    np.testing.assert_allclose(np.moveaxis(read_image(path).data, 0, -1).squeeze(), expected, atol=1)


def test_incomplete_jpeg_and_video_are_refused(tmp_path):
    pixels = np.tile(VOLUME[..., 0], (8, 8)).astype(np.uint8)
    path = save_2d_dicom(tmp_path / "image.dcm", pixels)
    replace_pixel_data(path, uid.JPEGBaseline8Bit, bytes(imagecodecs.jpeg8_encode(pixels))[:-200])
    with pytest.raises(InputError, match="cut off"):
        read_image(path)
    replace_pixel_data(path, uid.MPEG2MPML, b"video")
    with pytest.raises(InputError, match=r"no decoder .*MPEG2"):
        read_image(path)
