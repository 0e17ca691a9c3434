import numpy as np
import pydicom
import pytest

from leanseg.errors import InputError
from leanseg.io import read_image, read_label, read_structures
from leanseg.io.dicom_seg import write_dicom_seg
from tests.helpers import make_oblique_affine, reorient_array, save_series, save_volume
from tests.io.dicom_files import edit_tags, save_2d_dicom

SHAPE = (6, 7, 9)  # a frame is not a whole number of bytes
LIVER = np.pad(np.random.default_rng(0).random((3, 5, 6)) < 0.7, ((1, 2), (1, 1), (2, 1)))
MASKS = {"liver": LIVER, "tumor": LIVER & (np.arange(9) < 5), "spleen": np.zeros(SHAPE, bool)}


@pytest.fixture(scope="module")
def scan(tmp_path_factory):
    directory = tmp_path_factory.mktemp("series")
    save_series(directory, np.zeros(SHAPE[::-1]))
    return read_image(directory)


@pytest.fixture
def seg_path(tmp_path, scan):
    write_dicom_seg(MASKS, scan, tmp_path / "seg.dcm")
    return tmp_path / "seg.dcm"


def save_frames(path, dataset, frames):
    dataset.Rows, dataset.Columns = frames.shape[1:]
    dataset.PixelData = pydicom.pixels.pack_bits(frames.ravel()) if dataset.BitsAllocated == 1 else frames.tobytes()
    dataset.save_as(path)


def assert_has_masks(path, scan):
    np.testing.assert_equal(dict(read_structures(path, scan)), MASKS)


@pytest.mark.parametrize(
    ("name", "series", "expected_masks"),
    [
        ("liver", "ct-3slice", {"Liver": ("liver_seg", 1)}),
        ("sparse-labelmap-noppv", "24x38x3/image", {"Liver": ("sparse_labelmap_noppv_seg", 1)}),
        ("sparse-labelmap-ppv5", "24x38x3/image", {"Liver": ("sparse_labelmap_ppv5_seg", 1)}),
        (
            "partial_overlaps",
            "ct-3slice",
            {
                "GREEN": ("partial_overlaps-1", 1),
                "ORANGE": ("partial_overlaps-2", 2),
                "PURPLE": ("partial_overlaps-3", 3),
                "LIGHT_BLUE": ("partial_overlaps-1", 4),
                "DARK_BLUE": ("partial_overlaps-1", 5),
            },
        ),
    ],
)
def test_seg_equals_the_nrrd_files_of_dcmqi(public_data_directory, name, series, expected_masks):
    root = public_data_directory / "dicom_labels/seg"
    image = read_image(root / series)
    structures = read_structures(root / f"{name}.dcm", image)
    assert list(structures) == list(expected_masks)
    for segment, (file_name, value) in expected_masks.items():
        assert np.array_equal(structures[segment], read_label(root / f"{file_name}.nrrd", image).data[0] == value)


def test_overlapping_and_empty_segments_read_back_with_their_codes(seg_path, scan):
    assert_has_masks(seg_path, scan)
    segments = pydicom.dcmread(seg_path).SegmentSequence
    assert [item.SegmentedPropertyTypeCodeSequence[0].CodeMeaning for item in segments] == [
        "Liver",
        "Neoplasm",
        "Spleen",
    ]


def test_frames_are_placed_on_a_reoriented_nifti(tmp_path, seg_path, scan):
    image = read_image(save_volume(tmp_path / "a.nii", *reorient_array(LIVER.T.astype("u1"), scan.affine)))
    np.testing.assert_array_equal(read_structures(seg_path, image)["liver"], image.data[0])


def test_seg_of_a_radiograph(tmp_path, scan):
    image = read_image(save_2d_dicom(tmp_path / "image.dcm", np.ones(SHAPE[1:], np.uint16)))
    write_dicom_seg({"liver": LIVER & (np.arange(6) == 1)[:, None, None]}, scan, tmp_path / "seg.dcm")
    np.testing.assert_array_equal(read_structures(tmp_path / "seg.dcm", image)["liver"], LIVER[1:2])


def test_frames_may_be_shuffled_cropped_flipped_and_transposed(seg_path, scan):
    dataset = pydicom.dcmread(seg_path)
    order = np.random.default_rng(0).permutation(dataset.NumberOfFrames).tolist()
    frames = dataset.pixel_array[order, 5:0:-1, 2:8].transpose(0, 2, 1)
    dataset.PerFrameFunctionalGroupsSequence = [dataset.PerFrameFunctionalGroupsSequence[index] for index in order]
    shared = dataset.SharedFunctionalGroupsSequence[0]
    along_row, along_column = np.reshape(shared.PlaneOrientationSequence[0].ImageOrientationPatient, (2, 3))
    shared.PlaneOrientationSequence[0].ImageOrientationPatient = [*-along_column, *along_row]
    shared.PixelMeasuresSequence[0].PixelSpacing = [0.8, 1.3]
    for groups in dataset.PerFrameFunctionalGroupsSequence:
        position = groups.PlanePositionSequence[0].ImagePositionPatient + 5 * 1.3 * along_column + 2 * 0.8 * along_row
        groups.PlanePositionSequence = [pydicom.Dataset()]
        groups.PlanePositionSequence[0].ImagePositionPatient = position.round(4).tolist()
    save_frames(seg_path, dataset, frames)
    assert_has_masks(seg_path, scan)


@pytest.mark.parametrize(("maximum", "inside", "outside"), [(255, 128, 127), (100, 60, 40), (255, 1, 0)])
def test_fractional_segment_is_thresholded_at_one_half(seg_path, scan, maximum, inside, outside):
    dataset = pydicom.dcmread(seg_path)
    frames = np.where(dataset.pixel_array, inside, outside).astype(np.uint8)
    dataset.update({"SegmentationType": "FRACTIONAL", "MaximumFractionalValue": maximum, "BitsAllocated": 8})
    save_frames(seg_path, dataset, frames)
    assert_has_masks(seg_path, scan)


def test_frames_without_positions_are_placed_by_reference(seg_path, scan):
    dataset = pydicom.dcmread(seg_path)
    for groups in dataset.PerFrameFunctionalGroupsSequence:
        del groups.PlanePositionSequence
    dataset.save_as(seg_path)
    assert_has_masks(seg_path, scan)
    dataset.PerFrameFunctionalGroupsSequence[0].DerivationImageSequence = []
    dataset.save_as(seg_path)
    with pytest.raises(InputError, match="neither a position nor a reference"):
        assert_has_masks(seg_path, scan)


@pytest.mark.parametrize(
    ("scale", "shift", "cause"),
    [
        ((1, 1, 1), (0, 0, 0.5), "other pixel centers"),
        ((1.2, 1, 1), (0, 0, 0), "other pixel centers"),
        ((1, 1, 1), (0, 0, 2), "outside the image"),
        ((1, 1, 1), (3, 0, 0), "outside the image"),
        ((1, 1, 0.5), (0, 0, 0), "2 slices thick"),
    ],
)
def test_seg_on_another_grid_is_refused_with_both_geometries(tmp_path, seg_path, scale, shift, cause):
    transform = np.diag([*scale, 1.0])
    transform[:3, 3] = shift
    image = read_image(save_volume(tmp_path / "a.nii", np.zeros((9, 7, 12)), make_oblique_affine() @ transform))
    with pytest.raises(InputError, match=rf"9 x 7 x 12 voxels.*9 x 7 pixels of 0.8 x 1.3 mm.*{cause}"):
        dict(read_structures(seg_path, image))


def test_seg_of_another_patient_on_the_same_grid_is_refused(tmp_path, seg_path):
    save_series(tmp_path / "other", np.zeros(SHAPE[::-1]), name="PHANTOM^TWO")
    with pytest.raises(InputError, match="another PatientName"):
        read_structures(seg_path, read_image(tmp_path / "other"))


@pytest.mark.parametrize(
    ("tags", "message"),
    [({"Rows": 65_535, "Columns": 65_535}, "past the limit"), ({"PixelData": None}, "missing or cut off")],
)
def test_oversized_or_truncated_seg_is_refused(seg_path, scan, tags, message):
    with pytest.raises(InputError, match=message):
        assert_has_masks(edit_tags(seg_path, **tags), scan)
