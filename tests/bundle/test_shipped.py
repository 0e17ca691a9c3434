"""The weights of the shipped bundles."""

import json
import shlex

import nibabel as nib
import numpy as np
import pytest
import torch

from leanseg.bundle.card import build_network_data_format
from leanseg.bundle.catalog import find_bundle
from leanseg.bundle.config.parsing import Config, parse_overrides
from leanseg.bundle.config.settings import TrainingSettings
from leanseg.bundle.files import CARD, METADATA, WEIGHTS, load_plan, load_predictor
from leanseg.commands.evaluate import evaluate_model
from leanseg.commands.predict import predict_masks
from leanseg.data.planning.plan import ComponentConfig
from leanseg.io import read_image, read_label
from leanseg.networks.build import describe_network
from tests.bundle.shipped import (
    SUMMARY_DIRECTORY,
    TEST_SCANS,
    read_training_command,
    summarize_phantom_output,
    summarize_test_scan_mask,
)
from tests.helpers import BUNDLES, compute_dice, load_array, load_weights, save_json, save_volume, train_briefly


def load_stored_summary(name):
    return json.loads((SUMMARY_DIRECTORY / f"{name}.json").read_text())


@pytest.mark.parametrize("name", BUNDLES)
def test_phantom_output_matches_stored_summary(name):
    expected = load_stored_summary(name)["generated"]
    assert np.ptp(expected) > 1
    np.testing.assert_allclose(summarize_phantom_output(name), expected, atol=0.02)


@pytest.mark.parametrize("name", BUNDLES)
def test_real_scan_mask_matches_stored_summary(name, public_data_directory):
    actual, expected = summarize_test_scan_mask(name, public_data_directory), load_stored_summary(name)["real"]
    assert list(actual) == list(expected) == list(map(str, load_plan(find_bundle(name)).classes.output_codes[1:]))
    for code, region in expected.items():
        assert actual[code]["voxels"] == pytest.approx(region["voxels"], rel=0.003)
        assert actual[code]["centre"] == pytest.approx(region["centre"], abs=0.3)


def test_weights_are_half_precision_and_within_size_limit():
    roots = list(map(find_bundle, BUNDLES))
    assert {value.dtype for root in roots for value in load_weights(root).values()} == {torch.float16, torch.int64}
    assert sum((root / WEIGHTS).stat().st_size for root in roots) < 28 * 2**20


@pytest.mark.parametrize("name", BUNDLES)
def test_card_metadata_and_config_describe_the_weights(name):
    root = find_bundle(name)
    plan, arguments = load_plan(root), shlex.split(read_training_command(root))
    assert arguments[:3] == ["leanseg", "train", name]
    flags = {flag[2:]: value for flag, value in zip(arguments[5::2], arguments[6::2], strict=True)}
    settings = Config.read(root, overrides=parse_overrides(flags)).parse_settings(TrainingSettings)
    card = (root / CARD).read_text("utf-8")
    assert f"| Length | {settings.max_steps} steps" in card and plan.describe() in card
    # Fine-tuning requires the default network to be the shipped one.
    assert plan.network == ComponentConfig(**describe_network(Config.read(root).build("network")))
    assert json.loads((root / METADATA).read_bytes())["network_data_format"] == build_network_data_format(plan)


def test_fine_tuning_starts_from_the_shipped_weights(phantoms, tmp_path):
    name = "jointloss_retina_fundus"
    train_briefly(name, phantoms["vessels"], tmp_path / "run", init_from=name, max_steps=1, learning_rate=1e-6)
    before, after = load_weights(find_bundle(name)), load_weights(tmp_path / "run")
    for key in (key for key in before if key.endswith("weight")):
        torch.testing.assert_close(after[key], before[key].float(), atol=1e-4, rtol=0)
    assert "terms of the bundle that it started from" in (tmp_path / "run" / CARD).read_text("utf-8")


def test_liver_dice_on_full_range_ct_with_binary_labels(public_data_directory, tmp_path):
    image, label = (
        str(public_data_directory / "liver_ct_hu" / part / "chaos_ct_3.nii.gz") for part in ("images", "labels")
    )
    data = save_json(tmp_path / "list.json", {"test": [{"image": image, "label": label}]})
    assert evaluate_model("cfcn_liver_ct", data, tmp_path / "scores", device="cpu").tables["cases"][0]["dice"] > 0.94


def test_liver_dice_on_ct_that_includes_the_pelvis(public_data_directory, tmp_path):
    (mask,) = predict_masks("cfcn_liver_ct", public_data_directory / "msd_liver_partial/images", tmp_path).masks
    label = load_array(public_data_directory / "msd_liver_partial/labels/liver_0.nii.gz")
    assert compute_dice(load_array(mask) > 0, label > 0) > 0.9


def test_liver_dice_on_512_pixel_dicom_series(public_data_directory, tmp_path):
    directory = public_data_directory / "liver_ct_hu/dicom/CT/3"
    (mask,) = predict_masks("cfcn_liver_ct", directory / "DICOM_anon", tmp_path).masks
    scan = read_image(directory / "DICOM_anon")
    assert scan.shape == (6, 512, 512)
    assert compute_dice(read_label(mask, scan).data > 0, read_label(directory / "Ground", scan).data > 0) > 0.94


@pytest.mark.parametrize(
    ("image", "label"),
    [
        ("STARE/stare-images/im0077.ppm.gz", "STARE/labels-ah/im0077.ah.ppm.gz"),
        ("HRF/images/07_h.jpg", "HRF/manual1/07_h.tif"),
    ],
)
def test_retina_dice_on_other_cameras(image, label, public_data_directory):
    scan = read_image(public_data_directory / image)
    mask = load_predictor("jointloss_retina_fundus", "cpu")(scan).mask
    assert compute_dice(mask > 0, read_label(public_data_directory / label, scan).data[0] > 127) > 0.75


@pytest.mark.parametrize(
    ("name", "transform"),
    [("convcaps_hippocampus_mr", np.flipud), ("cscada_cardiac_mr", np.flipud), ("cscada_cardiac_mr", np.rot90)],
)
def test_mask_is_equivariant_to_mirroring_and_rotation(name, transform, public_data_directory, tmp_path):
    scan = nib.load(public_data_directory / TEST_SCANS[name])
    path = save_volume(tmp_path / "transformed.nii.gz", transform(scan.get_fdata()), scan.affine)
    (mask,) = predict_masks(name, public_data_directory / TEST_SCANS[name], tmp_path / "original").masks
    (transformed,) = predict_masks(name, path, tmp_path / "transformed").masks
    expected, actual = transform(load_array(mask)), load_array(transformed)
    for code in load_plan(find_bundle(name)).classes.output_codes[1:]:
        assert compute_dice(actual == code, expected == code) > 0.9
