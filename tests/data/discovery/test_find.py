import json

import numpy as np
import pytest

from leanseg.data import Case, find_cases
from leanseg.data.discovery.cases import get_output_names
from leanseg.data.discovery.directories import group_channels
from leanseg.data.planning.fingerprint import analyze_dataset
from leanseg.errors import InputError
from tests.helpers import save_2d_image, save_json, save_series


def create_empty_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


def get_name_pairs(cases):
    return [(case.name, case.label and case.label.name) for case in cases]


def test_pairing_is_by_name_and_images_without_a_label_are_unlabeled(tmp_path):
    create_empty_files(
        tmp_path, "Images/a.1.2.nii.gz", "Images/a.1.3.nii.gz", "Images/B_img.NRRD", "Images/c10.png", "Images/c2.jpg"
    )
    create_empty_files(tmp_path, "labels/a.1.3_seg.nii", "labels/b.seg.nrrd", "labels/c2_mask.png")
    create_empty_files(
        tmp_path, "Images/._c2.jpg", "labels/.DS_Store", "Images/Thumbs.db", "Images/__MACOSX/d.png", "labels/notes.txt"
    )
    cases = find_cases(tmp_path)
    assert sorted(get_name_pairs(cases.training)) == [
        ("B_img", "b.seg.nrrd"),
        ("a.1.3", "a.1.3_seg.nii"),
        ("c2", "c2_mask.png"),
    ]
    assert get_name_pairs(cases.unlabeled) == [("a.1.2", None), ("c10", None)] and not cases.errors


def test_ambiguous_and_orphaned_files_are_errors(tmp_path):
    create_empty_files(
        tmp_path, "images/a.png", "images/a.jpg", "images/b.png", "labels/b.png", "labels/b_gt.png", "labels/z.png"
    )
    errors = "\n".join(find_cases(tmp_path).errors)
    assert "same case name" in errors and "both label one image" in errors and "z.png" in errors


def test_nnunet_directories(tmp_path):
    create_empty_files(
        tmp_path,
        *(
            f"images{part}/{case}_000{c}.nii.gz"
            for part, case in (("Tr", "x_1"), ("Tr", "x_2"), ("Ts", "y"))
            for c in "01"
        ),
    )
    create_empty_files(tmp_path, "labelsTr/x_1.nii.gz")
    save_json(
        tmp_path / "dataset.json",
        {"channel_names": {"0": "T1"}, "labels": {"background": 0, "core": 2}, "numTraining": 1},
    )
    cases = find_cases(tmp_path)
    assert [get_name_pairs(group) for group in (cases.training, cases.unlabeled, cases.test)] == [
        [("x_1", "x_1.nii.gz")],
        [("x_2", None)],
        [("y", None)],
    ]
    assert len(cases.training[0].image) == 2 and cases.classes.code_to_index == {0: 0, 2: 1}


def test_numbered_cases_are_not_channels(tmp_path):
    create_empty_files(tmp_path, "images/case_0000.png", "images/case_0001.png", "labels/case_0001.png")
    assert get_name_pairs(find_cases(tmp_path).training) == [("case_0001", "case_0001.png")]


def test_split_directories_and_a_source(tmp_path):
    create_empty_files(
        tmp_path,
        *(
            f"{split}/{kind}/{split}.png"
            for split in ("train", "val", "test", "source")
            for kind in ("images", "masks")
        ),
    )
    assert find_cases(tmp_path).describe_counts() == "1 training, 1 validation, 1 test, 1 source"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_datalist_saved_on_windows_or_by_hand(tmp_path, encoding):
    content = {
        "Labels": {" 0": "Background", "1": "Leber\xa0ä\n"},
        "Training": [
            {"Image": ".\\images\\a.nii ", "LABEL": "labels\\a.nii", "Patient": 7},
            {"image": "images/b.nii", "label": ""},
        ],
        "unlabelled": ["images\\c.nii"],
        "instances": "False",
        "reference": "free text",
    }
    (tmp_path / "list.json").write_text(json.dumps(content, ensure_ascii=False, indent=1), encoding, newline="\r\n")
    cases = find_cases(tmp_path / "list.json")
    assert cases.training == [Case((tmp_path / "images/a.nii",), tmp_path / "labels/a.nii", patient="7")]
    assert len(cases.unlabeled) == 2 and cases.classes.names[1] == "Leber ä" and not cases.classes.instances


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"training": [],}', "not valid JSON.*line 1"),
        (r'{"training": ["C:\data\a.nii"]}', "Write / or"),
        (r'{"training": ["images\train.nii"]}', "control character"),
        ('{"trainig": []}', "Did you mean 'training'"),
        ('{"training": [{"image": "a", "lable": "b"}]}', "training case 1.*Did you mean 'label'"),
        ('{"training": ["a"], "training": ["b"]}', "given twice"),
        ('{"training": [{"image": "a", "segmentation": "b"}]}', "unknown key 'segmentation'"),
        ('{"training": [{"image": "a", "label": null, "y": "b.nii.gz"}]}', "unknown key 'y'"),
        ('{"test": [{"image": "a", "organs": {"liver": "b.nrrd"}}]}', "unknown key 'organs'"),
        ('{"training": [{"image": "a", "mask": "b.png"}]}', "'mask', which means a field of view"),
        ('{"validation": ["a"]}', "has no 'label'"),
        ('{"labels": {"whole": [1, 2.5]}}', "not a name with a whole-number code"),
        (json.dumps({"labels": {str(n): f"c{n}" for n in range(300)}}), "1 to 255"),
        (json.dumps({"training": ["a"] * 100_001}), "100,000"),
    ],
    ids=lambda value: value[:20],
)
def test_an_invalid_datalist_is_named_with_the_cause(tmp_path, text, cause):
    (tmp_path / "list.json").write_text(text)
    with pytest.raises(InputError, match=rf"list\.json.*{cause}"):
        raise InputError(*find_cases(tmp_path / "list.json").errors)


# Each data set as it is downloaded: files, then the expected counts and one label.
LAYOUTS = {
    "LiTS": (
        "b1/volume-1.nii b1/segmentation-1.nii b/volume-11.nii b/segmentation-11.nii test-volume-1.nii",
        "2 training, 1 test",
        "segmentation-1.nii",
    ),
    "Decathlon": (
        "imagesTr/liver_1.nii.gz imagesTr/._liver_1.nii.gz labelsTr/liver_1.nii.gz imagesTs/liver_9.nii.gz",
        "1 training, 1 test",
        "liver_1.nii.gz",
    ),
    "DRIVE": (
        "training/images/21_training.tif training/1st_manual/21_manual1.gif training/mask/21_training_mask.gif "
        "test/images/01_test.tif test/2nd_manual/01_manual2.gif test/mask/01_test_mask.gif",
        "1 training, 1 test",
        "21_manual1.gif",
    ),
    "CRAG": (
        "train/Images/train_1.png train/Annotation/train_1.png train/Overlay/train_1.png "
        "valid/Images/test_1.png valid/Annotation/test_1.png",
        "1 training, 1 test",
        "train_1.png",
    ),
    "REFUGE": (
        "Training400/Glaucoma/g0001.jpg Annotation-Training400/Disc_Cup_Masks/Glaucoma/g0001.bmp "
        "Annotation-Training400/Disc_Cup_Fovea_Illustration/Glaucoma/g0001.jpg REFUGE-Validation400/V0001.jpg "
        "REFUGE-Validation400-GT/Disc_Cup_Masks/V0001.bmp Test400/T0001.jpg REFUGE-Test-GT/Disc_Cup_Masks/G/T0001.bmp",
        "1 training, 1 validation, 1 test",
        "g0001.bmp",
    ),
    "ACDC": (
        "training/patient001/patient001_4d.nii.gz training/patient001/patient001_frame01.nii.gz "
        "training/patient001/patient001_frame01_gt.nii.gz testing/patient101/patient101_frame01.nii.gz",
        "1 training, 1 test",
        "patient001_frame01_gt.nii.gz",
    ),
    "MS-CMRSeg": (
        "c0t2lge/patient1_C0.nii.gz c0t2lge/patient1_LGE.nii.gz c0t2lge/patient40_C0.nii.gz "
        "c0gt/patient1_C0_manual.nii.gz",
        "1 training, 1 unlabeled",
        "patient1_C0_manual.nii.gz",
    ),
    "iSeg": (
        " ".join(
            f"iSeg-2017-Training/subject-1-{part}.{end}" for part in ("T1", "T2", "label") for end in ("hdr", "img")
        )
        + " iSeg-2017-Testing/subject-11-T1.hdr iSeg-2017-Testing/subject-11-T2.hdr",
        "1 training, 1 test",
        "subject-1-label.hdr",
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_public_layouts(tmp_path, name):
    files, counts, label = LAYOUTS[name]
    cases = find_cases(create_empty_files(tmp_path, *files.split()))
    assert (cases.describe_counts(), cases.training[0].label.name, cases.errors) == (counts, label, [])
    assert len(cases.training[0].image) == 1 + (name == "iSeg") and (cases.training[0].mask is None) == (
        name != "DRIVE"
    )


def test_data_sets_with_equal_classes_are_combined(tmp_path):
    create_empty_files(tmp_path / "DRIVE", *LAYOUTS["DRIVE"][0].split())
    create_empty_files(
        tmp_path / "STARE", "stare-images/im0001.ppm.gz", "labels-ah/im0001.ah.ppm.gz", "labels-vk/im0001.vk.ppm.gz"
    )
    assert find_cases(tmp_path).describe_counts() == "2 training, 1 test"
    with pytest.raises(InputError, match=r"different classes \(LiTS, DRIVE, STARE\)"):
        find_cases(create_empty_files(tmp_path, *LAYOUTS["LiTS"][0].split()))


def test_a_public_layout_name_does_not_hide_other_cases(tmp_path):
    create_empty_files(tmp_path, "images/train_1.png", "labels/train_1_anno.png", "images/mine.png", "labels/mine.png")
    assert find_cases(tmp_path).describe_counts() == "2 training"


def test_chaos_mr_keeps_a_patients_sequences_together(tmp_path):
    for number, directory in enumerate(
        ("T1DUAL/DICOM_anon/InPhase", "T1DUAL/DICOM_anon/OutPhase", "T2SPIR/DICOM_anon")
    ):
        save_series(tmp_path / "Train_Sets/MR/5" / directory, np.arange(72).reshape(6, 6, 2) + number)
        for k in range(2):
            save_2d_image(
                tmp_path / f"Train_Sets/MR/5/{directory[:6]}/Ground/IMG-{k}.png",
                np.full((6, 6), 63 * (k + 1), np.uint8),
            )
    dataset = analyze_dataset(cases := find_cases(tmp_path))
    assert (
        not dataset.errors
        and {case.patient for case in cases.training} == {"5"}
        and len(set(get_output_names(cases.training))) == 3
    )
    assert dataset.fingerprints["training"][0].label.sizes.tolist() == [0, 36, 36, 0, 0]


@pytest.mark.parametrize(
    ("directory", "counts", "classes"),
    [
        ("CHASE_DB1", "20 training, 8 test", "vessel"),
        ("STARE", "2 training", "vessel"),
        ("HRF", "2 training", "vessel"),
        ("GlaS", "85 training, 60 test", "gland"),
        ("REFUGE", "1 training", "optic cup, optic rim"),
        ("liver_ct_hu/dicom", "1 training", "liver"),
        ("msd_liver_partial", "1 training", "class 1, class 2"),
        ("msd_hippocampus", "207 training", "anterior, posterior"),
    ],
)
def test_real_downloads_have_no_errors(public_data_directory, directory, counts, classes):
    cases = find_cases(public_data_directory / directory)
    assert cases.describe_counts() == counts
    cases.training, cases.test = cases.training[:4], cases.test[:2]
    dataset = analyze_dataset(cases, test_labels=True)
    assert not dataset.errors and ", ".join(dataset.classes.names[1:]).lower() == classes
    assert all(
        0 < case.label.sizes[1:].min() < case.label.sizes.sum() * 0.95 for case in dataset.fingerprints["training"]
    )


def test_no_two_outputs_share_a_name(tmp_path):
    names = ["a/ct.nii.gz", "b/CT.nii.gz", "b/x.png", "b/x.jpg", "b/1.2.3.nii", "b/1.2.4.nii", "b/y.nii", "b/y.nii"]
    expected = ["a/ct", "b/CT", "b/x_png", "b/x_jpg", "1.2.3", "1.2.4", "b/y_nii_1", "b/y_nii_2"]
    assert get_output_names([Case((tmp_path / name,)) for name in names]) == expected


def test_metadata_keys_are_allowed_and_unused_labels_are_reported(tmp_path, caplog):
    content = {
        "training": [{"image": "a.nii", "site": "Oslo", "fold": 1}, {"image": "b.nii", "label": "b", "gt2": "c.nii"}],
        "unlabeled": [{"image": "d.nii", "label": "d_seg.nii"}],
    }
    cases = find_cases(save_json(tmp_path / "list.json", content))
    assert get_name_pairs(cases.unlabeled) == [("a", None), ("d", None)] and not cases.errors
    assert "d_seg.nii" in caplog.text


@pytest.mark.parametrize(
    ("content", "modality", "names"),
    [
        ({"channel_names": {"10": "c", "2": "b", "0": "a"}}, "a", ("a", "b", "c")),
        ({"modality": {"1": "PET", "0": "CT"}}, "CT", ("CT", "PET")),
        ({"modality": "MR", "channel_names": ["T1", "T2"]}, "MR", ("T1", "T2")),
        ({"modality": {"0": "MR"}}, "MR", ()),
    ],
)
def test_channel_names_are_ordered_by_numeric_key(tmp_path, content, modality, names):
    create_empty_files(tmp_path, "imagesTr/a_0000.nii", "labelsTr/a.nii")
    for entries in ({}, {"training": [{"image": "imagesTr/a_0000.nii", "label": "labelsTr/a.nii"}]}):
        save_json(tmp_path / "dataset.json", content | entries)
        cases = find_cases(tmp_path)
        assert (cases.modality, cases.training[0].channel_names) == (modality, names)


@pytest.mark.parametrize("directory", ["unlabeled", "imagesTs", "test/images"])
def test_numbered_files_without_labels_follow_the_training_cases(tmp_path, directory):
    create_empty_files(tmp_path, "train/images/a.png", "train/labels/a.png")
    cases = find_cases(create_empty_files(tmp_path, *(f"{directory}/slice_000{index}.png" for index in range(3))))
    assert [case.name for case in cases.unlabeled + cases.test] == ["slice_0000", "slice_0001", "slice_0002"]


@pytest.mark.parametrize(
    ("numbers", "shape", "group_count"), [((0, 1), (4, 4), 1), ((0, 5), (4, 4), 2), ((0, 1), (4, 4, 3), 2)]
)
def test_only_consecutive_single_channel_files_are_channels(tmp_path, numbers, shape, group_count):
    pixels = np.random.default_rng(0).integers(255, size=shape, dtype=np.uint8)
    paths = [save_2d_image(tmp_path / f"slice_{number:04}.png", pixels) for number in numbers]
    assert len(group_channels(paths)) == group_count


def test_a_label_in_an_unsupported_format_is_not_skipped(tmp_path):
    create_empty_files(tmp_path, "images/a.png", "labels/a.png", "labels/a.json", "images/b.png", "labels/b.xml")
    (error,) = find_cases(tmp_path).errors
    assert "b.xml" in error
