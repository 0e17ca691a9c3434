import tempfile
from pathlib import Path

import numpy as np
import pydicom
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.path import Path as PolygonPath

from leanseg.errors import InputError
from leanseg.io import read_image, read_label, read_structures
from leanseg.io.dicom_rtstruct import write_rtstruct
from tests.helpers import compute_dice, make_oblique_affine, reorient_array, save_series, save_volume
from tests.io.dicom_files import VOLUME, edit_tags, list_missing_attributes, make_item, save_multi_frame

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # pydicom warns about the malformed tags

UID_KEYWORDS = ("FrameOfReferenceUID", "StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID")
TO_LPS = np.diag([-1, -1, 1, 1])


@pytest.fixture(scope="module")
def scan(tmp_path_factory):
    directory = tmp_path_factory.mktemp("series")
    save_series(directory, np.zeros((20, 16, 5)), PatientID="A")
    return read_image(directory)


def make_rectangle(left, top, right, bottom, k=2):
    """Return the ``(i, j, k)`` corners that enclose the pixels ``[top:bottom, left:right]``."""
    return np.array([(left, top, k), (right, top, k), (right, bottom, k), (left, bottom, k)]) - (0.5, 0.5, 0)


def save_contours(path, scan, rois, **tags):
    """Save ``(name, contour type, polygons in voxel indices)`` entries without any reference to the series."""
    dataset = make_item(SOPClassUID=pydicom.uid.RTStructureSetStorage, StructureSetROISequence=[], **tags)
    dataset.ROIContourSequence, affine = [], TO_LPS @ scan.affine
    for number, (name, contour_type, polygons) in enumerate(rois, 3):
        points = [(polygon @ affine[:3, :3].T + affine[:3, 3]).round(3).ravel().tolist() for polygon in polygons]
        contours = [make_item(ContourGeometricType=contour_type, ContourData=values) for values in points]
        dataset.StructureSetROISequence.append(make_item(ROINumber=number, ROIName=name))
        dataset.ROIContourSequence.insert(0, make_item(ReferencedROINumber=number, ContourSequence=contours))
    dataset.save_as(path, implicit_vr=True)
    return path


def read_contours(directory, scan, polygons, contour_type="CLOSED_PLANAR", **tags):
    return read_structures(save_contours(directory / "RS", scan, [("a", contour_type, polygons)], **tags), scan)["a"]


@pytest.mark.parametrize("modality", ["CT", "MR_T1", "PET"])
def test_rasterizer_matches_the_ibsi_masks(public_data_directory, modality):
    root = public_data_directory / "dicom_labels/sarcoma"
    series = root / "dicom/STS_002" / modality
    for image_path in (series / "image", *root.glob(f"nifti/STS_002/{modality}_image.nii.gz")):
        image = read_image(image_path)
        expected = read_label(root / f"nifti/STS_002/{modality}_mask.nii.gz", image).data[0] > 0
        assert compute_dice(read_structures(series / "mask", image)[f"GTV_Mass_{modality}"], expected) > 0.99


@pytest.mark.parametrize("contour_type", ["CLOSED_PLANAR", "CLOSEDPLANAR_XOR"])
def test_nested_contours_are_holes_and_islands(tmp_path, scan, contour_type):
    boxes = [(5, 5, 7, 6), (1, 1, 11, 10), (3, 3, 9, 8), (13, 2, 17, 6), (15, 4, 20, 9)]
    expected = np.zeros(scan.shape, bool)
    for left, top, right, bottom in boxes:
        expected[2, top:bottom, left:right] ^= True
    expected[2, 4:6, 15:17] = contour_type == "CLOSED_PLANAR"  # where two contours only intersect
    polygons = [make_rectangle(*box, k=2.1) for box in boxes]
    np.testing.assert_array_equal(read_contours(tmp_path, scan, polygons, contour_type), expected)


def test_repeated_contour_is_not_a_hole(tmp_path, scan):
    assert read_contours(tmp_path, scan, [make_rectangle(1, 1, 5, 4)] * 2).sum() == 12


def test_contours_through_pixel_centers_include_their_boundary(tmp_path, scan):
    polygons = [np.array([(2, 2, 1), (6, 2, 1), (2, 6, 1)]), np.array([(10, 10, 3)])]
    assert read_contours(tmp_path, scan, polygons).sum((1, 2)).tolist() == [0, 15, 0, 1, 0]


def test_rois_without_closed_contours_are_omitted_and_equal_names_united(tmp_path, scan):
    square = make_rectangle(1, 1, 3, 3)
    rois = [
        ("liver", "CLOSED_PLANAR", [square]),
        ("isocenter", "POINT", [square[:1]]),
        ("wire", "OPEN_PLANAR", [square]),
        ("unused", "CLOSED_PLANAR", []),
        ("liver", "CLOSED_PLANAR", [make_rectangle(0, 0, 4, 4)]),
        ("", "CLOSED_PLANAR", [make_rectangle(1, 1, 3, 3, k=9)]),
    ]
    structures = read_structures(save_contours(tmp_path / "RS", scan, rois), scan)
    assert list(structures) == ["liver", "ROI 8"] and structures["liver"].sum() == 16


@pytest.mark.parametrize(
    ("offset", "cause"),
    [
        ((0, 0, 0.5), "between its slices"),
        ((0, 0, 3), "first or last slice"),
        ((0, 0, -3), "first or last slice"),
        ((18, 0, 0), "field of view"),
        ([(0, 0, 0), (0, 0, 1), (0, 0, 1), (0, 0, 0)], "not parallel"),
    ],
)
def test_contours_off_the_image_are_refused_with_both_geometries(tmp_path, scan, offset, cause):
    with pytest.raises(InputError, match=rf"RS: .*20 x 16 x 5 voxels.*'a', from \(.*{cause}"):
        read_contours(tmp_path, scan, [make_rectangle(1, 1, 9, 9) + offset])


def test_cited_frame_of_reference_confirms_the_image(tmp_path, scan):
    polygons = [make_rectangle(15, 0, 30, 2)]
    with pytest.raises(InputError, match="another PatientID"):
        read_contours(tmp_path, scan, polygons, PatientID="B")
    uid = pydicom.dcmread(scan.slice_files[0]).FrameOfReferenceUID
    assert read_contours(tmp_path, scan, polygons, PatientID="B", FrameOfReferenceUID=uid).sum() == 10


def test_contours_from_a_series_with_thicker_slices_are_refused(tmp_path, scan):
    uid = pydicom.dcmread(scan.slice_files[0]).FrameOfReferenceUID
    save_series(tmp_path / "thick", np.zeros((20, 16, 3)), scan.affine * [1, 1, 2, 1], FrameOfReferenceUID=uid)
    write_rtstruct({"a": np.ones((3, 16, 20), bool)}, read_image(tmp_path / "thick"), tmp_path / "RS.dcm")
    with pytest.raises(InputError, match="thicker slices"):
        read_structures(tmp_path / "RS.dcm", scan)["a"]


@pytest.mark.parametrize("is_undefined_length", [False, True])
def test_truncated_structure_set_is_refused(tmp_path, scan, is_undefined_length):
    write_rtstruct({"a": np.ones(scan.shape, bool)}, scan, path := tmp_path / "RS.dcm")
    dataset = pydicom.dcmread(path)
    for element in dataset.iterall():
        element.is_undefined_length = is_undefined_length and element.VR == "SQ"
    dataset.save_as(path)
    content = path.read_bytes()
    start, end = content.index(b"\x06\x30\x39\x00"), content.index(b"\x06\x30\x80\x00")
    for length in range(start, end - 8, 37):
        path.write_bytes(content[:length])
        with pytest.raises(InputError, match=r"RS\.dcm"):
            dict(read_structures(path, scan))


@settings(max_examples=12)
@given(
    st.integers(0, 9999),
    st.floats(0.1, 1),
    st.floats(-0.5, 0.5),
    st.sampled_from([{}, dict.fromkeys(UID_KEYWORDS), dict.fromkeys(UID_KEYWORDS, b"Anonymized.007")]),
)
def test_written_contours_read_back_exactly(seed, density, gantry_tilt, tags):
    generator = np.random.default_rng(seed)
    affine = make_oblique_affine(generator.uniform(0.3, 3, 3), generator.uniform(-180, 180, 3))
    affine[:3, 2] += gantry_tilt * affine[:3, 1]
    masks = {name: generator.random((3, 11, 9)) < density for name in ("liver", "Leber ä")}
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        for file in save_series(directory / "series", np.zeros((9, 11, 3)), affine):
            edit_tags(file, **tags)
        scan = read_image(directory / "series")
        write_rtstruct(masks, scan, directory / "RS.dcm")
        np.testing.assert_equal(dict(read_structures(directory / "RS.dcm", scan)), masks)
        dataset = pydicom.dcmread(directory / "RS.dcm")
    actual = np.zeros((3, 11, 9), int)
    for contour in dataset.ROIContourSequence[0].ContourSequence:
        points = np.c_[np.reshape(contour.ContourData, (-1, 3)), np.ones(contour.NumberOfContourPoints)]
        indices = np.linalg.solve(TO_LPS @ affine, points.T).T
        is_inside = PolygonPath(indices[:, :2]).contains_points(np.argwhere(np.ones((11, 9)))[:, ::-1])
        actual[round(indices[0, 2])] += is_inside.reshape(11, 9)
    np.testing.assert_array_equal(actual, masks["liver"])


def test_contours_are_placed_on_a_reoriented_nifti(tmp_path, scan):
    mask = np.random.default_rng(0).random(scan.shape) < 0.6
    write_rtstruct({"a": mask}, scan, tmp_path / "RS.dcm")
    image = read_image(save_volume(tmp_path / "a.nii", *reorient_array(mask.T.astype("u1"), scan.affine)))
    np.testing.assert_array_equal(read_structures(tmp_path / "RS.dcm", image)["a"], image.data[0])
    with pytest.raises(InputError, match=r"a\.nii: is not a DICOM series, so no RTSTRUCT"):
        write_rtstruct({"a": image.data[0] > 0}, image, tmp_path / "other.dcm")


def test_structure_set_has_required_attributes_references_and_codes(tmp_path, scan):
    mask = np.zeros(scan.shape, bool)
    mask[3, 2:4, 5] = True
    write_rtstruct({"kidney_left": mask, "other": mask & False}, scan, tmp_path / "RS.dcm")
    dataset, source = pydicom.dcmread(tmp_path / "RS.dcm"), pydicom.dcmread(scan.slice_files[3])
    assert not list_missing_attributes(dataset)
    for keyword in ("StudyInstanceUID", "FrameOfReferenceUID", "PatientID", "PatientName"):
        assert dataset.get(keyword) == source.get(keyword)
    (contour,) = dataset.ROIContourSequence[0].ContourSequence
    assert contour.ContourImageSequence[0].ReferencedSOPInstanceUID == source.SOPInstanceUID
    kidney, other = (item.RTROIIdentificationCodeSequence[0] for item in dataset.RTROIObservationsSequence)
    assert (kidney.CodeMeaning, other.CodeMeaning) == ("Kidney", "Tissue")
    assert kidney.SegmentedPropertyTypeModifierCodeSequence[0].CodeMeaning == "Left"


def test_contours_reference_the_frames_of_a_multi_frame_file(tmp_path):
    scan = read_image(save_multi_frame(tmp_path, "enhanced"))
    write_rtstruct({"a": VOLUME.T > 0}, scan, tmp_path / "RS.dcm")
    np.testing.assert_array_equal(read_structures(tmp_path / "RS.dcm", scan)["a"], VOLUME.T > 0)
    contour = pydicom.dcmread(tmp_path / "RS.dcm").ROIContourSequence[0].ContourSequence[0]
    assert contour.ContourImageSequence[0].ReferencedFrameNumber == 7
