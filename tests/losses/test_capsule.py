import pytest
import torch

from leanseg.losses import MarginLoss, compute_reconstruction_loss


@pytest.mark.parametrize(
    ("lengths", "target", "expected"), [((0.4, 0.6, 0.1), (1.0, 0, 0), 0.0675), ((0.5, 0.5), (0.75, 0.25), 0.03)]
)
def test_margin_worked_examples(lengths, target, expected):
    lengths, target = (torch.tensor(values)[None, :, None] for values in (lengths, target))
    assert MarginLoss().compute_from_soft_target(lengths, target) == pytest.approx(expected)


def test_class_weights_make_the_margin_a_weighted_mean():
    lengths, target = torch.tensor([[[0.4], [0.6]]]), torch.tensor([[[1.0], [0.0]]])
    assert MarginLoss(weights=(1, 3)).compute_from_soft_target(lengths, target) == pytest.approx(
        (0.045 + 3 * 0.0225) / 4
    )


def test_reconstruction_worked_example_and_a_sample_without_foreground():
    image, output = torch.tensor([[0.8], [0.5], [0.9]]), torch.tensor([[0.6], [0.5], [0.5]])
    sample_indices = torch.zeros(3, dtype=torch.long)
    assert compute_reconstruction_loss(output, image, sample_indices, 1) == pytest.approx(0.066667, abs=1e-6)
    assert compute_reconstruction_loss(output, image, sample_indices, 2) == pytest.approx(0.033333, abs=1e-6)
    assert compute_reconstruction_loss(output[:0], image[:0], sample_indices[:0], 2) == 0
