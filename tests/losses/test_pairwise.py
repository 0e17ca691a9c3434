import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from leanseg.losses import DiceCELoss, PairwiseDiceLoss, PixelLoss, ProxyLoss, compute_proxy_targets
from leanseg.losses.dice import encode_one_hot

FIRST, SECOND = torch.tensor([[1, 1, 0, 0]]), torch.tensor([[1, 0, 1, 0]])


@pytest.mark.parametrize(
    ("magnitude", "segmentation", "proxy", "cfcn", "c2fcn"),
    [(0, 0.4, 0.95, 2.7, 1.4), (math.log(3), 0.08, 0.514286, 1.188571, 0.771429)],
)
def test_binary_worked_example(magnitude, segmentation, proxy, cfcn, c2fcn):
    target = compute_proxy_targets(FIRST, SECOND, 2)
    assert target.int().argmax(1).tolist() == [[2, 1, 1, 0]]
    z = torch.where(target, magnitude, -magnitude).float()
    s = [
        PairwiseDiceLoss()(torch.where(encode_one_hot(y, 2), magnitude, -magnitude).float(), y) for y in (FIRST, SECOND)
    ]
    p = ProxyLoss(binary_weights=(0.1, 1, 1))(z, FIRST, SECOND)
    assert [*s, p, sum(s) + 2 * p] == pytest.approx([segmentation, segmentation, proxy, cfcn], abs=1e-5)
    assert ProxyLoss()(z, FIRST, SECOND) == pytest.approx(c2fcn, abs=1e-5)


def test_three_class_worked_example():
    a, b = torch.tensor([[0, 1, 1, 2]]), torch.tensor([[0, 1, 2, 0]])
    channels = ["".join(map(str, row)) for row in compute_proxy_targets(a, b, 3)[0].int().tolist()]
    assert channels == ["1000", "0100", "0000", "0001", "0010", "0011"]
    s, p = [PairwiseDiceLoss()(torch.zeros(1, 3, 4), y) for y in (a, b)], ProxyLoss()(torch.zeros(1, 6, 4), a, b)
    assert [*s, p, sum(s) + 2 * p] == pytest.approx([1.4, 1.4, 3.066667, 8.933333], abs=1e-5)


@given(st.integers(3, 6), st.integers(0, 1000))
def test_proxy_targets_are_symmetric_and_account_for_both_labels(num_classes, seed):
    a, b = torch.randint(num_classes, (2, 2, 5, 7), generator=torch.Generator().manual_seed(seed))
    and_channels, xor_channels = compute_proxy_targets(a, b, num_classes).int().chunk(2, 1)
    assert torch.equal(compute_proxy_targets(a, b, num_classes), compute_proxy_targets(b, a, num_classes))
    assert torch.equal(
        encode_one_hot(a, num_classes).int() + encode_one_hot(b, num_classes), 2 * and_channels + xor_channels
    )
    assert not compute_proxy_targets(a, a, num_classes)[:, num_classes:].any()


def test_softmax_proxy_loss_of_a_perfect_output_is_the_entropy_of_the_shared_channels():
    a, b = torch.tensor([[0, 1, 1, 2]]), torch.tensor([[0, 1, 2, 0]])
    perfect = torch.where(compute_proxy_targets(a, b, 3), 30.0, -30.0)
    assert ProxyLoss(softmax=True)(perfect, a, b) == pytest.approx(math.log(2) / 2, abs=1e-5)


def test_dice_and_cross_entropy_equal_monai():
    from monai import losses

    logits, label = torch.randn(3, 4, 6, 5), torch.randint(4, (3, 6, 5))
    monai_loss = losses.DiceCELoss(include_background=False, to_onehot_y=True, softmax=True, batch=True)
    torch.testing.assert_close(DiceCELoss()(logits, label), monai_loss(logits, label[:, None]))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("empty", [False, True])
def test_losses_stay_finite_on_extreme_half_precision_logits(dtype, empty):
    logits = (torch.randn(2, 3, 300, 300).sign() * 6e4).to(dtype).requires_grad_()
    label = torch.randint(1 if empty else 2, (2, 300, 300))
    total = sum(loss(logits, label) for loss in (DiceCELoss(), PairwiseDiceLoss(), PixelLoss()))
    total = total + ProxyLoss()(logits, label, label) + ProxyLoss(softmax=True)(logits, label, label)
    assert total.isfinite() and torch.autograd.grad(total, logits)[0].isfinite().all()
