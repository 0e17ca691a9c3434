"""Bundles saved by earlier releases must open in every later one. The ``format_*`` files are never rewritten."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

from leanseg.bundle import load_predictor
from leanseg.bundle.config.parsing import Config
from leanseg.bundle.migration import infer_generated_card, migrate_run_record, read_config_without_capture
from leanseg.bundle.runs.card_updates import merge_model_card
from leanseg.commands.train import train_model
from leanseg.data.phantoms import make_abdomen_phantom
from leanseg.errors import InputError
from leanseg.io import Scan
from tests.helpers import compute_dice, get_monai_arguments, load_weights, run_python

FORMAT_1 = Path(__file__).parent / "format_1"


@pytest.fixture
def old_run(tmp_path):
    return shutil.copytree(FORMAT_1, tmp_path / "run")


def test_old_run_predicts_the_same_mask():
    image, label = make_abdomen_phantom(np.random.default_rng(100), (16, 40, 48))
    mask = load_predictor(FORMAT_1, "cpu")(Scan(image[None], np.diag([-3.5, -3.5, 7, 1]), Path())).mask
    assert compute_dice(mask == 1, label == 1) > 0.85
    assert (mask == np.load(FORMAT_1 / "expected.npz")["mask"]).mean() > 0.999


def test_old_run_resumes_from_its_own_config_with_monais_runner_and_again_in_python(old_run):
    config_path = old_run / "configs/train.yaml"
    config_path.write_text(config_path.read_text().replace("scripts.leanseg", "leanseg"))
    settings = {"dataset_dir": old_run / "data", "output_dir": old_run, "resume": True, "max_steps": 301}
    process = run_python(*get_monai_arguments("training", config_path, **settings))
    assert process.returncode == 0, process.stderr[-2000:]
    assert torch.load(old_run / "training/checkpoint.pt")["step"] == 301
    assert train_model(old_run, old_run / "data", old_run, resume=True, max_steps=302).steps == 302


def test_old_run_initializes_a_new_one(old_run, tmp_path):
    for name in ("configs/logging.conf", "LICENSE"):
        (old_run / name).touch()
    train_model(old_run, old_run / "data", tmp_path / "new", init_from=old_run, max_steps=1, learning_rate=1e-12)
    torch.testing.assert_close(load_weights(tmp_path / "new")["head.0.weight"], load_weights(old_run)["head.0.weight"])
    assert "merged_config" in yaml.safe_load((tmp_path / "new/configs/train.yaml").read_text())


def test_format_2_run_predicts_the_same_mask_and_resumes(tmp_path):
    run = shutil.copytree(FORMAT_1.with_name("format_2"), tmp_path / "format_2")
    shutil.copytree(FORMAT_1 / "data", tmp_path / "format_1/data")
    image, label = make_abdomen_phantom(np.random.default_rng(100), (16, 40, 48))
    predictor = load_predictor(run, "cpu")
    mask = predictor(Scan(image[None], np.diag([-3.5, -3.5, 7, 1]), Path())).mask
    assert compute_dice(mask > 0, label > 0) > 0.7 and (mask == np.load(run / "expected.npz")["mask"]).mean() > 0.999
    assert list(predictor.plan.classes.get_regions()) == ["organs", "small organ"]
    assert train_model(run, run / "dataset.json", run, resume=True, max_steps=301).steps == 301


def test_old_baseline_variant_and_recipe_disable_the_proxy_loss():
    config = Config.read(FORMAT_1)
    for variant, has_proxy_loss in (("default", True), ("siamfcn", True), ("baseline", False), ("unet", False)):
        assert bool(config.select_variant(variant).entries["method"]["proxy_loss"]) == has_proxy_loss
    record = json.loads((FORMAT_1 / "training/run.json").read_text())
    record["recipe"]["method"]["fusion"] = None
    assert migrate_run_record(record)["recipe"]["method"]["proxy_loss"] is None


def test_old_config_outside_monais_command_line_is_refused_with_the_remedy():
    with pytest.raises(InputError, match="append these lines"):
        read_config_without_capture({})


def test_old_model_card_keeps_notes_and_loses_its_stale_table():
    old_card = "# Title\n\n## Training\n\n| Length | UNFINISHED |\n\nMy note.\n\n## Limits\n\nOld wording.\n"
    generated = "# Title\n\n## Training\n\n| Length | 9 steps |\n\n## Limits\n\nNew wording.\n"
    merged = merge_model_card(old_card, infer_generated_card(old_card, generated), generated)
    assert merged == old_card.replace("UNFINISHED", "9 steps")
