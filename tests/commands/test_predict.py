"""Which files prediction reads, and which it may replace."""

import json
import re
import shutil

import numpy as np
import pytest

from leanseg.bundle import load_predictor
from leanseg.commands import predict
from leanseg.commands.predict import predict_masks, run_prediction
from leanseg.data.discovery.find import find_cases, find_inputs
from leanseg.errors import InputError
from tests.commands.tiny_model import TINY_BUNDLE, copy_with_plan_changes, read_visible_files, save_scan
from tests.helpers import load_array, read_csv_rows, save_2d_image, save_json, save_volume


@pytest.fixture
def scans(tmp_path):
    for seed, name in enumerate("abc"):
        save_scan(tmp_path / f"John Doe/{name}.nii.gz", seed)
    return tmp_path / "John Doe"


@pytest.fixture
def other_bundle(tmp_path):
    return copy_with_plan_changes(TINY_BUNDLE, tmp_path / "other", flip_average=True)


class FailingPredictor:
    """Raises ``error`` for the scan ``b``."""

    def __init__(self, bundle, error):
        self.predictor, self.error = load_predictor(bundle, "cpu"), error
        self.plan = self.predictor.plan

    def __call__(self, scan, fov_mask):
        if scan.path.name == "b.nii.gz":
            raise self.error
        return self.predictor(scan, fov_mask)


def read_report(directory):
    return json.loads(re.search(r'type="application/json">([^<]*)', (directory / "report.html").read_text("utf-8"))[1])


def assert_consistent(directory, expected_names):
    """The masks, the table and the report hold exactly these cases, with the masks' own volumes."""
    rows, cases = read_csv_rows(directory / "volumes.csv"), read_report(directory)["cases"]
    assert sorted({row["case"] for row in rows}) == sorted(case["name"] for case in cases) == list(expected_names)
    assert {directory / row["mask"] for row in rows} == set(directory.rglob("*_seg.nii.gz"))
    for name in expected_names:
        case_rows = [row for row in rows if row["case"] == name]
        expected_ml = np.count_nonzero(load_array(directory / case_rows[0]["mask"])) * 6 * 6 * 16 / 1000
        assert sum(float(row["volume_ml"]) for row in case_rows) == pytest.approx(expected_ml) != 0
        assert (directory / case_rows[0]["source"]).is_file()


def test_later_runs_add_to_the_table_and_the_report(scans, tmp_path):
    out = tmp_path / "out"
    for name in "abca":
        result = predict_masks(str(TINY_BUNDLE), str(scans / f"{name}.nii.gz"), str(out))
    assert result.masks == [out / "a_seg.nii.gz"] and result.volumes[0]["source"] == "../John Doe/a.nii.gz"
    assert_consistent(out, "abc")
    assert [len(case["slices"]) for case in read_report(out)["cases"]] == [6, 6, 6]

    for name in ("b_seg.nii.gz", "report.html", "volumes.csv"):
        (out / name).unlink()
    predict_masks(TINY_BUNDLE, scans / "a.nii.gz", out)
    assert_consistent(out, "ac")


@pytest.mark.parametrize("name", ["a_seg.nii.gz", "volumes.csv", "report.html"])
@pytest.mark.parametrize("is_edited_output", [False, True])
def test_a_users_file_is_never_replaced(name, is_edited_output, scans, tmp_path):
    out = tmp_path / "out"
    out.mkdir()
    if is_edited_output:
        predict_masks(TINY_BUNDLE, scans / "a.nii.gz", out)
    (out / name).write_text("the user's work")
    expected = read_visible_files(out)
    with pytest.raises(InputError, match=f"{name}: {'was modified' if is_edited_output else 'already exists'}"):
        predict_masks(TINY_BUNDLE, scans, out)
    assert read_visible_files(out) == expected


def test_a_corrected_mask_is_kept_and_loses_its_row(scans, tmp_path):
    (mask,) = predict_masks(TINY_BUNDLE, scans / "a.nii.gz", tmp_path / "out").masks
    expected = save_volume(mask, np.ones((24, 24, 6), np.uint8)).read_bytes()
    predict_masks(TINY_BUNDLE, scans / "b.nii.gz", tmp_path / "out")
    assert mask.read_bytes() == expected
    assert {row["case"] for row in read_csv_rows(tmp_path / "out/volumes.csv")} == {"b"}


@pytest.mark.parametrize("second_path", ["John Doe/a.nii.gz", "Jane Doe/a.nii.gz", "John Doe/a.nii"])
def test_another_patients_mask_is_never_replaced(second_path, scans, tmp_path):
    predict_masks(TINY_BUNDLE, scans / "a.nii.gz", tmp_path / "out")
    expected = read_visible_files(tmp_path / "out")
    with pytest.raises(InputError, match="mask of another image"):
        predict_masks(TINY_BUNDLE, save_scan(tmp_path / second_path, 9), tmp_path / "out")
    assert read_visible_files(tmp_path / "out") == expected


def test_a_scan_keeps_one_mask_when_it_moves_or_its_output_name_changes(tmp_path):
    save_scan(tmp_path / "old/x/ct.nii.gz", 0)
    predict_masks(TINY_BUNDLE, tmp_path / "old", tmp_path / "out")
    predict_masks(TINY_BUNDLE, (tmp_path / "old").rename(tmp_path / "new"), tmp_path / "out")
    save_scan(tmp_path / "new/y/ct.nii.gz", 1)
    predict_masks(TINY_BUNDLE, tmp_path / "new", tmp_path / "out")
    assert_consistent(tmp_path / "out", ["x/ct", "y/ct"])


def test_two_models_are_never_mixed(scans, other_bundle, tmp_path):
    predict_masks(TINY_BUNDLE, scans, tmp_path / "out")
    with pytest.raises(InputError, match="another model"):
        predict_masks(other_bundle, scans / "a.nii.gz", tmp_path / "out")
    (scans / "b.nii.gz").write_text("damaged")
    with pytest.raises(InputError, match=r"b\.nii\.gz"):
        predict_masks(other_bundle, scans, tmp_path / "out")
    assert_consistent(tmp_path / "out", "ac")


@pytest.mark.parametrize(
    ("error", "commit_interval", "expected_names"),
    [(KeyboardInterrupt, 30, "a"), (SystemExit, -1, "a"), (SystemExit, 30, "abc")],
)
def test_an_interrupted_rerun_leaves_the_masks_of_one_model(
    error, commit_interval, expected_names, scans, other_bundle, tmp_path, monkeypatch
):
    predict_masks(TINY_BUNDLE, scans, tmp_path / "out")
    earlier_files = read_visible_files(tmp_path / "out")
    monkeypatch.setattr(predict, "_COMMIT_INTERVAL_SECONDS", commit_interval)
    with pytest.raises(error):
        run_prediction(FailingPredictor(other_bundle, error), other_bundle, scans, tmp_path / "out")
    assert_consistent(tmp_path / "out", expected_names)
    assert (read_visible_files(tmp_path / "out") == earlier_files) == (expected_names == "abc")


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (MemoryError(), "too large for the available memory"),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory"), "too large for the available memory"),
        (IndexError("in '/home/jdoe/lib/codec.py'"), "IndexError: in"),
    ],
)
def test_any_failure_is_listed_without_directories_and_the_others_finish(error, message, scans, tmp_path):
    (scans / "d.nii").write_text("not a scan")
    with pytest.raises(InputError, match=rf"b\.nii\.gz: .*{message}") as raised:
        run_prediction(FailingPredictor(TINY_BUNDLE, error), TINY_BUNDLE, scans, tmp_path / "out")
    assert_consistent(tmp_path / "out", "ac")
    assert len(raised.value.errors) == len(read_report(tmp_path / "out")["failures"]) == 2
    page = (tmp_path / "out/report.html").read_text("utf-8")
    assert [text for text in (tmp_path.name, "John Doe", "jdoe/") if text in page] == []


def test_with_the_output_inside_the_input_every_scan_and_no_mask_is_segmented(tmp_path):
    for seed, name in enumerate("xy"):
        save_scan(tmp_path / f"{name}/cine.nii.gz", seed)
    save_2d_image(tmp_path / "run/training/learning_curve.png", np.eye(32, dtype=np.uint8))
    for out in ("x", "x", "second"):
        masks = predict_masks(TINY_BUNDLE, tmp_path, tmp_path / out).masks
        assert_consistent(tmp_path / out, ["x/cine", "y/cine"])
        shutil.copyfile(masks[0], tmp_path / "copy_seg.nii.gz")


def test_a_scan_named_like_a_mask_is_segmented_and_a_skipped_mask_is_logged(tmp_path, caplog):
    save_scan(tmp_path / "a.nii.gz", 0, tmp_path / "a_gt.nii.gz")
    save_scan(tmp_path / "a_seg.nii.gz", 1)
    save_2d_image(tmp_path / "b_seg.png", np.random.default_rng(0).integers(256, size=(32, 32), dtype=np.uint8))
    save_2d_image(tmp_path / "instances_seg.png", np.arange(64, dtype=np.uint8).reshape(8, 8).repeat(16, 1))
    assert [case.name for case in find_inputs(tmp_path)] == ["a", "a_seg", "b_seg"]
    assert "a_gt.nii.gz" in caplog.text and "instances_seg.png" in caplog.text


def test_predicted_masks_do_not_become_unlabeled_training_cases(tmp_path):
    save_scan(tmp_path / "images/a.nii.gz", 0, tmp_path / "labels/a.nii.gz")
    predict_masks(TINY_BUNDLE, save_scan(tmp_path / "images/b.nii.gz", 1), tmp_path / "images")
    assert [case.name for case in find_cases(tmp_path).unlabeled] == ["b"]


@pytest.mark.parametrize(("shape", "expected_count"), [((4, 4, 4), 1), ((4, 4, 4, 2), 2)])
def test_numbered_files_are_channels_only_if_each_holds_one(shape, expected_count, tmp_path):
    save_json(tmp_path / "dataset.json", {"channel_names": {"0": "T1", "1": "T2"}})
    for index in range(2):
        save_volume(tmp_path / f"imagesTs/scan_000{index}.nii", np.ones(shape, np.int16))
    cases = find_inputs(tmp_path / "imagesTs", channel_count=2)
    assert [case.channel_names for case in cases] == [("T1", "T2")] * expected_count
    assert len(find_inputs(tmp_path / "imagesTs", channel_count=1)) == 2


def test_numbered_images_are_not_the_channels_of_an_rgb_model(tmp_path):
    for index, image in enumerate(np.random.default_rng(0).integers(256, size=(3, 32, 32), dtype=np.uint8)):
        save_2d_image(tmp_path / f"tile_000{index}.png", image)
    assert len(predict_masks("prs2_gland_histology", tmp_path, tmp_path / "out").masks) == 3
