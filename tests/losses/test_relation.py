import pytest
import torch

from leanseg.losses import compute_relation_loss
from tests import reference_implementations as reference
from tests.helpers import assert_same_gradients


def test_worked_example_with_detached_targets():
    rows = torch.tensor([[[1.0, 0], [0, 1]], [[2, 0], [0, 0]]], requires_grad=True)
    loss = compute_relation_loss(rows.transpose(1, 2))
    assert loss.item() == pytest.approx(0.016566, abs=1e-6)
    gradient = torch.autograd.grad(loss, rows)[0][0]
    torch.testing.assert_close(gradient, torch.tensor([[-0.0103, 0], [-0.0144, 0]]), atol=5e-5, rtol=0)


def test_one_attention_call_equals_the_relation_matrices():
    features = torch.randn(6, 8, 5, 7, dtype=torch.float64).relu().requires_grad_()
    assert_same_gradients(compute_relation_loss(features), reference.compute_relation_loss(features), [features], 1e-12)


def test_stays_in_float32_under_autocast():
    features = (3 * torch.rand(4, 64, 4, 4)).bfloat16()
    with torch.autocast("cpu"):
        mixed = compute_relation_loss(features)
    assert mixed == compute_relation_loss(features.float())
