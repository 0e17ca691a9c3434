"""Properties of every network, and the parameter counts of each ``paper.yaml``."""

import pytest
import torch

from leanseg.bundle.catalog import find_bundle
from leanseg.bundle.config.parsing import Config
from leanseg.errors import InputError
from leanseg.networks import DeepLabV3Plus, TwoHeads, UNet, build_network, describe_network
from leanseg.networks.paired import C2FCN, convert_proxy_to_logits
from tests import reference_implementations as reference
from tests.helpers import BUNDLES, count_parameters


def load_config(name, variant="default", paper=True, **overrides):
    root = find_bundle(name)
    return Config.read(root, [root / "configs/paper.yaml"] * paper, overrides).select_variant(variant)


def build_configured_network(config, channels, classes):
    spec = describe_network(config.build("network"))
    return build_network(spec, config.build("planner").spatial_dims, channels, classes)


@pytest.mark.parametrize(
    ("name", "variant", "channels", "classes", "expected"),
    [
        ("cfcn_liver_ct", "default", 3, 2, 16_603_298),
        ("cfcn_liver_ct", "default", 3, 5, 16_604_069),
        ("cfcn_liver_ct", "siamfcn", 3, 2, 16_603_298 + 69_632),
        ("cfcn_liver_ct", "abdocs", 3, 2, 16_603_298 + 4_198_912),
        ("c2fcn_abdomen_mr", "default", 3, 2, 16_603_555),
        ("c2fcn_abdomen_mr", "default", 3, 5, 16_605_354),
        ("c2fcn_abdomen_mr", "c2fcn_plus", 3, 2, 15_800_963),
        ("jointloss_retina_fundus", "default", 1, 2, 36_423_364),
        ("convcaps_hippocampus_mr", "unet", 1, 3, 5_749_443),
    ],
)
def test_paper_parameter_counts(name, variant, channels, classes, expected):
    assert count_parameters(build_configured_network(load_config(name, variant), channels, classes)) == expected


@pytest.mark.parametrize(
    ("variant", "proxy", "expected"),
    [("default", 3, 492_611), ("default", 10, 493_066), ("concatenate", 3, 861_251), ("concatenate", 10, 861_706)],
)
def test_fusion_net_parameter_counts(variant, proxy, expected):
    config = load_config("cfcn_liver_ct", variant)
    assert count_parameters(config.build("fusion")(build_configured_network(config, 3, 2), proxy)) == expected


@pytest.mark.parametrize(
    ("variant", "shared", "expected"),
    [
        ("default", True, (3_420_631, 3_607_256, 3_796_010)),
        ("default", False, (4_971_607, 5_545_752, 6_122_026)),
        ("ucaps", True, (2_992_983, 3_179_608, 3_368_362)),
        ("ucaps", False, (5_974_487, 6_548_632, 7_124_906)),
    ],
)
def test_capsule_parameter_counts(variant, shared, expected):
    config = load_config("convcaps_hippocampus_mr", variant, **{"network#shared_votes": shared})
    branch = {1: 16_705, 2: 16_834}  # the reconstruction layers belong to the method
    assert (
        tuple(count_parameters(build_configured_network(config, c, k)) + branch[c] for c, k in ((1, 2), (1, 3), (2, 4)))
        == expected
    )


@pytest.mark.parametrize("paper", [False, True])
@pytest.mark.parametrize("name", BUNDLES)
def test_logits_are_deterministic_and_have_the_input_size(name, paper):
    config = load_config(name, paper=paper)
    network, size = build_configured_network(config, 2, 4).eval(), (11, 37, 26)[-config.build("planner").spatial_dims :]
    image = torch.rand(2, 2, *size)
    with torch.no_grad():
        logits = network(image)
        assert logits.shape == (2, 4, *size) and logits.isfinite().all()
        assert torch.equal(logits, network(image))
        torch.testing.assert_close(network(image[1:]), logits[1:], atol=2e-3, rtol=1e-3)


def test_deeplab_feature_sizes():
    image = torch.rand(1, 3, 100, 75)
    assert [f.shape[1:] for f in DeepLabV3Plus(2, 3, 2).eval().encode(image)] == [(64, 25, 19), (256, 13, 10)]
    prs2 = build_configured_network(
        load_config("prs2_gland_histology"), 3, 2
    )  # in training mode: a batch of one must work
    assert [f.shape[1:] for f in prs2.encode(torch.rand(1, 3, 96, 96))] == [(256, 24, 24), (256, 6, 6)]


def test_deeplab_refuses_to_train_on_one_slice():
    with pytest.raises(InputError, match="at least two slices"):
        DeepLabV3Plus(2, 3, 2)(torch.rand(1, 3, 32, 32))


def test_proxy_to_logits_worked_example():
    logits = convert_proxy_to_logits(torch.tensor([[1.0, 2, 0], [1, 0, 0.5]]))
    assert logits.softmax(1)[:, 1].tolist() == pytest.approx([0.731059, 0.377541], abs=1e-6)


@torch.no_grad()
def test_c2fcn_predicts_from_doubled_features():
    network, image = C2FCN(2, 3, 4, DeepLabV3Plus).double().eval(), torch.rand(1, 3, 33, 40).double()
    low, high = network.base.encode(image)
    torch.testing.assert_close(
        network(image), reference.run_deeplab_decoder(network.base, 2 * low, 2 * high, image)[:, :4]
    )


@torch.no_grad()
def test_two_heads_multiply_their_probabilities():
    network, image = TwoHeads(2, 1, 2, UNet).eval(), torch.rand(1, 1, 20, 24)
    first, second = (logits.softmax(1)[:, 1] for logits in network.predict_heads(image))
    assert not torch.allclose(first, second)
    torch.testing.assert_close(network(image).softmax(1)[:, 1], first * second)
