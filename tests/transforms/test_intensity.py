import numpy as np
import pytest
import torch
from monai.data import MetaTensor
from monai.transforms import Compose, ScaleIntensityRange, ScaleIntensityRangePercentiles
from scipy import ndimage

from leanseg.errors import InputError
from leanseg.transforms import HUWindow, HUWindowd, PercentileNormalize, PercentileNormalized, ZScore
from leanseg.transforms.intensity import is_hounsfield
from tests.helpers import load_array, make_oblique_affine

CT = np.random.default_rng(0).integers(-1000, 1000, (2, 5, 6, 7)).astype(np.float32)


def test_normalizations_match_monai_and_do_not_modify_the_input():
    original = CT.copy()
    np.testing.assert_allclose(HUWindow(-200, 250)(CT), ScaleIntensityRange(-200, 250, 0, 1, True)(CT), atol=1e-6)
    expected = ScaleIntensityRangePercentiles(2, 98, 0, 1, True, channel_wise=True)(CT)
    np.testing.assert_allclose(PercentileNormalize(2, 98)(CT), expected, atol=1e-6)
    np.testing.assert_allclose(ZScore()(CT)[1], (CT[1] - CT[1].mean()) / CT[1].std(), atol=1e-5)
    assert np.array_equal(CT, original)


def test_dictionary_versions_work_in_a_monai_pipeline_and_keep_geometry():
    image = MetaTensor(CT, torch.tensor(make_oblique_affine()))
    result = Compose([HUWindowd("ct"), PercentileNormalized(["mr", "absent"], allow_missing_keys=True)])(
        {"ct": image, "mr": image}
    )
    for key in ("ct", "mr"):
        assert torch.equal(result[key].affine, image.affine) and (result[key].min(), result[key].max()) == (0, 1)


@pytest.mark.parametrize("scaled", [(CT + 1000) / 2000, (CT + 1000) * 0.1275, CT / CT.std(), CT + 1024])
def test_rescaled_ct_is_refused_with_both_ranges(scaled):
    with pytest.raises(InputError, match=rf"from {scaled.min():.4g} to .* -1000 to 1000"):
        HUWindow()(scaled)


def test_a_small_object_on_a_constant_background_is_preserved():
    image = np.zeros((1, 50, 50))
    image[0, 3, 3] = 700
    assert np.array_equal(PercentileNormalize()(image), image / 700)


def make_ct_slice(offset, padding_value, blur_sigma=0):
    """Return air, fat, soft tissue and bone plus ``offset``, with ``padding_value`` outside the circle."""
    radius = np.hypot(*np.mgrid[-64:64, -64:64])
    hounsfield = np.select([radius < 12, radius < 40, radius < 46], [1000, 40, -100], -1000)
    values = hounsfield + offset + np.random.default_rng(0).normal(0, 20, radius.shape)
    return ndimage.gaussian_filter(np.where(radius < 64, values, padding_value), blur_sigma)[None]


@pytest.mark.parametrize("blur_sigma", [0, 0.5])
@pytest.mark.parametrize("padding_value", [-1024, -2000, -3024, -32768])
def test_air_and_not_padding_identifies_hounsfield_units(padding_value, blur_sigma):
    assert HUWindow(-200, 280)(make_ct_slice(0, padding_value, blur_sigma))[0, 64, 90] == pytest.approx(0.5, abs=0.1)
    for offset in (1000, 1024):
        with pytest.raises(InputError, match="Hounsfield units"):
            HUWindow()(make_ct_slice(offset, padding_value, blur_sigma))


@pytest.mark.parametrize("name", ["btcv_ct_windowed", "liver_ct_hu", "msd_liver_partial"])
def test_real_ct_is_hounsfield_only_with_its_intercept(public_data_directory, name):
    values = load_array(min((public_data_directory / name / "images").iterdir()))[::4, ::4].astype(float)
    for offset in (0, 1024):
        padded = np.pad(values + offset, 4, constant_values=-2000)
        for sample in (values + offset, padded, np.quantile(padded, np.linspace(0, 1, 201), method="nearest")):
            assert is_hounsfield(sample) == (offset == 0)
