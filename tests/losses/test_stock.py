import pytest
import torch
import torch.nn.functional as F
from monai import losses
from torch import nn

from leanseg.errors import InputError
from leanseg.losses import DiceCELoss
from leanseg.losses.stock import adapt_loss


@pytest.mark.parametrize("size", [(6, 5), (3, 6, 5)])
@pytest.mark.parametrize("to_onehot_y", [False, True])
@pytest.mark.parametrize("loss_class", [losses.DiceFocalLoss, losses.TverskyLoss, losses.DiceCELoss])
def test_monai_losses_get_float32_logits_and_their_label_format(loss_class, to_onehot_y, size):
    logits, label = torch.randn(2, 3, *size).bfloat16(), torch.randint(3, (2, *size))
    loss = adapt_loss(loss_class(softmax=True, to_onehot_y=to_onehot_y), 3, len(size))
    with torch.autocast("cpu"):
        actual = loss(logits, label)
    torch.testing.assert_close(actual, loss_class(softmax=True, to_onehot_y=True)(logits.float(), label[:, None]))


def test_cross_entropy_gets_class_indices_and_our_losses_are_not_wrapped():
    logits, label = torch.randn(2, 3, 6, 5), torch.randint(3, (2, 6, 5))
    assert adapt_loss(nn.CrossEntropyLoss(), 3, 2)(logits, label) == F.cross_entropy(logits, label)
    assert adapt_loss(loss := DiceCELoss(), 3, 2) is loss


@pytest.mark.parametrize(
    "loss",
    [
        losses.FocalLoss(),
        losses.DiceLoss(sigmoid=True),
        losses.DiceFocalLoss(softmax=True, include_background=False),
        losses.GeneralizedDiceFocalLoss(softmax=True, to_onehot_y=True),
        nn.BCEWithLogitsLoss(),
    ],
)
def test_valid_losses_train_logits_without_consuming_random_numbers(loss):
    rng_state = torch.get_rng_state()
    adapted_loss = adapt_loss(loss, 2, 2)
    assert torch.equal(rng_state, torch.get_rng_state())
    label, logits = torch.eye(4).long()[None], torch.zeros(1, 2, 4, 4, requires_grad=True)
    assert torch.equal(torch.autograd.grad(adapted_loss(logits, label), logits)[0].argmin(1), label)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (losses.DiceCELoss(to_onehot_y=True), "softmax: true"),
        (losses.DiceFocalLoss(), "softmax: true"),
        (losses.TverskyLoss(), "softmax: true"),
        (losses.TverskyLoss(sigmoid=True, include_background=False), "background logit no gradient"),
        (losses.DiceLoss(softmax=True, reduction="none"), "reduction"),
        (losses.DiceLoss(softmax=True, weight=[1, 2]), "3 classes"),
        (nn.NLLLoss(), "CrossEntropyLoss"),
        (losses.DiceLoss, "loss object"),
    ],
)
def test_losses_that_would_train_incorrectly_are_rejected(loss, message):
    with pytest.raises(InputError, match=message):
        adapt_loss(loss, 3, 2)
