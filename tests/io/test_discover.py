import zipfile

import numpy as np
import pytest

from leanseg.data.discovery.find import find_cases, find_inputs
from leanseg.errors import InputError
from leanseg.io import find_scans, get_case_name, read_image
from tests.helpers import save_series, save_volume
from tests.io.dicom_files import VOLUME, assert_equals_volume, save_2d_dicom


def find_names(directory):
    return {scan.name for scan in find_scans(directory)}


@pytest.mark.parametrize(
    "suffix", [".mgz", ".mnc", ".par", ".SVS", ".czi", ".heic", ".avi", ".npy", ".h5", ".nii.zip", ".img", ".raw"]
)
def test_unsupported_scan_is_listed_and_refused(tmp_path, suffix):
    (path := tmp_path / f"case.1{suffix}").write_bytes(bytes(500))
    assert find_scans(tmp_path) == [path] and get_case_name(path) == "case.1"
    with pytest.raises(InputError, match=path.name):
        read_image(path)


def test_data_files_tables_and_notes_are_not_scans(tmp_path):
    headers = {"a.hdr", "b.PAR", "c.mhd", "d.nhdr", "e.hdr.gz"}
    data_files = {"a.img", "a.mat", "b.REC", "voxels.zraw", "d.raw.gz", "e.img.gz"}
    for name in headers | data_files | {"a.json", "a.bval", "cases.csv", "notes.txt", "LICENSE", "report.html"}:
        (tmp_path / name).write_text("text")
    np.array([8, 5, 10, 0] * 50, "<u2").tofile(tmp_path / "a.img")  # starts like a DICOM element
    assert find_names(tmp_path) == headers


def test_scans_are_recognized_by_content(tmp_path):
    save_volume(tmp_path / "a.nii.gz", VOLUME.astype(np.int16)).rename(tmp_path / "a.nii.gz.1")
    for name, member in (("study.zip", "series/1.dcm"), ("notes.zip", "notes.txt")):
        with zipfile.ZipFile(tmp_path / name, "w") as archive:
            archive.writestr(member, "content")
    for file in save_series(tmp_path / "series", VOLUME):
        file.rename(file.with_suffix(".img"))
    assert find_names(tmp_path) == {"a.nii.gz.1", "study.zip", "series"}


def test_2d_dicom_images_beside_a_series_are_separate_scans(tmp_path):
    save_series(tmp_path, VOLUME)
    radiograph = save_2d_dicom(tmp_path / "chest.dcm", np.eye(4, dtype=np.uint16))
    assert find_scans(tmp_path) == [tmp_path, radiograph]
    assert_equals_volume(read_image(tmp_path))
    assert read_image(radiograph).is_2d


def test_damaged_file_does_not_hide_other_images(tmp_path):
    content = save_2d_dicom(tmp_path / "b.dcm", np.eye(4, dtype=np.uint16)).read_bytes()
    (tmp_path / "a.dcm").write_bytes(content[:200])
    (tmp_path / "c.dcm").symlink_to(tmp_path / "missing")
    assert find_names(tmp_path) == {"a.dcm", "b.dcm", "c.dcm"}


def test_angiograms_with_a_position_are_separate_2d_scans(tmp_path):
    tags = {"Modality": "XA", "SOPClassUID": "1.2.840.10008.5.1.4.1.1.12.1"}
    files = [save_series(tmp_path / "angiograms", VOLUME[..., [k]], prefix=f"p{k}_", **tags)[0] for k in range(3)]
    assert find_scans(tmp_path) == files and all(read_image(file).is_2d for file in files)
    save_series(tmp_path / "reconstruction", VOLUME, **tags)
    assert find_scans(tmp_path) == [*files, tmp_path / "reconstruction"]
    save_series(tmp_path / "angiograms", VOLUME)
    for name in ("angiograms", "reconstruction"):
        np.testing.assert_array_equal(read_image(tmp_path / name).data[0], VOLUME.T)


def test_short_notes_and_patient_lists_are_not_scans(tmp_path):
    save_series(tmp_path, VOLUME)
    notes = {"checksum.md5": "abc", "notes_2024": "ok", "README": "P3 moved", "patients.tsv": "P1\t54\t1\nP2\t60\t0\n"}
    for name, text in notes.items():
        (tmp_path / name).write_text(text)
    assert find_scans(tmp_path) == [tmp_path]
    np.testing.assert_array_equal(read_image(tmp_path).data[0], VOLUME.T)


def test_unsupported_files_block_a_dataset_only_as_part_of_a_case(tmp_path, caplog):
    for directory in ("images", "labels"):
        save_volume(tmp_path / directory / "a.nii", (VOLUME > 0).astype("u1"))
    extra_names = ["images/a.npy", "images/mean.h5", "images/a.vtk", "labels/weights.mat", "labels/a_seg.npz"]
    for name in extra_names:
        (tmp_path / name).write_bytes(bytes(200))
    with caplog.at_level("INFO", "leanseg"):
        cases = find_cases(tmp_path)
    assert (len(cases), cases.errors, cases.training[0].label) == (1, [], tmp_path / "labels/a.nii")
    assert all(str(tmp_path / name) in caplog.text for name in extra_names)
    (tmp_path / "labels/a.nii").unlink()
    assert find_cases(tmp_path).training[0].label == tmp_path / "labels/a_seg.npz"


def test_directories_of_labeled_or_masked_scans_are_inputs(tmp_path):
    names = ["images", "labelled_scans", "masked", "labelsTr", "masks"]
    files = [save_volume(tmp_path / name / "a.nii", VOLUME.astype(np.int16)) for name in names]
    assert [case.image[0] for case in find_inputs(tmp_path)] == files[:3]
