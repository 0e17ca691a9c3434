import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai.losses import DiceFocalLoss

from leanseg.data.labels.label import UNKNOWN, Label, build_class_table
from leanseg.losses import DiceCELoss, MarginLoss, ObjectDiceLoss, PairwiseDiceLoss, ProxyLoss
from leanseg.losses.partial import ClassMerger, PartialLabelLoss
from leanseg.losses.stock import StockLoss

CLASS_SETS = (frozenset({0, 2, 3}), frozenset({1, 2}))
LOSSES = [
    DiceCELoss(),
    DiceCELoss(per_image=True),
    PairwiseDiceLoss(),
    StockLoss(DiceFocalLoss(to_onehot_y=True, softmax=True)),
]


def wrap_loss(loss, class_sets=CLASS_SETS):
    return PartialLabelLoss(loss, ClassMerger(torch.from_numpy(build_class_table(4, class_sets))))


def make_inputs(seed, min_value):
    generator = torch.Generator().manual_seed(seed)
    logits = 3 * torch.randn(2, 4, 6, 7, generator=generator, dtype=torch.float64)
    return logits.requires_grad_(), torch.randint(min_value, 4, (2, 6, 7), generator=generator)


def test_worked_example():
    logits = torch.tensor([0.1, 0.2, 0.3, 0.4]).log()[None, :, None].repeat(1, 1, 4)
    loss = wrap_loss(DiceCELoss(dice=0))(logits, torch.tensor([[3, UNKNOWN, -2, -3]]))
    assert float(loss) == pytest.approx(-np.log([0.4, 0.1 + 0.3 + 0.4, 0.2 + 0.3]).mean())


@given(st.integers(0, 999), st.sampled_from(LOSSES), st.sampled_from([(), CLASS_SETS]))
def test_unknown_voxels_have_exactly_no_gradient(seed, loss, class_sets):
    logits, label = make_inputs(seed, -1 - len(class_sets))
    (gradient,) = torch.autograd.grad(wrap_loss(loss, class_sets)(logits, label), logits)
    has_gradient = gradient.ne(0).any(1)
    assert torch.equal(has_gradient, label != UNKNOWN)


@given(st.integers(0, 999), st.sampled_from(LOSSES))
def test_whole_labels_give_the_plain_loss(seed, loss):
    logits, label = make_inputs(seed, 0)
    torch.testing.assert_close(wrap_loss(loss)(logits, label), loss(logits, label))


@given(st.integers(0, 999))
def test_the_loss_equals_that_of_the_labeled_voxels_alone(seed):
    logits, label = make_inputs(seed, -1)
    is_known = label >= 0
    expected = DiceCELoss()(logits.movedim(1, 0)[None, :, is_known], label[is_known][None])
    torch.testing.assert_close(wrap_loss(DiceCELoss())(logits, label), expected)


@given(st.integers(0, 999), st.booleans())
def test_the_proxy_loss_equals_that_of_the_pixels_known_in_both_slices(seed, softmax):
    (logits, first), second = make_inputs(seed, -1), make_inputs(seed + 1, -1)[1]
    logits, mask, loss = torch.cat([logits, -logits], 1), (first >= 0) & (second >= 0), ProxyLoss(softmax=softmax)
    expected = loss(logits.movedim(1, 0)[None, :, mask], first[mask][None], second[mask][None])
    torch.testing.assert_close(loss(logits, first, second, mask), expected)


def test_the_margin_and_object_losses_ignore_unknown_voxels():
    lengths, label = torch.rand(1, 2, 1, 1, 2, requires_grad=True), torch.full((1, 8, 8, 16), UNKNOWN)
    label[..., :8] = 1
    (gradient,) = torch.autograd.grad(MarginLoss(present=1, absent=0)(lengths, label), lengths)
    assert gradient[..., 0].all() and not gradient[..., 1].any()

    logits, instances = torch.full((1, 2, 4, 8), 2.0) * torch.tensor([-1, 1]).view(2, 1, 1), torch.zeros(1, 4, 8).long()
    instances[..., :4] = 1
    loss = ObjectDiceLoss()(logits.requires_grad_(), instances, instances > 0)
    assert float(loss.detach()) < 0.01 and not torch.autograd.grad(loss, logits)[0][..., 4:].any()


def test_a_region_is_certain_where_it_contains_or_excludes_every_possible_class():
    is_inside, is_uncertain = Label(np.array([0, 1, 3, UNKNOWN, -2, -3]), CLASS_SETS).get_region_masks([1, 2])
    assert is_inside.tolist() == [0, 1, 0, 0, 0, 1] and is_uncertain.tolist() == [0, 0, 0, 1, 1, 0]
