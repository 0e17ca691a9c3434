from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai import inferers
from torch import nn

from leanseg.bundle import load_predictor
from leanseg.data import Case, LabelSchema, Plan
from leanseg.data.labels.label import Label
from leanseg.engine import Predictor
from leanseg.engine.evaluation.scores import Evaluation
from leanseg.engine.inference import predictor
from leanseg.engine.inference.postprocessing import keep_largest_components
from leanseg.engine.inference.quality_checks import run_quality_checks
from leanseg.engine.inference.sliding_window import sliding_window_inference
from leanseg.errors import InputError
from leanseg.io import Scan, read_image, write_mask
from leanseg.networks.conv_bn_fusion import fuse_conv_bn
from tests.helpers import (
    METHODS,
    PHANTOMS,
    build_method,
    compute_dice,
    load_array,
    make_oblique_affine,
    reorient_array,
    run_python,
    save_volume,
)


class Threshold(nn.Module):
    """Segments bright voxels, so that a mask shows only the effect of pre- and postprocessing."""

    def forward(self, image):
        return 8 * torch.cat([0.5 - image, image - 0.5], 1)


def create_threshold_predictor(**fields):
    plan = {
        "classes": LabelSchema.from_table({420: "bright"}),
        "pictures": False,
        "channels": 1,
        "spacing_mm": (1.5, 1.5, 1.5),
        "patch": (16, 16),
        "intensity": {"name": "FixedScale"},
    }
    return Predictor(Plan(**plan | fields), Threshold())


@given(
    shape=st.tuples(*[st.integers(22, 40)] * 3),
    spacing=st.tuples(*[st.floats(0.8, 4)] * 3),
    degrees=st.tuples(*[st.floats(-180, 180)] * 3),
    mirror=st.sampled_from([1, -1]),
    shear=st.floats(0, 0.02),
    patch=st.sampled_from([(16, 16), (64, 48), (8, 16, 16)]),
    plane=st.sampled_from(["axial", "coronal", "sagittal", "acquired"]),
)
def test_any_geometry_survives_reading_preprocessing_inversion_and_writing(
    tmp_path, shape, spacing, degrees, mirror, shear, patch, plane
):
    affine = make_oblique_affine(np.multiply(spacing, (mirror, 1, 1)), degrees)
    affine[:3, 2] += shear * affine[:3, 0]
    box = np.zeros(shape, np.float32)
    box[1 : shape[0] // 2 + 1, 2 : 2 * shape[1] // 3, shape[2] // 3 : -1] = 1
    scan = read_image(save_volume(tmp_path / "scan.nii", box, affine))
    write_mask(create_threshold_predictor(patch=patch, plane=plane)(scan).mask, scan, tmp_path / "mask.nii.gz")
    assert np.array_equal(nib.load(tmp_path / "mask.nii.gz").affine, nib.load(tmp_path / "scan.nii").affine)
    y_pred = load_array(tmp_path / "mask.nii.gz") == 420  # coarser voxels round the box's edges, and must not move it
    shift = abs(np.argwhere(y_pred).mean(0) - np.argwhere(box).mean(0))
    assert compute_dice(y_pred, box > 0) > 0.9 and (shift < np.where(np.less(spacing, 1.5), 1, 0.25)).all()


@given(st.integers(20, 150), st.integers(20, 150), st.floats(0.6, 1.5), st.sampled_from([None, 0.5]))
def test_any_2d_image_keeps_its_geometry_also_through_windows(rows, columns, scale, overlap):
    image = np.zeros((1, 1, rows, columns), np.float32)
    image[..., 2 : rows // 2, columns // 3 : -3] = 1
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(predictor.MAX_WINDOW_SIZE, 2, 64)
        prediction = create_threshold_predictor(pictures=True, picture_scale=scale, overlap=overlap, flip_average=True)(
            Scan(image, None, Path())
        )
    assert compute_dice(prediction.labels > 0, image[0] > 0) > 0.95


@pytest.mark.parametrize("name", ["cfcn_liver_ct", "convcaps_hippocampus_mr"])
def test_a_trained_model_gives_the_same_anatomy_in_any_storage_order_and_despite_nan(
    name, get_trained_bundle, phantoms, tmp_path
):
    model, image = (
        load_predictor(get_trained_bundle(name), "cpu"),
        nib.load(phantoms["abdomen"] / "imagesTs/phantom_05.nii.gz"),
    )
    clean = model(read_image(image.get_filename())).mask.T
    array, affine = reorient_array(image.get_fdata(), image.affine)
    assert np.array_equal(
        model(read_image(save_volume(tmp_path / "a.nii", array, affine))).mask.T, reorient_array(clean, affine)[0]
    )
    array[20, 8, 20] = array[0, 0, 0] = np.nan
    assert (
        reorient_array(clean, affine)[0] != model(read_image(save_volume(tmp_path / "b.nii", array, affine))).mask.T
    ).sum() <= 2


def test_a_gpu_that_is_out_of_memory_gives_the_same_mask(caplog):
    scan, model = (
        Scan(np.random.rand(1, 5, 20, 20).astype(np.float32), make_oblique_affine(), Path()),
        create_threshold_predictor(),
    )
    expected = model(scan).mask

    def raise_out_of_memory(*_):
        raise torch.OutOfMemoryError

    model.device, model._predict_scan = torch.device("cuda"), raise_out_of_memory
    assert np.array_equal(model(scan).mask, expected) and "predicted on the CPU" in caplog.text


@pytest.mark.parametrize(
    ("scan", "cause"),
    [
        (Scan(np.ones((3, 4, 5, 6)), np.eye(4), Path("cine.nii")), r"cine\.nii: has the shape 6 x 5 x 4 x 3"),
        (Scan(np.ones((1, 1, 5, 6)), None, Path("a.png")), "trained on volumes"),
        (Scan(np.ones((1, 40, 50, 60)), np.diag([1e3, 1e3, 1e3, 1]), Path("a.nii")), "Check the spacing"),
    ],
)
def test_scans_incompatible_with_the_plan_are_refused(scan, cause):
    with pytest.raises(InputError, match=cause):
        create_threshold_predictor()(scan)


def test_smaller_components_are_removed_and_reported():
    image = np.zeros((1, 4, 20, 20), np.float32)
    image[0, :, 2:8, 2:8] = image[0, :, 12:15, 12:16] = 1
    prediction = create_threshold_predictor(postprocessing={"keep_largest": [1]})(
        Scan(image, np.diag([1.5, 1.5, 1.5, 1]), Path())
    )
    assert prediction.sizes[1] == 4 * 36 and "25% of what looked like bright" in run_quality_checks(prediction)[0]


def test_a_scribble_decides_which_component_is_kept():
    foreground, scribble = torch.zeros(1, 20, 20), np.full((1, 20, 20), -1)
    foreground[0, 2:8, 2:8] = foreground[0, 12:15, 12:16] = scribble[0, 13, 13] = 1
    probabilities = torch.stack([1 - foreground, foreground])
    plan = create_threshold_predictor(postprocessing={"keep_largest": [1]}).plan
    assert keep_largest_components(probabilities, plan, scribble) == {1: 0.75}
    assert probabilities[1].sum() == probabilities[1, 0, 12:15, 12:16].sum() == 12


def test_a_miss_counts_against_every_score():
    model, image = create_threshold_predictor(), np.zeros((1, 2, 4, 4), np.float32)
    image[0, 0, :2] = 1
    evaluation, y_true = Evaluation(model.plan), Label((image[0] > 0).astype(np.uint8))
    for name, data in (("found", image), ("missed", 0 * image)):
        evaluation.add_case(
            name, Case((Path(name),), patient="one"), model(Scan(data, np.diag([1.5, 1.5, 1.5, 1]), Path())), y_true
        )
    mean = evaluation.build_tables()["summary"][0]
    assert [mean[name] for name in ("dice", "global_dice", "assd_mm", "hd95_mm", "missed")] == pytest.approx(
        [0.5, 2 / 3, 4.5, 4.5, 1]
    )
    assert [(row["cases"], row["dice"]) for row in evaluation.build_tables()["patients"]] == [(2, 0.5)]


@pytest.mark.parametrize(
    ("change", "flag"),
    [
        (lambda scan: {}, None),
        (lambda scan: {"modality": "MR"}, "this is MR"),
        (lambda scan: {"has_orientation": False}, "left and right may be wrong"),
        (
            lambda scan: {"data": np.minimum(scan.data, -20) + (scan.data > 400) * 500},
            "Nothing was found of: small organ",
        ),
        (lambda scan: {"data": scan.data + 250}, "intensities are distributed differently"),
        (lambda scan: {"affine": scan.affine * (1, 1, 4, 1)}, "Implausible size of large organ"),
        (lambda scan: {"data": scan.data + np.random.default_rng(0).normal(0, 120, scan.data.shape)}, "Low confidence"),
    ],
)
def test_quality_flags(change, flag, get_trained_bundle, phantoms):
    from dataclasses import replace

    scan = read_image(phantoms["abdomen"] / "imagesTs/phantom_05.nii.gz")
    flags = run_quality_checks(
        load_predictor(get_trained_bundle("cfcn_liver_ct"), "cpu")(replace(scan, **change(scan)))
    )
    assert any(flag in text for text in flags) if flag else flags == []


@given(
    st.lists(st.tuples(st.integers(5, 40), st.integers(8, 20)), min_size=2, max_size=3),
    st.floats(0, 0.7),
    st.booleans(),
)
def test_sliding_window_matches_monai(sides, overlap, gaussian):
    size, window = zip(*sides, strict=True)
    images = torch.rand(2, 1, *size)

    def run(batch):
        return torch.cat([batch.cumsum(-1), batch.flip(-2)], 1)

    expected = inferers.sliding_window_inference(
        images, window, 3, run, overlap, "gaussian" if gaussian else "constant"
    )
    torch.testing.assert_close(
        sliding_window_inference(images, run, window, 5, overlap, gaussian), expected, atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize(
    ("name", "variant", "paper"),
    [
        *((name, "default", paper) for name in METHODS for paper in (False, True)),
        *(("c2fcn_abdomen_mr", variant, False) for variant in ("c2fcn_plus", "unet", "siamfcn")),
    ],
)
def test_fusing_batch_norm_changes_no_output(name, variant, paper, phantoms):
    method = build_method(name, phantoms[PHANTOMS[name]], paper, variant=variant)[0]
    network, plan = method.network.eval(), method.labeled.plan
    for layer in network.modules():
        if isinstance(layer, torch.nn.BatchNorm2d | torch.nn.BatchNorm3d):
            for values in (layer.running_mean, layer.running_var, layer.weight.data, layer.bias.data):
                values.add_(torch.rand_like(values) / 4)
    image = torch.rand(1, plan.in_channels, *[16] * plan.spatial_dims)
    torch.testing.assert_close(fuse_conv_bn(network)(image), network(image), atol=1e-4, rtol=1e-3)


def test_prediction_does_not_import_monai(tmp_path):
    saved = Path(__file__).parents[2] / "bundle/format_1"
    scan = next((saved / "data").glob("images*/*"))
    code = "import sys; from leanseg.cli import main; main(); sys.exit('monai' in sys.modules)"
    assert run_python("-c", code, "predict", saved, scan, tmp_path).returncode == 0
