from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from leanseg.data import Case
from leanseg.data.discovery.patients import group_by_patient


def make_cases(names, patients=None):
    paths = [Path(f"/data/study7/{name}.nii.gz") for name in names]
    return [
        Case((path,), patient=patient) for path, patient in zip(paths, patients or [None] * len(paths), strict=True)
    ]


def get_indices(*arguments):
    return [group.index for group in group_by_patient(*arguments)]


@pytest.mark.parametrize(
    "expected",
    [
        "patient001_frame01 patient001_frame12 | patient002_frame01",
        "patient001_frame01 patient001_frame12",
        "ED_patient1 ES_patient1 | ED_patient2",
        "sub-01_ses-1_T1w sub-01_ses-2_T1w | sub-02_ses-1_T1w",
        "sub-ab_ses-1 sub-ab_ses-2 | sub-cd_ses-1",
        "Image_01L Image_01R | Image_02L Image_02R",
        "nj_103_1_LCA nj_103_2_RCA | nj_31_LCA",
        "BraTS-GLI-00002-000 BraTS-GLI-00002-001 | BraTS-GLI-00003-000",
        "TCGA_CS_4941_19960909_1 TCGA_CS_4941_19960909_2 | TCGA_CS_4942_19970222_1",
        "P01S01 P01S02 | P02S01",
        "T1_001 T2_001 | T1_002",
        "smith_left smith_right | jones_left",
        "smith_visit1 smith_visit2 | jones_visit1",
        "ann_1 ann_2 | bob_1 bob_2 | carl_1",
        "images/ann/scan1 images/ann/scan2 | images/bob/scan1",
        "train/images/ID7_a test/images/ID7_b | train/images/ID8_a",
        "case_001 | case_002 | case_010",
        "case_2020_001 | case_2020_002",
        "1 | 2 | 10 | 11",
        "ann | bob | carl",
        "img1 | img2",
        "slice_0000 | slice_0001",
        "BraTS20_Training_001 | BraTS20_Training_002",
        "train_1 | train_2 | testA_1 | testB_1",
        "imagesTr/liver_1 | imagesTr/liver_2 | imagesTs/liver_3",
        "site1/patient1 | site1/patient2 | site2/patient3",
        "2020-01-05 | 2020-03-01 | 2021-01-05",
        "1.2.840.5.1 | 1.2.840.5.2 | 1.3.6.1.4",
    ],
)
def test_paths_are_grouped_by_stem_but_do_not_identify_patients(expected):
    groups = [group.split() for group in expected.split("|")]
    cases = make_cases([name for group in groups for name in group])
    assert get_indices(cases) == [index for index, group in enumerate(groups) for _ in group]
    assert not any(group.is_known for group in group_by_patient(cases))


def test_declared_patients_override_stems_and_dicom_ids():
    cases = make_cases(["p1_a", "p1_b", "p2_a", "p2_b"], ["x", "y", "z", None])
    groups = group_by_patient(cases, ["7", "7", "8", None])
    assert [(group.name, group.is_known) for group in groups] == [("x", True), ("y", True), ("z", False), ("z", False)]


def test_dicom_ids_identify_patients_and_never_become_names():
    groups = group_by_patient(make_cases("abc"), ["MRN1", "MRN2", "MRN1"])
    assert [(group.name, group.is_known) for group in groups] == [("a", True), ("b", True), ("a", True)]


@pytest.mark.parametrize(
    "dicom_ids", [["4711"] * 3, ["Anonymous", "ANONYMOUS", "5"], ["000", "000", "5"], ["", "", "5"]]
)
def test_placeholder_dicom_ids_are_ignored(dicom_ids):
    groups = group_by_patient(make_cases("abc"), dicom_ids)
    assert [group.index for group in groups] == [0, 1, 2] and not groups[0].is_known


@given(
    st.sampled_from(["patient{:03}_frame{:02}", "{}_{}", "id{}/scan{}", "liver-{}-{}", "s{1}_subject{0}"]),
    st.lists(st.tuples(st.integers(1, 30), st.integers(1, 4)), unique=True),
)
def test_groups_equal_the_patient_numbers_of_a_naming_scheme(template, scans):
    scans = [*scans, (31, 1), (32, 2)]
    indices = get_indices(make_cases([template.format(*scan) for scan in scans]))
    patients = [patient for patient, _ in scans]
    assert len(set(indices)) == len(set(patients)) == len(set(zip(indices, patients, strict=True)))
