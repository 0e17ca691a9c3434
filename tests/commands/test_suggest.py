"""``leanseg suggest``, its drafts as labels, and its tutorial."""

import json
import re
import shlex
from pathlib import Path

import nibabel as nib
import numpy as np
import pydicom
import pytest
from PIL import Image

import leanseg
from leanseg.cli import main
from leanseg.data import find_cases
from leanseg.data.labels.label import UNKNOWN
from leanseg.data.phantoms import make_abdomen_phantom, write_phantoms
from leanseg.errors import InputError
from tests.commands.tiny_model import TINY_BUNDLE, read_visible_files, save_scan
from tests.helpers import (
    load_array,
    read_csv_rows,
    reorient_array,
    save_2d_image,
    save_json,
    save_series,
    save_volume,
)

AFFINE = np.diag([6.0, 6.0, 16.0, 1.0])


@pytest.fixture
def scans(tmp_path):
    """Two scans in SCANS, and their true labels in TRUTH."""
    for seed in range(2):
        save_scan(tmp_path / f"SCANS/scan{seed}.nii.gz", seed, tmp_path / f"TRUTH/scan{seed}.nii.gz")
    return tmp_path / "SCANS"


def edit_draft(path, index, values):
    draft = load_array(path)
    draft[index] = values
    save_volume(path, draft, nib.load(path).affine)


def annotate_drafts(directory):
    """Reveal the true label of each suggested slice, and return the rows."""
    rows = read_csv_rows(directory / "suggestions.csv")
    for row in rows:
        index = np.s_[..., int(row["slice"])]
        y_true = load_array(directory.parent / f"TRUTH/{row['case']}.nii.gz")
        edit_draft(directory / row["draft"], index, y_true[index])
    return rows


def read_labels(directory):
    """Return the ``(i, j, k)`` label values of each training case, as training reads them."""
    cases = find_cases(directory)
    return {case.name: case.read_label(case.read()[0], cases.classes).values.T for case in cases.training}


def list_known_slices(values):
    return np.flatnonzero((values != UNKNOWN).any((0, 1))).tolist()


def test_the_tutorial(scans, tmp_path, monkeypatch):
    """Run the commands as written, with two training steps and three slices in each round."""
    monkeypatch.chdir(tmp_path)
    rows = []
    page = (Path(__file__).parents[2] / "docs/tutorial-slices.md").read_text("utf-8")
    for line in re.findall(r"(?m)^ *leanseg (.*)", page):
        arguments = shlex.split(line.replace("--count 10", "--count 3"))
        main(arguments + ["--max_steps", "2", "--planner.patch", "32"] * (arguments[0] == "train"))
        rows += annotate_drafts(tmp_path / arguments[3]) if arguments[0] == "suggest" else []
    assert len({(row["case"], row["slice"]) for row in rows}) == 6
    assert [bool(row["uncertainty"]) for row in rows] == [False] * 3 + [True] * 3
    for name, values in read_labels(Path("ROUND2")).items():
        indices = sorted(int(row["slice"]) for row in rows if row["case"] == name)
        assert list_known_slices(values) == indices
        assert np.array_equal(values[..., indices], load_array(Path(f"TRUTH/{name}.nii.gz"))[..., indices])
    assert leanseg.load_model("RUN2").plan.classes.names == ("background", "liver", "spleen")
    assert len(list(Path("MASKS").glob("*_seg.nii.gz"))) == 2


@pytest.mark.parametrize("bundle", ["auto", TINY_BUNDLE], ids=["blank", "predicted"])
def test_only_edited_suggested_slices_are_labeled(scans, tmp_path, bundle):
    result = leanseg.suggest_samples(bundle, scans / "scan0.nii.gz", tmp_path / "out", count=3)
    (path,), (outlined, empty, unedited) = result.drafts, (row["slice"] for row in result.suggestions)
    assert list_known_slices(read_labels(tmp_path / "out")["scan0"]) == []
    with pytest.raises(InputError, match="label is empty"):
        leanseg.train_model("auto", tmp_path / "out", tmp_path / "run")
    edit_draft(path, np.s_[8:12, 8:12, outlined], 1)
    edit_draft(path, np.s_[..., empty], 0)
    edit_draft(path, load_array(path) == 255, 0)
    content = json.loads(result.datalist.read_text())
    save_json(result.datalist, content | {"empty_slices": "ignore"})
    values = read_labels(tmp_path / "out")["scan0"]
    assert list_known_slices(values) == sorted([outlined, empty]) and (values[..., unedited] == UNKNOWN).all()
    assert not values[..., empty].any() and (values[8:12, 8:12, outlined] == 1).all()
    assert np.count_nonzero(values[..., outlined] == UNKNOWN) == 4  # the marker


def test_a_draft_holds_the_models_mask_in_the_codes_of_the_data(scans, tmp_path):
    model = leanseg.load_model(TINY_BUNDLE)
    labels = {5 + index: name for index, name in enumerate(model.plan.classes.names[1:], 1)}
    datalist = save_json(tmp_path / "list.json", {"labels": labels, "unlabeled": ["SCANS/scan0.nii.gz"]})
    draft = load_array(leanseg.suggest_samples(TINY_BUNDLE, datalist, tmp_path / "out").drafts[0])
    mask = np.asarray(model(scans / "scan0.nii.gz").mask.dataobj)
    assert mask.any() and np.array_equal(draft[draft != 254], np.where(mask, mask + 5, 0)[draft != 254])


def test_files_that_training_would_refuse_are_left_out(scans, tmp_path):
    (scans / "damaged.nii").write_bytes(b"damaged")
    save_volume(scans / "blank.nii", np.zeros((8, 8, 8), np.uint8))
    save_2d_image(scans / "screenshot.png", np.eye(16, dtype=np.uint8))
    save_scan(scans / "test/held_out.nii", 2)
    cases = find_cases(leanseg.suggest_samples("auto", scans, tmp_path / "out").datalist)
    assert [case.name for case in cases.training + cases.unlabeled] == ["scan0", "scan1"]


def test_renumbered_codes_are_refused(scans, tmp_path):
    path = leanseg.suggest_samples("auto", scans, tmp_path / "out", count=1, structures="a,b").drafts[0]
    edit_draft(path, load_array(path) == 255, 2)
    with pytest.raises(InputError, match="code 2 in place of 255"):
        read_labels(tmp_path / "out")


def test_an_unedited_draft_without_its_record_is_refused(scans, tmp_path):
    path = leanseg.suggest_samples("auto", scans, tmp_path / "out", count=1).drafts[0]
    Path(f"{path}.draft.json").unlink()
    with pytest.raises(InputError, match="undeclared label code 254"):
        read_labels(tmp_path / "out")


def test_a_model_of_other_structures_is_refused(scans, tmp_path):
    with pytest.raises(InputError, match="structures to label are aorta, heart"):
        leanseg.suggest_samples(TINY_BUNDLE, scans, tmp_path / "out", structures="aorta,heart")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA", "P"])
def test_a_2d_draft_can_be_saved_in_any_color_mode(tmp_path, mode):
    data = write_phantoms(tmp_path / "data", "vessels", labeled_count=0, unlabeled_count=2, test_count=0) / "imagesTr"
    paths = leanseg.suggest_samples("auto", data, tmp_path / "out").drafts
    edited = np.zeros((96, 112), np.uint8)
    edited[40:50, 40:60] = 1
    for path, array in zip(paths, (edited, load_array(paths[1])), strict=True):
        image = Image.fromarray(array).convert(mode)
        if mode == "P":
            image.putpalette([0, 0, 0, *[200, 30, 0] * 125, *[0, 90, 200] * 130])
        image.save(path)
    first, second = (values[..., 0].T for values in read_labels(tmp_path / "out").values())
    assert np.array_equal(first, edited) and (second == UNKNOWN).all()


def test_corrected_drafts_are_never_replaced(scans, tmp_path):
    out = scans / "round"
    first = leanseg.suggest_samples("auto", scans, out, count=4)
    second = leanseg.suggest_samples("auto", scans, out, count=1)
    assert second.suggestions == first.suggestions[:1] and list(out.glob("drafts/*.nii.gz")) == second.drafts
    edit_draft(second.drafts[0], np.s_[8:12, 8:12, second.suggestions[0]["slice"]], 1)
    files = read_visible_files(out)
    for data, message in ((scans, "was modified"), (out, "new output directory")):
        with pytest.raises(InputError, match=message):
            leanseg.suggest_samples("auto", data, out)
    assert read_visible_files(out) == files


def test_test_cases_and_whole_labels_are_not_suggested(scans, tmp_path):
    for seed in (2, 3):
        save_scan(scans / f"scan{seed}.nii.gz", seed)
    content = {
        "labels": {"background": 0, "organs": [1, 2], "small organ": 2},
        "training": [{"image": "SCANS/scan0.nii.gz", "label": "TRUTH/scan0.nii.gz"}],
        "test": [{"image": "SCANS/scan1.nii.gz", "label": "TRUTH/scan1.nii.gz", "patient": "p"}],
        "unlabeled": [{"image": "SCANS/scan2.nii.gz", "patient": "p"}, "SCANS/scan3.nii.gz"],
    }
    datalist = save_json(tmp_path / "list.json", content)
    result = leanseg.suggest_samples("auto", datalist, tmp_path / "out")
    assert [row["case"] for row in result.suggestions] == ["scan3"] * 6
    before, after = find_cases(datalist), find_cases(result.datalist)
    assert after.test == before.test and after.training[0] == before.training[0]
    assert after.classes == before.classes.model_copy(update={"ignore": (255,)})
    with pytest.raises(InputError, match="no unlabeled slice"):
        leanseg.suggest_samples("auto", save_json(datalist, content | {"unlabeled": []}), tmp_path / "other")


def test_slices_are_numbered_in_the_storage_order_of_each_format(tmp_path):
    image = make_abdomen_phantom(np.random.default_rng(0), (6, 24, 24))[0].T
    files = save_series(tmp_path / "series", image, AFFINE)
    permuted = save_volume(tmp_path / "scan.nii", *reorient_array(image, AFFINE, (2, 1, 0), (1, 1, -1)))
    (series_row,) = leanseg.suggest_samples("auto", tmp_path / "series", tmp_path / "a", count=1).suggestions
    result = leanseg.suggest_samples("auto", permuted, tmp_path / "b", count=1)
    (row,), index = result.suggestions, series_row["slice"]
    assert (series_row["axis"], series_row["dicom_file"]) == ("k", files[index].name)
    assert series_row["dicom_image_number"] == pydicom.dcmread(files[index]).InstanceNumber
    assert (row["plane"], row["axis"], row["slice"], row["slice_from_1"]) == ("axial", "i", 5 - index, 6 - index)
    assert row["position_mm"] == series_row["position_mm"] == 16 * index
    assert np.flatnonzero((load_array(result.drafts[0]) != 255).any((1, 2))).tolist() == [row["slice"]]
    assert np.array_equal(*(np.array(Image.open(tmp_path / name / "suggestions.png"))[:256] for name in "ab"))


@pytest.mark.parametrize("kind", ["vessels", "glands"])
def test_2d_images(tmp_path, kind):
    data = write_phantoms(tmp_path / "data", kind, labeled_count=1, unlabeled_count=3, test_count=1)
    result = leanseg.suggest_samples("auto", data, tmp_path / "out", count=2)
    assert {row["case"] for row in result.suggestions} < {"phantom_01", "phantom_02", "phantom_03"}
    draft = load_array(result.drafts[0])
    draft[40:50, 40:50] = 1
    save_2d_image(result.drafts[0], draft)
    edited, unedited = (read_labels(tmp_path / "out")[path.name[:10]][..., 0].T for path in result.drafts)
    assert np.array_equal(edited, np.where(draft > 1, UNKNOWN, draft.astype(int))) and (unedited == UNKNOWN).all()
    rows = leanseg.suggest_samples("auto", tmp_path / "out", tmp_path / "next").suggestions
    assert len(rows) == 2 and result.drafts[0].name[:10] not in {row["case"] for row in rows}
