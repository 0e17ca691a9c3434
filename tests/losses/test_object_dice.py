import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from leanseg.losses import DiceCELoss, ObjectDiceLoss
from leanseg.metrics import score_objects
from leanseg.transforms.objects import label_components
from tests import reference_implementations as reference
from tests.helpers import assert_same_gradients

compute_loss = ObjectDiceLoss().compute_from_probabilities


def test_worked_example():
    y_true, probs = torch.zeros(1, 4, 10, dtype=torch.long), torch.full((1, 4, 10), 0.1)
    y_true[0, 1:3, :3], y_true[0, 1:3, 4:6] = 1, 2
    probs[0, 1:3, :6] = probs[0, 0, 9] = 0.8
    logits, label = torch.stack([1 - probs, probs], 1).log(), (y_true > 0).long()
    assert DiceCELoss(dice=0)(logits, label) == pytest.approx(0.247612, abs=1e-6)
    assert DiceCELoss(cross_entropy=0, smooth=(0, 0), per_image=True)(logits, label) == pytest.approx(
        0.307359, abs=1e-6
    )
    assert ObjectDiceLoss()(logits, y_true) == pytest.approx(0.437243, abs=1e-6)
    expected = torch.zeros(1, 4, 10)
    expected[0, 1:3, :6] = torch.tensor([-0.06067] * 3 + [0.03696] + [0.00755] * 2)
    gradient = torch.autograd.grad(compute_loss(probs.requires_grad_(), y_true), probs)[0]
    torch.testing.assert_close(gradient, expected, atol=1e-5, rtol=0)


@given(st.integers(0, 1000))
def test_equals_a_loop_over_objects_and_for_hard_masks_the_metric(seed):
    noise_maps = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(2, 3, 20, 24)), (0, 0, 1.5, 1.5))
    y_true = torch.tensor(np.stack([label_components(noise > 0.1) for noise in noise_maps[0]])).long() * 3
    probs = torch.tensor(8 * (noise_maps[0] + noise_maps[1]) - 1).sigmoid().requires_grad_()
    assert_same_gradients(compute_loss(probs, y_true), reference.compute_object_dice_loss(probs, y_true), [probs])
    metric = score_objects(label_components(probs[0].detach().numpy() > 0.5), y_true[0].numpy()).summarize()[
        "object_dice"
    ]
    assert compute_loss((probs[:1] > 0.5).float(), y_true[:1]) == pytest.approx(1 - metric, abs=1e-6)


@pytest.mark.parametrize(("probability", "true_id", "expected"), [(0.1, 0, 0), (0.9, 0, 1), (0.1, 1, 1)])
def test_loss_without_objects_has_a_zero_gradient(probability, true_id, expected):
    probs = torch.full((1, 4, 5), probability, requires_grad=True)
    value = compute_loss(probs, torch.full((1, 4, 5), true_id))
    assert value == expected and not torch.autograd.grad(value, probs)[0].any()
