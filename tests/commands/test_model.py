"""``leanseg.load_model`` on every input type."""

import json
import re
import shutil
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from monai.data import MetaTensor
from monai.transforms import LoadImage, Orientation
from PIL import Image

import leanseg
from leanseg import InputError
from leanseg.bundle.card import build_metadata, describe_input_channels
from tests.helpers import (
    load_array,
    make_oblique_affine,
    reorient_array,
    run_python,
    save_2d_image,
    save_volume,
)

LIVER, GLANDS = "cfcn_liver_ct", "prs2_gland_histology"
AFFINE = make_oblique_affine((-3.0, -4.0, 7.0), (4, -6, 9))


@pytest.fixture(scope="module")
def model(get_trained_bundle):
    return leanseg.load_model(get_trained_bundle(LIVER), "cpu")


@pytest.fixture(scope="module")
def volume(get_trained_bundle, phantoms, tmp_path_factory):
    """An oblique, anisotropic ``(i, j, k)`` array, its file, and the result of ``predict_masks`` for that file."""
    directory = tmp_path_factory.mktemp("volume")
    array = load_array(phantoms["abdomen"] / "imagesTs/phantom_05.nii.gz")[:, :, 6:10].astype(np.float32)
    array.flags.writeable = False
    path = save_volume(directory / "ct.nii.gz", array, AFFINE)
    result = leanseg.predict_masks(get_trained_bundle(LIVER), path, directory / "masks", device="cpu")
    mask = load_array(result.masks[0])
    assert set(np.unique(mask)) == {0, 1, 2} and not np.array_equal(mask, mask[::-1])
    return array, path, mask, result


def test_path_gives_the_result_of_predict_masks(model, volume):
    _, path, expected, command_result = volume
    result = model(str(path))
    assert np.array_equal(result.mask.dataobj, expected) and np.allclose(result.mask.affine, AFFINE, atol=1e-4)
    volumes_ml = np.bincount(expected.ravel())[1:] * 3 * 4 * 7 / 1000
    assert result.volumes == pytest.approx(dict(zip(["large organ", "small organ"], volumes_ml, strict=True)), rel=1e-4)
    assert (result.volume_unit, result.instance_count) == ("ml", None)
    assert result.confidence == pytest.approx(command_result.volumes[0]["confidence"], abs=1e-3)
    assert result.quality_flags == command_result.warnings["ct"]


def test_nibabel_mask_is_saved_without_the_scaling_of_the_image(model, volume, tmp_path):
    array, _, expected, _ = volume
    image = nib.Nifti2Image((array * 2 + 100).astype(np.int16), AFFINE)
    image.header.set_slope_inter(0.5, -50)
    nib.save(image, tmp_path / "scaled.nii")
    image = nib.load(tmp_path / "scaled.nii")
    nib.save(model(image).mask, tmp_path / "mask.nii")
    mask = nib.load(tmp_path / "mask.nii")
    assert type(mask) is nib.Nifti2Image and mask.get_data_dtype() == np.uint8 and image.get_data_dtype() == np.int16
    assert np.array_equal(mask.get_fdata(), expected) and np.array_equal(mask.affine, image.affine)


def test_simpleitk_mask_has_the_geometry_of_the_image(model, volume):
    _, path, expected, _ = volume
    image = sitk.ReadImage(path)
    mask = model(image).mask
    assert np.array_equal(sitk.GetArrayFromImage(mask).T, expected)
    assert mask.IsSameImageGeometryAs(image)


@pytest.mark.parametrize("ensure_channel_first", [False, True])
def test_meta_tensor_mask_can_be_inverted(ensure_channel_first, model, volume):
    _, path, expected, _ = volume
    image = LoadImage(ensure_channel_first=ensure_channel_first)(path)
    if ensure_channel_first:
        transform = Orientation("ILP", labels=None)
        image = transform(image)
        mask = transform.inverse(model(image).mask)[0]
        assert len(image.applied_operations) == 1
    else:
        mask = model(image).mask
    assert isinstance(mask, MetaTensor) and np.array_equal(mask, expected)
    assert np.allclose(mask.affine, AFFINE, atol=1e-4)


def test_meta_tensor_in_lps_space(model, volume):
    array, _, expected, _ = volume
    image = MetaTensor(array.copy(), torch.tensor(np.diag([-1, -1, 1, 1]) @ AFFINE), meta={"space": "LPS"})
    assert np.array_equal(model(image).mask, expected)


@settings(max_examples=6)
@given(st.permutations(range(3)), st.tuples(*[st.sampled_from([-1, 1])] * 3))
def test_array_in_any_axis_order_gives_the_same_mask(model, volume, order, signs):
    array, _, expected, _ = volume
    reoriented, affine = reorient_array(array, AFFINE, order, signs)
    expected = reorient_array(expected, AFFINE, order, signs)[0]
    assert np.array_equal(model(reoriented, affine=affine).mask, expected)
    spacing, orientation = nib.affines.voxel_sizes(affine), "".join(nib.aff2axcodes(affine))
    mask = model(torch.tensor(reoriented.copy())[None], spacing=spacing, orientation=orientation).mask
    assert type(mask) is torch.Tensor and np.array_equal(mask, expected)


def test_spacing_alone_means_ras_and_is_flagged(model, volume):
    array, _, expected, command_result = volume
    result = model(array[::-1, ::-1], spacing=(3, 4, 7))
    assert np.array_equal(result.mask, expected[::-1, ::-1])
    (flag,) = set(result.quality_flags) - set(command_result.warnings["ct"])
    assert "left and right" in flag


def test_non_finite_voxels_are_replaced_in_a_copy(model, volume):
    array = volume[0].copy()
    array[0, 0, 0] = np.nan
    assert model(array, affine=AFFINE).mask.any() and np.isnan(array[0, 0, 0])


@pytest.mark.parametrize(
    ("image", "options", "message"),
    [
        (np.zeros((8, 9, 4)), {}, "needs either affine=, or spacing="),
        (np.zeros((8, 9, 4)), {"spacing": (1, 1, 1), "affine": np.eye(4)}, "needs either"),
        (np.zeros((4, 8, 9)), {"spacing": (5, 1, 1)}, "slice axis is not the last"),
        (np.zeros((8, 9, 4)), {"spacing": (1, -1, 1)}, "3 positive numbers"),
        (np.zeros((8, 9, 4)), {"spacing": (1, 1, 1), "orientation": "RLS"}, "one letter from each"),
        (np.zeros((8, 9, 4)), {"affine": np.eye(3)}, "4 x 4 matrix"),
        (np.zeros((1, 8, 9, 1)), {"affine": np.eye(4)}, "Pass channel_axis="),
        (np.zeros((1, 1, 8, 9, 4)), {"affine": np.eye(4)}, "no batch axis"),
        (np.zeros((8, 9, 4), complex), {"affine": np.eye(4)}, "real numbers"),
        (MetaTensor(torch.zeros(1, 8, 9, 4)), {}, "identity affine"),
        (nib.Nifti1Image(np.zeros((8, 9, 4)), np.eye(4)), {"spacing": (1, 1, 1)}, "has its own geometry"),
        (["a.nii", "b.nii"], {}, "once for each image"),
        ({"CT": "a.nii"}, {}, "no names"),
        (3, {}, "type builtins.int"),
    ],
)
def test_undetermined_inputs_are_refused(image, options, message, model):
    with pytest.raises(InputError, match=message):
        model(image, **options)


def test_2d_input_types_give_the_same_instances(get_trained_bundle, phantoms, tmp_path):
    root = get_trained_bundle(GLANDS)
    pixels = np.array(Image.open(min((phantoms["glands"] / "imagesTs").iterdir())))[:, :-24]
    path = save_2d_image(tmp_path / "glands.png", pixels)
    expected = load_array(*leanseg.predict_masks(root, path, tmp_path / "masks", device="cpu").masks)
    model = leanseg.load_model(root, "cpu")
    result = model(path)
    assert result.instance_count == expected.max() > 0
    assert (result.volumes, result.volume_unit) == ({"gland": np.count_nonzero(expected)}, "px")
    masks = {
        "path": result.mask,
        "array": model(pixels).mask,
        "tensor": model(torch.tensor(pixels).permute(2, 0, 1)).mask,
        "SimpleITK": sitk.GetArrayFromImage(model(sitk.ReadImage(path)).mask),
        "channel last": model(LoadImage()(path)).mask.numpy()[..., 0].T,
        "channel first": model(LoadImage(ensure_channel_first=True)(path)).mask.numpy()[0].T,
        "rows first": model(LoadImage(reverse_indexing=False)(path)).mask.numpy()[..., 0],
    }
    assert [name for name, mask in masks.items() if not np.array_equal(mask, expected)] == []


def test_channels_are_matched_by_name(get_trained_bundle, volume, tmp_path):
    root = shutil.copytree(get_trained_bundle(LIVER), tmp_path / "bundle")
    plan = json.loads((root / "models/plan.json").read_text())
    plan |= {"channels": 3, "context": 0, "channel_names": ["T1", "FLAIR", "$dose"]}
    (root / "models/plan.json").write_text(json.dumps(plan))
    model, (array, path, _, _) = leanseg.load_model(root, "cpu"), volume
    arrays = [array, array + 20, array - 10]
    expected = model(np.stack(arrays), affine=AFFINE).mask
    flair, dose = (nib.Nifti1Image(*reorient_array(channel, AFFINE)) for channel in arrays[1:])
    assert np.array_equal(model({"$dose": dose, "flair": flair, "T1": path}).mask.dataobj, expected)
    assert not np.array_equal(model([path, dose, flair]).mask.dataobj, expected)
    with pytest.raises(InputError, match=r"the model takes \['T1', 'FLAIR'"):
        model({"T1": path, "T2": flair, "$dose": dose})

    image_format = build_metadata({}, model.plan)["network_data_format"]["inputs"]["image"]
    assert image_format["channel_def"] == {"0": "T1", "1": "FLAIR", "2": " $dose"}  # MONAI would evaluate "$dose"
    assert "| 1 | FLAIR |" in describe_input_channels(model.plan)


def test_import_does_not_load_heavy_packages():
    process = run_python("-c", "import sys, leanseg; leanseg.InputError; print({'torch', 'numpy'} & set(sys.modules))")
    assert process.stdout.strip() == "set()", process.stderr


def test_documented_examples_run(phantoms, volume, tmp_path, monkeypatch):
    assert all(callable(getattr(leanseg, name)) for name in leanseg.__all__)
    text = (Path(__file__).parents[2] / "docs/python-api.md").read_text("utf-8")
    shutil.copytree(phantoms["abdomen"], tmp_path / "DATA")
    shutil.copy(volume[1], tmp_path)
    monkeypatch.chdir(tmp_path)
    for example in re.findall(r"(?s)```python\n(.*?)```", text):
        exec(example, {})
    assert load_array(tmp_path / "liver.nii.gz").shape == volume[0].shape and (tmp_path / "model.zip").is_file()
