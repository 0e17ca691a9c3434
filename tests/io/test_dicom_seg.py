import highdicom
import numpy as np
import pydicom
import pytest

from leanseg.io import read_image
from leanseg.io.dicom_seg import write_dicom_seg
from tests.helpers import make_oblique_affine, save_series
from tests.io.dicom_files import CORONAL, VOLUME, copy_instance, edit_tags, remove_file_meta, save_multi_frame

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # pydicom warns about the malformed tags

LABELS = np.digitize(VOLUME.T, [0, 500]) * (np.arange(7) != 2)[:, None, None]
UID_KEYWORDS = ("FrameOfReferenceUID", "StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID", "SOPClassUID")


def write_and_verify_seg(source, path):
    """Check by position that the SEG equals ``LABELS``. Return it and the source references of each slice."""
    scan = read_image(source)
    write_dicom_seg({"liver": LABELS == 1, "tumor": LABELS == 2}, scan, path)
    seg = highdicom.seg.segread(path)
    shared = seg.SharedFunctionalGroupsSequence[0]
    directions = np.reshape(shared.PlaneOrientationSequence[0].ImageOrientationPatient, (2, 3))
    lps_affine = np.diag([-1, -1, 1, 1]) @ scan.affine
    np.testing.assert_allclose(directions.T * shared.PixelMeasuresSequence[0].PixelSpacing[::-1], lps_affine[:3, :2])
    actual, references = np.zeros_like(LABELS), {}
    for pixels, groups in zip(seg.pixel_array, seg.PerFrameFunctionalGroupsSequence, strict=True):
        index = np.linalg.solve(lps_affine, [*groups.PlanePositionSequence[0].ImagePositionPatient, 1])
        k = round(index[2])
        assert index == pytest.approx((0, 0, k, 1), abs=1e-3)
        actual[k][pixels > 0] = groups.SegmentIdentificationSequence[0].ReferencedSegmentNumber
        if groups.DerivationImageSequence:
            references[k] = groups.DerivationImageSequence[0].SourceImageSequence[0]
    np.testing.assert_array_equal(actual, LABELS)
    assert seg.FrameOfReferenceUID and seg.StudyInstanceUID
    return seg, references


def test_seg_references_the_slices_of_a_tilted_series_with_extra_images(tmp_path):
    affine = make_oblique_affine()
    affine[:3, 2] += 0.4 * affine[:3, 1]
    tags = {"PatientSex": "F", "StudyDate": "20240229", "SpecificCharacterSet": "ISO_IR 100"}
    files = save_series(tmp_path / "series", VOLUME, affine, name="Müller^Ann", **tags)
    copy_instance(files[0], "a_localizer", ImageOrientationPatient=CORONAL)
    copy_instance(files[4], "a_repeat")
    seg, references = write_and_verify_seg(tmp_path / "series", tmp_path / "seg.dcm")
    sources = [pydicom.dcmread(file) for file in files]
    assert {k: item.ReferencedSOPInstanceUID for k, item in references.items()} == {
        k: source.SOPInstanceUID for k, source in enumerate(sources) if k != 2
    }
    assert set(seg.get_source_image_uids()) == {
        (source.StudyInstanceUID, source.SeriesInstanceUID, source.SOPInstanceUID) for source in sources
    }
    for keyword in ("FrameOfReferenceUID", "PatientName", "PatientSex", "StudyDate"):
        assert seg.get(keyword) == sources[0].get(keyword)


@pytest.mark.parametrize(
    ("tags", "reference_count"),
    [
        ({"FrameOfReferenceUID": None, "SOPClassUID": None, "Modality": None}, 6),
        (dict.fromkeys(UID_KEYWORDS), 0),
        (dict.fromkeys(UID_KEYWORDS, b""), 0),
        (dict.fromkeys(UID_KEYWORDS, b"Anonymized.007"), 0),
        ({"PatientSex": b"0000", "PatientBirthDate": b"00000000", "StudyDate": b"unknown", "StudyTime": b"99:"}, 6),
        ({"PatientID": b"x" * 80, "StudyID": b"a\\b", "PatientAge": b"?", "SliceThickness": b"2,9"}, 6),
    ],
)
def test_seg_is_written_for_an_anonymized_series(tmp_path, tags, reference_count):
    for file in save_series(tmp_path / "series", VOLUME):
        edit_tags(file, **tags)
    seg, references = write_and_verify_seg(tmp_path / "series", tmp_path / "seg.dcm")
    assert len(references) == reference_count
    assert not (seg.PatientSex or seg.PatientBirthDate or seg.StudyDate or seg.StudyTime)
    assert seg.get_volume(combine_segments=True).array.sum() == LABELS.sum()


def test_seg_is_written_for_a_series_without_file_meta(tmp_path):
    for file in save_series(tmp_path / "series", VOLUME):
        remove_file_meta(file)
    assert len(write_and_verify_seg(tmp_path / "series", tmp_path / "seg.dcm")[1]) == 6


@pytest.mark.parametrize("layout", ["enhanced", "detector"])
def test_seg_references_the_frames_of_a_multi_frame_file(tmp_path, layout):
    path = save_multi_frame(tmp_path, layout)
    _, references = write_and_verify_seg(path, tmp_path / "seg.dcm")
    assert {k: item.ReferencedFrameNumber for k, item in references.items()} == {k: 7 - k for k in (0, 1, 3, 4, 5, 6)}
    assert references[0].ReferencedSOPInstanceUID == pydicom.dcmread(path).SOPInstanceUID
