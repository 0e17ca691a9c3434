import shutil

import highdicom
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from hypothesis import given, settings
from hypothesis import strategies as st
from pydicom import examples, uid

from leanseg.errors import InputError
from leanseg.io import find_scans, read_image, read_label
from leanseg.io.dicom import read_dicom
from leanseg.io.dicom.header import parse_numbers
from tests.helpers import make_oblique_affine, save_series
from tests.io.dicom_files import (
    CORONAL,
    VOLUME,
    assert_equals_volume,
    copy_instance,
    edit_tags,
    remove_file_meta,
    save_multi_frame,
)

DERIVED = ["DERIVED", "SECONDARY"]


def test_series_with_shuffled_names_matches_itk(tmp_path):
    files = save_series(tmp_path, VOLUME)
    scan = read_image(tmp_path)
    assert_equals_volume(scan)
    expected = sitk.ReadImage([str(file) for file in files])
    assert np.array_equal(sitk.GetArrayFromImage(expected), scan.data[0])
    assert expected.TransformIndexToPhysicalPoint([5, 2, 3]) == pytest.approx(
        (scan.affine @ (5, 2, 3, 1))[:3] * (-1, -1, 1), abs=1e-3
    )


@pytest.mark.parametrize(("value", "expected"), [("P 17", "P 17"), ("", None)])
def test_patient_id_is_read(tmp_path, value, expected):
    save_series(tmp_path, VOLUME, PatientID=value)
    assert read_image(tmp_path).patient_id == expected


def test_other_files_of_a_pacs_export_are_ignored(tmp_path):
    files = save_series(tmp_path, VOLUME)
    shutil.copy(files[2], tmp_path / "copy (1).dcm")
    examples.rt_plan.save_as(tmp_path / "plan.dcm")
    examples.rt_dose.save_as(tmp_path / "dose.dcm")
    for name in ("README.txt", "._s1.dcm", ".DS_Store"):
        (tmp_path / name).write_text("not a scan")
    assert find_scans(tmp_path) == [tmp_path]
    assert_equals_volume(scan := read_image(tmp_path))
    assert scan.slice_files == tuple(files)


@pytest.mark.parametrize(
    "tags",
    [
        {},  # a repeated slice
        {"ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"], "RescaleIntercept": 0},
        {"ImageOrientationPatient": CORONAL},
        {"PixelSpacing": [3, 3]},
        {"ImageType": DERIVED, "RescaleIntercept": 0},  # a projection at the position of a slice
        {"ImageType": DERIVED, "ImagePositionPatient": [0, 0, 900]},
        {"ImageType": DERIVED, "PixelSpacing": None},
        {"ImageType": DERIVED, "ImagePositionPatient": None},  # a screenshot
    ],
)
def test_extra_image_in_a_series_is_ignored(tmp_path, tags):
    copy_instance(save_series(tmp_path, VOLUME)[3], "extra", **tags)
    assert find_scans(tmp_path) == [tmp_path]
    assert_equals_volume(read_image(tmp_path))


def test_derived_slices_that_complete_the_volume_are_kept(tmp_path):
    files = save_series(tmp_path, VOLUME)
    for k in (0, 1, 4):
        edit_tags(files[k], ImageType=DERIVED)
    assert_equals_volume(read_image(tmp_path))


def test_second_stack_is_ignored_only_if_it_is_derived(tmp_path):
    save_series(tmp_path, VOLUME, SeriesInstanceUID="1.2")
    files = save_series(tmp_path, np.tile(VOLUME, 2), np.eye(4), prefix="t", SeriesInstanceUID="1.2")
    with pytest.raises(InputError, match="differ in orientation"):
        read_image(tmp_path)
    for file in files:
        edit_tags(file, ImageType=DERIVED)
    assert_equals_volume(read_image(tmp_path))


@pytest.mark.parametrize("shares_uid", [False, True])
def test_two_phases_in_one_series_are_refused(tmp_path, shares_uid):
    for file in save_series(tmp_path, VOLUME):
        copy = copy_instance(file, f"late_{file.name}", RescaleIntercept=-1900)
        if shares_uid:
            edit_tags(copy, SOPInstanceUID=pydicom.dcmread(file).SOPInstanceUID)
    with pytest.raises(InputError, match="same position"):
        read_image(tmp_path)


def test_several_series_are_listed_and_one_can_be_selected(tmp_path):
    save_series(tmp_path, VOLUME, number=4)
    edit_tags(save_series(tmp_path, VOLUME[..., :3], number=2, prefix="t")[0], PixelSpacing=b"unknown")
    with pytest.raises(InputError, match=r"2 DICOM series: series=4 .*7 files.*series=2 .*3 files.*series=4$"):
        read_image(tmp_path)
    assert_equals_volume(read_image(tmp_path / "series=4"))


def test_anonymized_series_without_file_meta_is_read(tmp_path):
    for file in save_series(tmp_path, VOLUME):
        remove_file_meta(edit_tags(file, SeriesInstanceUID=uid.generate_uid(), SOPInstanceUID=None, Modality=None))
    assert_equals_volume(scan := read_image(tmp_path))
    assert scan.modality == "CT"


@pytest.mark.parametrize("slice_count", [4, 7])
def test_missing_slice_is_located(tmp_path, slice_count):
    files = save_series(tmp_path, VOLUME[..., :slice_count])
    files[1].unlink()
    with pytest.raises(InputError, match=rf"{files[0].name} and {files[2].name} are 5\.8 mm apart .* 2\.9 mm"):
        read_image(tmp_path)


@pytest.mark.parametrize("byte_count", [-10, 400, 140, 0])
def test_truncated_end_slice_is_named(tmp_path, byte_count):
    files = save_series(tmp_path, VOLUME)
    files[-1].write_bytes(files[-1].read_bytes()[:byte_count])
    with pytest.raises(InputError, match=f"{files[-1].name}: damaged"):
        read_image(tmp_path)


@pytest.mark.parametrize(
    ("tags", "message"),
    [
        ({"PixelSpacing": b"1,5"}, "PixelSpacing is '1,5'"),
        ({"PixelSpacing": [0, 0]}, "PixelSpacing"),
        ({"PixelSpacing": None}, "PixelSpacing is missing"),
        ({"PixelSpacing": [2, 2]}, "differ in orientation, pixel spacing"),
        ({"ImagePositionPatient": None}, "ImagePositionPatient is missing"),
        ({"ImagePositionPatient": b"1\\nan\\2"}, "ImagePositionPatient"),
        ({"ImageOrientationPatient": [0] * 6}, "ImageOrientationPatient"),
        ({"RescaleIntercept": b"-1,024"}, "RescaleIntercept"),
        ({"RescaleIntercept": None}, "RescaleIntercept is missing"),
        ({"NumberOfFrames": b"1A"}, "NumberOfFrames"),
        ({"Rows": 65535, "Columns": 65535}, "limit"),
        ({"ImageType": ["ORIGINAL", "PRIMARY", "M", "MOSAIC"]}, "mosaic"),
    ],
)
def test_invalid_end_slice_is_refused_with_file_and_cause(tmp_path, tags, message):
    file = edit_tags(save_series(tmp_path, VOLUME)[-1], **tags)
    assert find_scans(tmp_path) == [tmp_path]
    with pytest.raises(InputError, match=f"{file.name}.*{message}"):
        read_image(tmp_path)


def test_decimal_commas_are_read(tmp_path):
    for file in save_series(tmp_path, VOLUME):
        dataset = pydicom.dcmread(file)
        keywords = ("PixelSpacing", "ImagePositionPatient", "ImageOrientationPatient", "RescaleIntercept")
        edit_tags(file, **{keyword: dataset.get_item(keyword).value.replace(b".", b",") for keyword in keywords})
    assert_equals_volume(read_image(tmp_path))


@settings(max_examples=50, derandomize=True, deadline=None)
@given(
    st.lists(st.floats(-1e4, 1e4), min_size=1, max_size=6),
    st.sampled_from([(".", "\\"), (",", "\\"), (".", ","), (",", "/"), (".", " ")]),
)
def test_numbers_are_parsed_with_any_unambiguous_separators(values, separators):
    decimal_mark, delimiter = separators
    text = delimiter.join(f"{value:.4f}".replace(".", decimal_mark) for value in values)
    assert parse_numbers(text, len(values)) == pytest.approx(values, abs=1e-4)


@pytest.mark.filterwarnings("ignore")
def test_corrupted_bytes_raise_only_input_errors(tmp_path):
    path = save_multi_frame(tmp_path, "enhanced")
    shutil.rmtree(tmp_path / "slices")
    content, rng, error_count = np.fromfile(path, np.uint8), np.random.default_rng(0), 0
    for _ in range(60):
        corrupted = content.copy()
        corrupted[rng.integers(132, len(content), 3)] = rng.integers(0, 256, 3)
        corrupted.tofile(path)
        assert find_scans(tmp_path) in ([tmp_path], [path])
        try:
            read_dicom([path], path)
        except InputError as error:
            assert path.name in str(error)
            error_count += 1
    assert error_count > 10


def test_gantry_tilt_gives_a_sheared_affine(tmp_path):
    sheared = make_oblique_affine()
    sheared[:3, 2] += 0.4 * sheared[:3, 1]
    save_series(tmp_path, VOLUME, sheared)
    assert_equals_volume(read_image(tmp_path), sheared)


def test_single_slice_is_a_2d_image_without_its_thickness(tmp_path):
    (file,) = save_series(tmp_path, VOLUME[..., :1])
    assert read_image(file).is_2d
    np.testing.assert_array_equal(read_image(tmp_path).data[0], VOLUME[..., :1].T)
    assert read_image(edit_tags(file, SliceThickness=4)).spacing == pytest.approx((4, 1.3, 0.8))


@pytest.mark.parametrize(
    "layout", ["enhanced", "detector", "GridFrameOffsetVector", "SliceLocationVector", "SpacingBetweenSlices"]
)
def test_multi_frame_file_equals_its_series(tmp_path, layout):
    assert_equals_volume(read_image(save_multi_frame(tmp_path, layout)))


@pytest.mark.parametrize(
    ("tags", "message"),
    [
        ({"SpacingBetweenSlices": None, "SliceThickness": 3}, "no positions"),
        ({"FrameTime": 40}, "no positions"),
        ({"ImageType": ["ORIGINAL", "PRIMARY", "TOMO", "EMISSION"]}, "no positions"),
        ({"SliceVector": [1, 2, 3, 4, 1, 2, 3]}, "same position"),
        ({"DetectorInformationSequence": None}, "without ImagePositionPatient"),
    ],
)
def test_frames_that_are_not_one_volume_are_refused(tmp_path, tags, message):
    with pytest.raises(InputError, match=message):
        read_image(save_multi_frame(tmp_path, "detector", **tags))


@pytest.mark.filterwarnings("ignore")
def test_real_series_and_its_legacy_conversion(public_data_directory, tmp_path):
    directory = public_data_directory / "liver_ct_hu/dicom/CT/3"
    scan = read_image(directory / "DICOM_anon")
    assert scan.shape == (6, 512, 512) and scan.spacing[0] == pytest.approx(2)
    assert 80 < np.median(scan.data[read_label(directory / "Ground", scan).data > 0]) < 180

    slices = [pydicom.dcmread(file) for file in scan.slice_files]
    converted = highdicom.legacy.LegacyConvertedEnhancedCTImage(slices, highdicom.UID(), 1, highdicom.UID(), 1)
    converted.save_as(tmp_path / "converted.dcm")
    actual = read_image(tmp_path / "converted.dcm")
    assert np.array_equal(actual.data, scan.data) and np.allclose(actual.affine, scan.affine)


def test_real_ambiguous_directories_are_refused(public_data_directory):
    with pytest.raises(InputError, match="steps are uneven"):
        read_image(public_data_directory / "formats_3d/dicom_gantry_tilt")
    with pytest.raises(InputError, match="2 DICOM series") as error:
        read_image(public_data_directory / "formats_3d/dicom_two_series")
    assert read_image(str(error.value).split()[-1]).shape == (5, 16, 16)
