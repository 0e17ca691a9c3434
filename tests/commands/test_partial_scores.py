"""Scores, volumes and reports for partial labels and nested regions."""

import logging
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from leanseg import check_dataset, evaluate_model, predict_masks
from leanseg.data import LabelSchema, Plan, find_cases
from leanseg.data.planning.plan import Postprocessing
from leanseg.engine.evaluation.case_scoring import score_cases
from leanseg.engine.inference.postprocessing import keep_largest_components
from leanseg.engine.inference.prediction import Prediction
from leanseg.errors import InputError
from leanseg.io import read_image, read_structures
from tests.commands.tiny_model import TINY_BUNDLE
from tests.data.labels.partial_data import AFFINE, LIVER, NESTED, ORGANS, SPLEEN, TUMOR, save_cases
from tests.helpers import load_array, read_csv_rows, save_series, train_briefly

PLAN = Plan.load(TINY_BUNDLE / "models/plan.json")
NAMES = {1: "liver", 2: "spleen", 9: "ignore"}
REGIONS = {"liver": [1, 2], "tumor": [2]}
ORGAN_SCHEMA, NESTED_SCHEMA = LabelSchema.from_table(NAMES), LabelSchema.from_regions(REGIONS)


class FixedPredictor(SimpleNamespace):
    """Predicts the same ``(i, j, k)`` labels for every scan."""

    def __call__(self, scan, fov_mask):
        return Prediction(scan, self.plan, None, self.labels.T, None, {}, 1.0)


def score_labels(path, labels, classes=ORGAN_SCHEMA, table="cases", **options):
    cases = find_cases(path).apply_label_options(**options)
    predictor = FixedPredictor(plan=PLAN.model_copy(update={"classes": classes}), labels=labels)
    rows = score_cases(predictor, cases.training, cases.classes)[table]
    return {(row["case"], row["class"]): row for row in rows} if table == "cases" else rows


def test_unlabeled_voxels_count_for_nothing(tmp_path):
    stored = np.where(np.arange(32) == 16, ORGANS, 9)
    y_pred = np.where(stored == 9, 2, ORGANS)
    y_pred[0, :5, 16] = 1
    rows, area = score_labels(save_cases(tmp_path, [stored], labels_=NAMES), y_pred), LIVER[..., 16].sum()
    assert rows["case0", "liver"]["dice"] == pytest.approx(2 * area / (2 * area + 5))
    assert rows["case0", "spleen"]["dice"] == 1 and np.isnan(rows["case0", "spleen"]["hd95_mm"])


def test_surface_distances_are_defined_away_from_unlabeled_voxels(tmp_path):
    stored, y_pred = ORGANS.copy(), ORGANS.copy()
    stored[..., :2], y_pred[..., :2] = 9, 1
    assert score_labels(save_cases(tmp_path, [stored], labels_=NAMES), y_pred)["case0", "liver"]["hd95_mm"] == 0


def test_a_class_is_scored_only_where_it_was_labeled(tmp_path):
    keys = [{"labeled_classes": ["liver"]}, {"labeled_classes": ["spleen"]}]
    path = save_cases(tmp_path, [LIVER, 2 * SPLEEN], case_keys=keys, labels_=NAMES)
    rows = score_labels(path, ORGANS)
    assert {key: row["dice"] for key, row in rows.items()} == {("case0", "liver"): 1, ("case1", "spleen"): 1}
    assert [row["cases"] for row in score_labels(path, ORGANS, table="summary")[:3]] == [1, 1, 2]
    assert list(score_labels(path, ORGANS, structures="spleen")) == [("case1", "spleen")]
    assert list(score_labels(path, SPLEEN.astype(np.uint8), LabelSchema.from_table({1: "spleen"}))) == [
        ("case1", "spleen")
    ]


def test_sparse_labels_are_not_scored_as_whole(tmp_path):
    path = save_cases(tmp_path, [ORGANS * (np.arange(32) % 4 == 0)])
    with pytest.raises(InputError, match="empty_slices"):
        score_labels(path, ORGANS)
    assert score_labels(path, ORGANS, empty_slices="ignore")["case0", "liver"]["dice"] == 1


@pytest.mark.parametrize("label", [NESTED, {"Tumor": TUMOR, "liver": LIVER, "spleen": SPLEEN}])
def test_nested_regions_are_scored_as_unions(tmp_path, label):
    rows = score_labels(save_cases(tmp_path, [label], labels_=REGIONS), LIVER.astype(np.uint8), NESTED_SCHEMA)
    assert [(row["dice"], row["missed"]) for row in rows.values()] == [(1, 0), (0, 1)]


def test_an_inner_region_is_not_scored_where_only_the_outer_one_is_outlined(tmp_path):
    rows = score_labels(save_cases(tmp_path, [{"liver": LIVER}]), NESTED, NESTED_SCHEMA)
    assert {key: row["dice"] for key, row in rows.items()} == {("case0", "liver"): 1}


def test_only_wholly_labeled_objects_are_scored(tmp_path):
    stored, y_pred = ORGANS.copy(), (ORGANS * np.roll(LIVER | SPLEEN, 2, 1) * SPLEEN + LIVER).astype(np.int32)
    stored[30:] = 9
    path = save_cases(tmp_path, [stored], instances=True, labels_={9: "ignore"})
    classes = LabelSchema.from_table({1: "object"}, instances=True)
    assert score_labels(path, y_pred, classes, "objects")[0]["object_dice"] == 1


def test_keep_largest_connects_a_class_through_its_nested_region():
    labels = torch.tensor([1, 1, 1, 2, 1, 0, 1, 0, 2])
    probabilities = torch.eye(3)[labels].T.reshape(3, 1, 1, -1).clone()
    update = {"classes": NESTED_SCHEMA, "postprocessing": Postprocessing(keep_largest=(1,))}
    keep_largest_components(probabilities, PLAN.model_copy(update=update))
    assert probabilities.argmax(0).ravel().tolist() == [1, 1, 1, 2, 1, 0, 0, 0, 2]


def test_check_describes_and_hatches_what_is_unlabeled(tmp_path, caplog):
    stored = np.where(np.arange(40)[:, None, None] < 30, ORGANS, 9)
    with caplog.at_level(logging.INFO, "leanseg"):
        result = check_dataset(save_cases(tmp_path, [stored], labels_=NAMES), sheet=tmp_path / "sheet.png")
    assert "Partial labels: 1 of 1 training cases, in which 25.0% of the voxels are unlabeled" in caplog.text
    columns = np.flatnonzero((np.array(Image.open(result.sheets[0])) == (130, 130, 170)).all(-1).any(0))
    assert len(columns) == np.ptp(columns) + 1 == 256 / 4


def test_a_model_of_nested_structures_reports_by_region(tmp_path):
    masks = {"liver": LIVER, "spleen": SPLEEN, "tumor": TUMOR}
    data, run = save_cases(tmp_path / "data", [masks, {"liver": LIVER}]), tmp_path / "run"
    train_briefly("cfcn_liver_ct", data, run, structures="liver,tumor", max_steps=1)
    assert "structures: null" in (run / "configs/train.yaml").read_text()
    reference = Plan.load(run / "models/plan.json").reference
    assert np.allclose(reference.sizes, [[mask.sum() * 0.027] * 2 for mask in (LIVER, TUMOR)], atol=1e-3)
    rows = evaluate_model(run, data, tmp_path / "scores", structures=["tumor"]).tables["cases"]
    assert [(row["case"], row["class"]) for row in rows] == [("case0", "tumor")]

    save_series(tmp_path / "ct", np.random.default_rng(0).integers(0, 255, LIVER.shape), AFFINE)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("leanseg.engine.inference.predictor.discretize_probabilities", lambda *_: NESTED.T[:, ::-1, ::-1])
        predict_masks(run, tmp_path / "ct", tmp_path / "out", rtstruct=True)
    assert np.array_equal(load_array(tmp_path / "out/ct_seg.nii.gz"), NESTED)
    volumes = {row["class"]: float(row["volume_ml"]) for row in read_csv_rows(tmp_path / "out/volumes.csv")}
    assert volumes == pytest.approx({"liver": LIVER.sum() * 0.027, "tumor": TUMOR.sum() * 0.027}, abs=0.01)
    for name in ("ct_seg.dcm", "ct_rtstruct.dcm"):
        structures = read_structures(tmp_path / "out" / name, read_image(tmp_path / "ct"))
        assert np.array_equal(structures["liver"].T, LIVER) and np.array_equal(structures["tumor"].T, TUMOR)
