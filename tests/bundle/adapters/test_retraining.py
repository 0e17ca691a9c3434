"""Training with the overrides that MONAI Label sends, for every bundle. tests/release tests the real server."""

import shutil

import numpy as np
import pytest
import torch
from monai.bundle import run

from leanseg.bundle.adapters import retraining
from leanseg.bundle.config.parsing import Config
from leanseg.bundle.files import CARD, RELEASED, load_plan
from leanseg.bundle.runs import record as run_record
from leanseg.commands.label.app_directory import set_up_app
from tests.bundle.adapters.monai_label.slicer import Datastore
from tests.helpers import BUNDLES, PHANTOMS, assert_same_weights, load_array, load_weights, save_volume


@pytest.mark.parametrize("name", BUNDLES)
def test_retraining_keeps_the_released_weights(name, get_trained_bundle, phantoms, tmp_path, monkeypatch):
    monkeypatch.setattr(run_record, "STEPS_PER_EPOCH", 2)
    root, data = shutil.copytree(get_trained_bundle(name), tmp_path / name), phantoms[PHANTOMS[name]]
    config, classes = root / "configs/train.yaml", load_plan(root).classes
    config.write_text(config.read_text().replace("scripts.leanseg", "leanseg"))
    datastore = Datastore(tmp_path / "studies")
    for index, image_path in enumerate(sorted(data.glob("imagesTr/*"))):
        segments = None
        if (label_path := data / "labelsTr" / image_path.name).exists():
            label = load_array(label_path) if label_path.suffix == ".png" else load_array(label_path).T
            label = label.clip(max=len(classes) - 1)
            segments = {class_name: label == value for value, class_name in enumerate(classes.names)}
        datastore.add_study(image_path, f"study{index}", segments)
    datalist = datastore.get_datalist()
    loader = {
        "_target_": "CheckpointLoader",
        "load_path": str(root / "models/model.pt"),
        "load_dict": {"model": "$@network"},
    }
    overrides = {"train#dataset#data": datalist[:2], "validate#dataset#data": datalist[2:], "train#handlers": [loader]}
    for _ in range(2):
        previous_weights = load_weights(root)
        run("", config_file=str(config), bundle_root=str(root), **overrides, **{"train#trainer#max_epochs": 1})
        assert not all(map(torch.equal, previous_weights.values(), load_weights(root).values()))
    assert_same_weights(torch.load(root / "models/released.pt"), load_weights(get_trained_bundle(name)))
    assert load_plan(root).classes == classes
    card = (root / CARD).read_text()
    assert "| Training cases | 3" in card and f"| Unlabeled cases | {2 * name.startswith(('prs2', 'cscada'))} |" in card


def test_new_model_is_planned_from_all_labels_and_self_trains_on_readable_studies(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(run_record, "STEPS_PER_EPOCH", 2)
    monkeypatch.setattr(retraining, "_MIN_STEPS_FOR_SELF_TRAINING", 100)
    [name] = set_up_app(["cfcn_liver_ct"], tmp_path / "app", tmp_path, structures="organ")
    root, datastore = tmp_path / "app/model" / name, Datastore(tmp_path / "studies")
    config = root / "configs/train.yaml"
    config.write_text(config.read_text().replace("scripts.leanseg", "leanseg"))
    organ = np.pad(np.ones((8, 12, 12), bool), ((2,), (10,), (10,)))
    label = organ & np.isin(np.arange(12), [4, 7])[:, None, None]
    (tmp_path / "damaged.nii.gz").write_bytes(b"damaged")
    datastore.add_study(tmp_path / "damaged.nii.gz", "damaged")
    caplog.set_level("INFO")
    for spacings, epoch_count, expected_spacing in (([2], 1, 2), ([1, 1.01], 2, 1.01)):
        for spacing in spacings:
            image = (100 * organ + np.random.default_rng(round(100 * spacing)).integers(0, 20, organ.shape)).T
            path = save_volume(tmp_path / f"{spacing}.nii.gz", image.astype(np.int16), np.diag([spacing] * 3 + [1]))
            datastore.add_study(path, f"study{round(100 * spacing)}", {"organ": label})
        overrides = {"train#dataset#data": datastore.get_datalist(), "train#trainer#max_epochs": epoch_count}
        retraining.retrain_bundle(Config.read(root, [], overrides | {"pretrained": False}))
        assert load_plan(root).spacing_mm[-1] == pytest.approx(expected_spacing, abs=0.02)
        assert ("Self-training:" in caplog.text) == ("damaged.nii.gz" in caplog.text) == (epoch_count == 2)
    assert not (root / RELEASED).exists()
