import pytest
import torch

from leanseg.networks import ConvCaps
from leanseg.networks.capsules import CapsuleLayer, route_votes, squash_vectors
from tests import reference_implementations as reference
from tests.helpers import assert_same_gradients


def test_squash_worked_example():
    assert squash_vectors(torch.tensor([3.0, 4.0])).tolist() == pytest.approx([0.576923, 0.769231], abs=1e-6)


@pytest.mark.parametrize(
    ("rounds", "expected"),
    [
        (1, [0.697470, 0.261551, 0.547293, 0.049754]),
        (2, [0.782939, 0.224872, 0.565773, 0.067643]),
        (3, [0.823221, 0.197902, 0.589935, 0.072456]),
    ],
)
def test_routing_worked_example(rounds, expected):
    votes = torch.tensor([[[1.0, 0], [0, 1]], [[1, 0], [0, -1]], [[1, 1], [2, 0]]])[None, ..., None]
    assert route_votes(votes, torch.full((2, 2), 0.1), rounds).flatten().tolist() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(("shared", "stride", "rounds"), [(True, 2, 3), (False, 1, 3), (True, 1, 1)])
def test_layer_matches_the_reference_implementation(shared, stride, rounds):
    layer = CapsuleLayer((3, 4), (2, 5), stride, rounds, shared).double()
    x = torch.randn(2, 12, 4, 6, 5).double().contiguous(memory_format=torch.channels_last_3d).requires_grad_()
    actual, expected = layer(x), reference.run_capsule_layer(layer, x)
    weight = torch.randn_like(actual)
    assert_same_gradients((actual * weight).sum(), (expected * weight).sum(), [x, *layer.parameters()], 1e-10)


def test_zero_votes_give_finite_values_and_gradients():
    votes = torch.zeros(1, 3, 2, 4, 5, requires_grad=True)
    output = route_votes(votes, torch.zeros(2, 4), 3)
    assert not output.any() and torch.autograd.grad(output.sum(), votes)[0].isfinite().all()


@torch.no_grad()
def test_lengths_are_a_coarse_segmentation_for_unequal_sides():
    network = ConvCaps(3, 2, 4, stem_widths=(4, 4, 8))
    lengths = network.compute_capsule_lengths(network.compute_trunk(torch.rand(2, 2, 16, 24, 8)))
    assert lengths.shape == (2, 4, 2, 3, 1) and 0 <= lengths.min() <= lengths.max() < 1
