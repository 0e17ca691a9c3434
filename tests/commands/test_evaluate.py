"""The files of evaluate, check and demo, and the scores that pack accepts."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from leanseg.bundle.catalog import find_bundle
from leanseg.bundle.provenance import find_training_overlap
from leanseg.commands import check
from leanseg.commands.check import check_dataset
from leanseg.commands.demo import run_demo
from leanseg.commands.evaluate import evaluate_model
from leanseg.commands.export import export_onnx
from leanseg.commands.pack import pack_bundle
from leanseg.commands.predict import predict_masks
from leanseg.data import find_cases
from leanseg.data.discovery.cases import Case
from leanseg.data.planning.fingerprint import analyze_dataset
from leanseg.data.planning.split import split_cases
from leanseg.engine.evaluation.case_scoring import CaseIdentity
from leanseg.errors import InputError
from tests.commands.tiny_model import TINY_BUNDLE, copy_with_plan_changes, read_visible_files, save_scan
from tests.helpers import save_2d_image, save_json

SHIPPED = "cfcn_liver_ct"


def save_dataset(directory, seeds_by_name):
    for name, seed in seeds_by_name.items():
        save_scan(directory / f"images/{name}.nii.gz", seed, directory / f"labels/{name}.nii.gz")
    return directory


@pytest.fixture
def data(tmp_path):
    return save_dataset(tmp_path / "data", {"patient1_frame1": 0, "patient2_frame1": 1})


@pytest.fixture
def run(data, tmp_path):
    """A complete bundle whose split lists ``data`` and one unlabeled image."""
    directory = shutil.copytree(find_bundle(SHIPPED), tmp_path / "run")
    shutil.copytree(TINY_BUNDLE / "models", directory / "models", dirs_exist_ok=True)
    save_scan(data / "images/patient3_frame1.nii.gz", 2)
    split = split_cases(analyze_dataset(find_cases(data)), fraction=0.5)
    assert (len(split.training), len(split.validation), len(split.unlabeled)) == (1, 1, 1)
    save_json(directory / "training/split.json", split.build_record())
    return directory


@pytest.mark.parametrize("name", ["cases.csv", "summary.csv", "evaluation.json"])
def test_evaluate_keeps_a_users_file(name, data):
    (data / name).write_text("name,diagnosis\n")
    expected = read_visible_files(data)
    with pytest.raises(InputError, match=name):
        evaluate_model(TINY_BUNDLE, data, data)
    assert read_visible_files(data) == expected


def test_evaluate_replaces_its_tables_for_the_same_data_only(data, tmp_path):
    vessel_bundle = copy_with_plan_changes(TINY_BUNDLE, tmp_path / "vessels", protocol="vessels")
    assert "vessels" in evaluate_model(vessel_bundle, data, tmp_path / "scores").tables
    evaluate_model(TINY_BUNDLE, data, tmp_path / "scores")
    assert sorted(path.stem for path in (tmp_path / "scores").glob("*.csv")) == ["cases", "patients", "summary"]
    with pytest.raises(InputError, match="another input"):
        evaluate_model(TINY_BUNDLE, save_dataset(tmp_path / "other", {"a": 5}), tmp_path / "scores")


def test_the_patient_table_groups_the_scans_of_one_patient(tmp_path):
    data = save_dataset(tmp_path / "data", {"patient1_frame1": 0, "patient1_frame2": 1, "patient2_frame1": 2})
    rows = evaluate_model(TINY_BUNDLE, data, tmp_path / "scores").tables["patients"]
    assert {row["patient"]: row["cases"] for row in rows} == {"patient1_frame1": 2, "patient2_frame1": 1}


@pytest.mark.parametrize(
    ("seeds_by_name", "expected_names", "expected_text"),
    [
        ({"patient7": 7}, [], "None of their images"),
        ({"a": 0, "b": 1, "c": 2, "d": 7}, ["a", "b", "c"], "These are not test scores: 3 of the 4"),
        ({"patient2_frame9": 7, "patient8_frame1": 8}, ["patient2_frame9"], "may not be test scores"),
    ],
)
def test_scores_on_training_data_are_not_test_scores(
    seeds_by_name, expected_names, expected_text, run, tmp_path, caplog
):
    result = evaluate_model(run, save_dataset(tmp_path / "test", seeds_by_name), tmp_path / "scores")
    assert result.training_overlap.case_names == expected_names and expected_text in caplog.text
    assert expected_text in pack_bundle(run, tmp_path / "model.zip", scores=tmp_path / "scores").model_card


@pytest.mark.parametrize("key", ["patient", "dicom_id"])
def test_another_scan_of_a_training_patient_is_no_test_case(key, run, tmp_path):
    split = json.loads((run / "training/split.json").read_text())
    split["validation"][0][key] = "P17"
    save_json(run / "training/split.json", split)
    scored = [
        CaseIdentity(name, Case((Path(name),), patient=name if key == "patient" else None), "", dicom_id=name)
        for name in ("P17", "P18")
    ]
    overlap = find_training_overlap(run, scored)
    assert (overlap.case_names, overlap.is_verified) == (["P17"], True)


def test_without_the_split_the_card_says_that_overlap_is_unverified(run, data, tmp_path):
    archive = pack_bundle(run, tmp_path / "first.zip").path
    scores = evaluate_model(archive, data, tmp_path / "scores").output_directory
    assert "could not be verified" in pack_bundle(archive, tmp_path / "second.zip", scores=scores).model_card
    assert "These are not test scores" in pack_bundle(run, tmp_path / "third.zip", scores=scores).model_card


def test_pack_refuses_scores_that_it_cannot_attribute_to_the_model(run, data, tmp_path):
    scores = evaluate_model(run, data, tmp_path / "scores").output_directory
    for bundle in (SHIPPED, copy_with_plan_changes(run, tmp_path / "mirrored", flip_average=True)):
        with pytest.raises(InputError, match="scores of another model"):
            pack_bundle(bundle, tmp_path / "model.zip", scores=scores)
    (scores / "summary.csv").write_text("class,dice\nliver,0.99\n")
    with pytest.raises(InputError, match=r"summary\.csv: was modified"):
        pack_bundle(run, tmp_path / "model.zip", scores=scores)
    (scores / "evaluation.json").unlink()
    with pytest.raises(InputError, match=r"has no evaluation\.json"):
        pack_bundle(run, tmp_path / "model.zip", scores=scores)
    assert not (tmp_path / "model.zip").exists()


@pytest.mark.parametrize("inherits_reference", [False, True])
def test_an_unfinished_run_is_flagged_and_not_packed(inherits_reference, run, data, tmp_path):
    if inherits_reference:  # as 0.3.0 left a killed run with init_from
        save_json(run / "training/run.json", {"plan": json.loads((run / "models/plan.json").read_text())})
        (run / "docs/README.md").write_text("| Length | UNFINISHED |\n")
    else:
        run = copy_with_plan_changes(run, tmp_path / "killed", reference=None)
    rows = predict_masks(run, data / "images", tmp_path / "out").volumes
    assert {row["to_check"].count("training did not finish") for row in rows} == {1}
    with pytest.raises(InputError, match=r"unfinished.*--resume"):
        pack_bundle(run, tmp_path / "model.zip")


def test_check_replaces_only_its_own_sheets(data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    expected = save_2d_image(tmp_path / "data_check.png", np.eye(4, dtype=np.uint8)).read_bytes()
    with pytest.raises(InputError, match=r"data_check\.png: already exists"):
        check_dataset(data, sheet="data_check.png")
    monkeypatch.setattr(check, "_CASES_PER_PAGE", 1)
    assert check_dataset(data).sheets == [Path("data_check2.png"), Path("data_check2_2.png")]
    monkeypatch.setattr(check, "_CASES_PER_PAGE", 2)
    assert check_dataset(data).sheets == [Path("data_check2.png")] and not Path("data_check2_2.png").exists()
    assert Path("data_check.png").read_bytes() == expected


def test_export_keeps_a_users_json_file(tmp_path):
    save_json(tmp_path / "model.json", "notes")
    with pytest.raises(InputError, match=r"model\.json: already exists"):
        export_onnx(TINY_BUNDLE, tmp_path / "model.onnx")
    assert [path.name for path in tmp_path.iterdir()] == ["model.json"]


def test_the_demo_keeps_a_users_files(tmp_path, monkeypatch):
    monkeypatch.setattr("leanseg.commands.demo.train_model", lambda *_, **__: 1 / 0)
    for _ in range(2):  # A demo that failed in training can be repeated.
        with pytest.raises(ZeroDivisionError):
            run_demo(tmp_path)
    (tmp_path / "data/dataset.json").write_text("{}")
    with pytest.raises(InputError, match=r"dataset\.json: was modified"):
        run_demo(tmp_path)
    with pytest.raises(InputError, match="not empty"):
        run_demo(tmp_path / "data")
