"""Channel matching and file-defined fields of view, in planning and preprocessing."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from hypothesis import given
from hypothesis import strategies as st

from leanseg.bundle.catalog import find_bundle
from leanseg.bundle.config.parsing import Config
from leanseg.bundle.config.settings import TrainingSettings
from leanseg.bundle.runs.preparation import prepare_training
from leanseg.data import LabelSchema, Plan, find_cases
from leanseg.data.planning.preprocessing import preprocess_image
from leanseg.errors import InputError
from leanseg.io import Scan
from tests.helpers import save_2d_image, save_json, save_volume

NAMES = ("T1", "T2*", "T2")
IMAGE = np.random.default_rng(0).integers(255, size=(3, 1, 16, 16), dtype=np.uint8)
PLAN = Plan(
    classes=LabelSchema.from_codes([1]),
    pictures=True,
    channels=3,
    channel_names=NAMES,
    field_pixels=16,
    patch=(16, 16),
    intensity={"name": "PercentileNormalize"},
)


def preprocess_array(data, names=(), plan=PLAN):
    return preprocess_image(Scan(data, None, Path("a.tif"), channel_names=names), plan).image


def plan_training(path, pretrained_plan=None):
    config = Config.read(find_bundle("cscada_coronary_xa"))
    return prepare_training(config, config.parse_settings(TrainingSettings), find_cases(path), pretrained_plan).plan


@given(st.permutations(range(3)), st.sampled_from([str, str.lower, " {} ".format]))
def test_named_channels_give_the_same_input_in_any_order(order, respell):
    names = tuple(respell(NAMES[index]) for index in order)
    assert torch.equal(preprocess_array(IMAGE[order], names), preprocess_array(IMAGE))


@pytest.mark.parametrize("names", [("MR", "MR", "MR"), ("channel 0", "channel 1", "channel 2"), ("C1", "C2", "C3")])
def test_uninformative_names_keep_the_order(names):
    expected = preprocess_array(IMAGE)
    assert torch.equal(preprocess_array(IMAGE, names), expected)
    assert torch.equal(preprocess_array(IMAGE, NAMES, PLAN.model_copy(update={"channel_names": names})), expected)


def test_other_channel_names_are_refused_with_both_lists():
    with pytest.raises(InputError, match=r"a\.tif.*'T1', 'FLAIR', 'T2'.*'T1', 'T2\*', 'T2'"):
        preprocess_array(IMAGE, ("T1", "FLAIR", "T2"))


def test_init_from_keeps_the_pretrained_channel_order(tmp_path):
    save_volume(tmp_path / "image.nii", IMAGE.T.repeat(2, 2))
    save_volume(tmp_path / "label.nii", np.ones((16, 16, 2), np.uint8))

    def write_datalist(names, class_name="lesion"):
        content = {"channel_names": names, "labels": ["background", class_name]}
        return save_json(tmp_path / "list.json", content | {"training": [{"image": "image.nii", "label": "label.nii"}]})

    pretrained = plan_training(write_datalist(NAMES))
    assert pretrained.channel_names == NAMES
    for names, class_name in ((NAMES[::-1], "lesion"), (NAMES[::-1], "organ"), ((), "lesion")):
        assert plan_training(write_datalist(names, class_name), pretrained).channel_names == NAMES
    with pytest.raises(InputError, match=r"list\.json.*'ADC'.*'T2\*'"):
        plan_training(write_datalist(("T1", "T2", "ADC")), pretrained)


@pytest.mark.parametrize("channel_count", [2, 3])
def test_every_stain_of_a_tiff_is_used(tmp_path, channel_count):
    save_2d_image(tmp_path / "labels/a.png", (IMAGE[0, 0] > 127).astype(np.uint8))
    (tmp_path / "images").mkdir()
    tifffile.imwrite(tmp_path / "images/a.tif", IMAGE[:channel_count, 0], imagej=True, metadata={"axes": "CYX"})
    plan = plan_training(tmp_path)
    assert (plan.channels, plan.colour) == (channel_count, "none")


@pytest.mark.parametrize("field_of_view", [False, True])
def test_transparent_pixels_are_outside_the_field_of_view_at_the_same_scale(field_of_view):
    plan = PLAN.model_copy(update={"field_of_view": field_of_view})
    is_opaque = np.pad(np.ones((1, 8, 8), bool), ((0, 0), (4, 4), (4, 4)))
    scan = Scan(np.where(is_opaque, IMAGE // 2, 255), None, Path(), fov_mask=is_opaque)
    result = preprocess_image(scan, plan)
    assert result.image.shape == preprocess_image(replace(scan, fov_mask=None), plan).image.shape
    assert np.array_equal(result.compute_targets(None, plan)["field"], is_opaque)
    assert result.image[:, is_opaque].max() == 1
