import numpy as np
import pytest
import torch

from leanseg.data import phantoms
from leanseg.losses import PixelLoss, SegmentLoss
from leanseg.transforms import VesselSegments
from tests import reference_implementations as reference
from tests.helpers import assert_same_gradients

LINE = np.s_[8, 4:12]


def make_mask(*regions):
    array = np.zeros((16, 16), bool)
    for region in regions:
        array[region] = True
    return array


def make_targets(*labels):
    ranges, skeleton = (
        torch.tensor(np.stack(side)).long() for side in zip(*map(VesselSegments(), labels), strict=True)
    )
    return torch.tensor(np.stack(labels)).long(), ranges, skeleton


@pytest.mark.parametrize(
    ("regions", "reference_mode", "predicted_mode", "pixel"),
    [
        ([LINE], (0, 0.028357), (0, 0.028357), 0.013170),
        ([np.s_[7:10, 4:12]], (2, 0.202594), (1, 0.139507), 0.026903),
        ([np.s_[8, 4:10]], (0.25, 0.049278), (1, 0.070844), 0.028619),
        ([], (1, 0.153240), (1, 0.153240), 0.074967),
        ([LINE, np.s_[0, 0]], (0, 0.031872), (0, 0.031872), 0.014028),
    ],
)
def test_worked_examples(regions, reference_mode, predicted_mode, pixel):
    label, ranges, skeleton = make_targets(make_mask(LINE))
    assert ranges.count_nonzero() == 94
    y_pred = torch.tensor(make_mask(*regions))[None]
    probs = torch.where(y_pred, 0.9, 0.1)
    logits = torch.stack([1 - probs, probs], 1).log()
    for mode, expected in (("reference", reference_mode), ("predicted", predicted_mode)):
        loss = SegmentLoss(mode=mode)
        mismatch = loss.compute_mismatch(y_pred, label > 0, ranges, skeleton)[0, 8, 8]
        assert (mismatch, loss(logits, label, ranges, skeleton)) == pytest.approx(expected, abs=2e-6)
    assert PixelLoss()(logits, label) == pytest.approx(pixel, abs=2e-6)


@pytest.mark.parametrize("mode", ["reference", "predicted"])
def test_a_perfect_prediction_of_real_vessels_has_no_mismatch(public_data_directory, mode):
    from PIL import Image

    label, ranges, skeleton = make_targets(
        np.array(Image.open(public_data_directory / "CHASE_DB1/Image_01L_1stHO.png"))[300:600, 300:650]
    )
    assert ranges.max() > 100
    assert not SegmentLoss(mode=mode).compute_mismatch(label > 0, label > 0, ranges, skeleton).any()


@pytest.mark.parametrize("mode", ["reference", "predicted"])
def test_equals_a_loop_over_segments_on_crops(mode):
    rng = np.random.default_rng(0)
    full_targets = make_targets(*(phantoms.make_vessel_phantom(rng)[1] for _ in range(3)))
    assert (
        not SegmentLoss(mode=mode).compute_mismatch(full_targets[0] > 0, full_targets[0] > 0, *full_targets[1:]).any()
    )
    label, ranges, skeleton = (array[:, 20:70, 35:80] for array in full_targets)
    logits = (torch.stack([1 - label, label], 1) * 2 + torch.randn(3, 2, 50, 45)).double().requires_grad_()
    fov_mask = (torch.rand(label.shape) > 0.1).long()
    actual = SegmentLoss(mode=mode)(logits, label, ranges, skeleton, fov_mask)
    assert_same_gradients(
        actual, reference.compute_segment_loss(logits, label, ranges, skeleton, fov_mask, mode), [logits]
    )


def test_without_a_field_of_view_the_losses_are_zero():
    label, ranges, _ = make_targets(make_mask(LINE))
    logits, fov_mask = torch.randn(1, 2, 16, 16), torch.zeros_like(label)
    assert SegmentLoss()(logits, label, ranges, fov_mask=fov_mask) == PixelLoss()(logits, label, fov_mask) == 0
