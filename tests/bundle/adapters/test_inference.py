"""The entries of the inference and evaluation configs, under MONAI's runner and as MONAI Label calls them."""

import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from monai.bundle import ConfigParser, run
from monai.data import DataLoader, Dataset
from monai.inferers import SlidingWindowInferer
from PIL import Image
from scipy import ndimage

from leanseg import InputError
from leanseg.bundle import LoadScand, PlanInferer
from leanseg.bundle.adapters.pipeline import Pipeline
from leanseg.bundle.catalog import find_bundle
from leanseg.bundle.config.capture import CAPTURE_YAML
from tests.helpers import load_array, read_csv_rows, save_2d_image, save_json, save_volume

CODES = np.array([0, 6, 9])


@pytest.fixture(autouse=True)
def _restore_sys_path(monkeypatch):
    """MONAI's runner adds each bundle to ``sys.path``."""
    monkeypatch.setattr(sys, "path", sys.path.copy())


def edit_inference_yaml(root, **entries):
    path = root / "configs/inference.yaml"
    path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text().replace(CAPTURE_YAML, "")) | entries) + CAPTURE_YAML)


def make_threshold_bundle(root, name, weight, bias, **plan_fields):
    """Copy a shipped bundle and replace its network by a 1 x 1 convolution, whose masks are known exactly."""
    shutil.copytree(find_bundle(name), root, ignore=shutil.ignore_patterns("model.pt"))
    weight = torch.tensor(weight, dtype=torch.float32)
    torch.save({"weight": weight[..., None, None], "bias": torch.tensor(bias)}, root / "models/model.pt")
    plan = json.loads((root / "models/plan.json").read_text())
    plan["reference"]["sizes"] *= len(bias) - 1
    save_json(root / "models/plan.json", plan | {"postprocessing": {}, "flip_average": False} | plan_fields)
    channels = {"in_channels": weight.shape[1], "out_channels": len(weight)}
    edit_inference_yaml(root, network_def={"_target_": "torch.nn.Conv2d", "kernel_size": 1, **channels})
    return root


@pytest.fixture
def bundle(tmp_path):
    """Class 1 is about 75 HU and class 2 about 275 HU."""
    classes = {"names": ["background", "organ", "lesion"], "codes": CODES[:, None].tolist()}
    plan_fields = {"classes": classes, "context": 0, "spacing_mm": [5, 2, 2], "patch": [16, 16]}
    return make_threshold_bundle(tmp_path / "bundle", "cfcn_liver_ct", [[0], [20], [40]], [0, -5.0, -20], **plan_fields)


@pytest.fixture
def indices(tmp_path):
    """Write ``ct.nii.gz`` and return its class indices: two blocks, a one-voxel hole and a two-voxel island."""
    indices = np.zeros((24, 20, 5), np.uint8)
    indices[2:10, 3:12, 1:4], indices[14:20, 4:9, 1:3] = 1, 2
    indices[5, 6, 2], indices[20:22, 17, 3] = 0, 1
    save_volume(tmp_path / "ct.nii.gz", np.int16([-1000, 75, 275])[indices], np.diag([2, 2, 5, 1]))
    return indices


def run_inference(root, image_name="ct.nii.gz", **overrides):
    out = root.parent / "masks"
    config_file = str(root / "configs/inference.yaml")
    run("inference", config_file=config_file, input=str(root.parent / image_name), output_dir=str(out), **overrides)
    return load_array(*out.glob("*_seg.*"))


def serve_request(root, path):
    """Build and call the entries of the config that MONAI Label prefers, as its bundle app does."""
    parser = ConfigParser()
    parser.read_config(root / "configs/inference.json")
    parser["bundle_root"] = str(root)
    data = parser.get_parsed_content("preprocessing")({"image": str(path), "image_path": str(path)})
    mask = parser.get_parsed_content("inferer")(data["image"][None], parser.get_parsed_content("network_def"))[0]
    assert mask.shape == data["image"].meta["spatial_shape"] and mask.dtype == torch.uint8
    return mask.numpy()


def make_compose_config(*transforms):
    return {"_target_": "Compose", "transforms": list(transforms)}


def make_postprocessing_config(target, **arguments):
    return {"postprocessing": make_compose_config({"_target_": target, "keys": "pred", **arguments})}


def make_preprocessing_config(target, **arguments):
    reader = {"_target_": "leanseg.bundle.LoadScand", "keys": "image"}
    return {"preprocessing": make_compose_config(reader, {"_target_": target, "keys": "image", **arguments})}


@pytest.mark.parametrize(
    ("entries", "region", "index"),
    [
        ({}, np.s_[0, 0, 0], 0),
        (make_postprocessing_config("FillHolesd"), np.s_[5, 6, 2], 1),
        (make_postprocessing_config("KeepLargestConnectedComponentd", applied_labels=[1]), np.s_[20:22, 17, 3], 0),
        (make_postprocessing_config("RemoveSmallObjectsd", min_size=5), np.s_[20:22, 17, 3], 0),
        (
            make_preprocessing_config("ThresholdIntensityd", threshold=200, above=False, cval=75),
            np.s_[14:20, 4:9, 1:3],
            1,
        ),
        ({"inferer": {"_target_": "SlidingWindowInferer", "roi_size": [8, 8]}}, np.s_[0, 0, 0], 0),
    ],
)
def test_yaml_edit_changes_masks_volumes_scores_and_proposals(entries, region, index, bundle, indices, tmp_path):
    edit_inference_yaml(bundle, **entries)
    indices[region] = index
    assert np.array_equal(run_inference(bundle), CODES[indices])
    volumes_ml = [float(row["volume_ml"]) for row in read_csv_rows(tmp_path / "masks/volumes.csv")]
    assert volumes_ml == pytest.approx(np.bincount(indices.ravel(), minlength=3)[1:] * 0.02)
    assert np.array_equal(serve_request(bundle, tmp_path / "ct.nii.gz"), indices)

    datalist = save_json(tmp_path / "list.json", {"test": [{"image": "ct.nii.gz", "label": "masks/ct_seg.nii.gz"}]})
    run(config_file=str(bundle / "configs/evaluate.yaml"), datalist=str(datalist), output_dir=str(tmp_path / "scores"))
    assert float(read_csv_rows(tmp_path / "scores/cases.csv")[0]["dice"]) == 1


def test_documented_overlay_fills_holes_and_removes_islands(bundle, indices):
    overlay = re.search(r"(?s)```yaml\n(.*?)```", (Path(__file__).parents[3] / "docs/zoo.md").read_text("utf-8"))[1]
    indices[5, 6, 2], indices[20:22, 17, 3] = 1, 0
    assert np.array_equal(run_inference(bundle, **yaml.safe_load(overlay)), CODES[indices])


def test_stock_inferer_determines_the_windows(bundle, indices, tmp_path):
    network, window_shapes = torch.nn.Conv2d(1, 3, 1), set()
    network.register_forward_pre_hook(lambda _, inputs: window_shapes.add(inputs[0].shape))
    (batch,) = DataLoader(Dataset([{"image": str(tmp_path / "ct.nii.gz")}], LoadScand("image")))
    PlanInferer(bundle, pipeline=Pipeline(inferer=SlidingWindowInferer((8, 12))))(batch["image"], network)
    assert window_shapes == {(1, 1, 8, 12)}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"postprocesing": make_compose_config()}, "Did you mean 'postprocessing'"),
        (make_postprocessing_config("FillHolesd", conectivity=1), "connectivity"),
        (make_postprocessing_config("AsDiscreted", argmax=True), "already a one-channel mask"),
        (make_postprocessing_config("Flipd"), "Flipd cannot be used"),
        (make_postprocessing_config("FillHolesd", keys="label"), "do not include 'pred'"),
        (make_postprocessing_config("FillHolesd", applied_labels=[6]), "class indices, not label codes"),
        (make_postprocessing_config("Lambdad", func="$lambda mask: mask * 4"), "only the class indices 0 to 2"),
        ({"postprocessing": {"_target_": "FillHoles"}}, "expected a dictionary transform"),
        (make_preprocessing_config("Orientationd", axcodes="LPS", labels=None), "the plan reorients"),
        (make_preprocessing_config("Lambdad", func="$lambda image: image[:, 2:]"), "changed the image's shape"),
        ({"inferer": {"_target_": "SlidingWindowInferer", "roi_size": [8, 8, 8]}}, "The network is 2D"),
        ({"inferer#bundle_root": "other"}, "inferer#bundle_root cannot be changed"),
        ({"network_def#kernel_size": 3}, "cannot load the bundle's weights"),
        ({"dataset#data": [{"image": "ct.nii.gz"}]}, "'dataset' cannot be changed"),
        ({"handlers": [{"_target_": "StatsHandler"}]}, "apply only to training"),
    ],
)
def test_unusable_entries_are_refused(overrides, message, bundle, indices, tmp_path):
    with pytest.raises(SystemExit, match=message):
        run_inference(bundle, **overrides)
    assert not list(tmp_path.glob("masks/*_seg.*"))


def test_unusable_yaml_entry_is_refused_in_monai_label(bundle, indices, tmp_path):
    edit_inference_yaml(bundle, **make_preprocessing_config("Flipd"))
    with pytest.raises(RuntimeError) as error:
        serve_request(bundle, tmp_path / "ct.nii.gz")
    assert isinstance(error.value.__cause__, InputError) and "Flipd" in str(error.value.__cause__)


@pytest.fixture
def instance_bundle(tmp_path):
    """Bright pixels are foreground, and each object is grown by 2 pixels."""
    plan_fields = {"picture_scale": 1, "postprocessing": {"margin": 2}}
    weight = [[0, 0, 0], [20, 0, 0]]
    return make_threshold_bundle(tmp_path / "bundle", "prs2_gland_histology", weight, [0, -10.0], **plan_fields)


def make_instance_image():
    """Return two objects that touch once they are grown, and a small third one."""
    pixels = np.zeros((40, 56), np.uint8)
    pixels[4:16, 4:16] = pixels[4:16, 19:30] = pixels[30:32, 48:50] = 255
    return pixels


def test_postprocessing_keeps_touching_instances_apart(instance_bundle, tmp_path):
    path = save_2d_image(tmp_path / "glands.png", make_instance_image())
    edit_inference_yaml(instance_bundle, **make_postprocessing_config("RemoveSmallObjectsd", min_size=60))
    ids = run_inference(instance_bundle, path.name)
    assert (ids[10, 10], ids[10, 25], ids.max()) == (1, 2, 2) and ndimage.label(ids)[1] == 1
    proposal = serve_request(instance_bundle, path).T
    assert proposal.max() == 1 and ndimage.label(proposal, np.ones((3, 3)))[1] == 2
    assert not proposal[ids == 0].any() and proposal.sum() > 0.95 * np.count_nonzero(ids)


@pytest.mark.parametrize("exif_orientation", [3, 6])
def test_proposal_is_on_the_stored_grid_of_a_rotated_image(exif_orientation, instance_bundle, tmp_path):
    pixels, exif = make_instance_image(), Image.Exif()
    exif[0x0112] = exif_orientation
    proposal = serve_request(instance_bundle, save_2d_image(tmp_path / "glands.jpg", pixels, exif=exif)).T
    assert proposal[pixels > 0].all() and not proposal[~ndimage.binary_dilation(pixels, iterations=3)].any()
