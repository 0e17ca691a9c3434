"""Describing networks in a plan, and building ours and MONAI's from it."""

import copy
import json
from functools import partial

import pytest
import torch
from monai.networks import nets
from torch import nn

from leanseg import networks
from leanseg.errors import InputError
from leanseg.networks import build_network, describe_network
from tests.helpers import run_python

STOCK_NETWORKS = {
    "UNet": {"channels": [4, 8, 8], "strides": [2, 3], "norm": ["batch", {"affine": False}]},
    "SegResNet": {"blocks_down": [1, 1, 1], "blocks_up": [1, 1]},
    "DynUNet": {"kernel_size": [3] * 3, "strides": [1, 2, 2], "upsample_kernel_size": [2, 2], "filters": [4, 4, 8]},
    "AttentionUnet": {"channels": [4, 8, 8], "strides": [2, 2]},
    "BasicUNet": {"features": [4] * 6},
    "BasicUNetPlusPlus": {"features": [2] * 6},
    "SegResNetDS": {"init_filters": 2, "blocks_down": [1, 1, 1]},
}


def describe_stock_network(name, **arguments):
    return describe_network(partial(getattr(nets, name), **STOCK_NETWORKS.get(name, {}) | arguments))


@pytest.mark.parametrize("size", [(3, 2), (37, 26), (1, 9, 14)])
@pytest.mark.parametrize("name", STOCK_NETWORKS)
def test_stock_networks_train_on_any_size_and_keep_monais_state_dict(name, size):
    network = build_network(json.loads(json.dumps(describe_stock_network(name))), len(size), 2, 3)
    logits = network(torch.rand(1, 2, *size))
    logits.square().mean().backward()
    assert logits.shape == (1, 3, *size) and logits.isfinite().all()

    original = getattr(nets, name)(spatial_dims=len(size), in_channels=2, out_channels=3, **STOCK_NETWORKS[name])
    original.load_state_dict(network.state_dict())
    assert isinstance(copy.deepcopy(network), type(original))
    if len(size) == 2:
        image = torch.rand(1, 2, 48, 48)
        expected = original.eval()(image)
        assert torch.equal(network.eval()(image), expected[0] if isinstance(expected, list) else expected)


def test_anisotropic_strides_are_padded_per_axis():
    strides = [[1, 1, 1], [1, 2, 2], [2, 2, 3]]
    network = build_network(
        describe_stock_network("DynUNet", strides=strides, upsample_kernel_size=strides[1:]), 3, 1, 2
    )
    assert network.size_multiples == [2, 4, 6]
    assert network(torch.rand(1, 1, 5, 9, 13)).shape == (1, 2, 5, 9, 13)


def test_classes_with_the_same_name_are_distinguished():
    assert describe_network(networks.BasicUNet) == {"name": "BasicUNet", "args": {}}
    assert describe_network(nets.BasicUNet) == {"name": "monai.networks.nets.BasicUNet", "args": {}}


def test_a_stock_network_is_the_base_of_two_heads_but_not_of_c2fcn():
    base = partial(nets.UNet, out_channels=3, **STOCK_NETWORKS["UNet"])
    network = build_network(describe_network(partial(networks.TwoHeads, base=base)), 2, 1, 3)
    assert [logits.shape for logits in network.predict_heads(torch.rand(2, 1, 9, 7))] == [(2, 3, 9, 7)] * 2
    with pytest.raises(InputError, match=r"inner features.*--variant baseline"):
        build_network(describe_network(partial(networks.C2FCN, base=base)), 2, 1, 3)


@pytest.mark.parametrize(("key", "expected"), [("spatial_dims", 2), ("in_channels", 1), ("out_channels", 4)])
@pytest.mark.parametrize("network_class", [networks.UNet, nets.SegResNet])
def test_repeated_data_arguments_must_match_the_data(network_class, key, expected):
    network = build_network(describe_network(partial(network_class, **{key: expected})), 2, 1, 4)
    assert network(torch.rand(1, 1, 16, 16)).shape == (1, 4, 16, 16)
    with pytest.raises(InputError, match=f"{key}=3.*Set {key} to {expected}"):
        build_network(describe_network(partial(network_class, **{key: 3})), 2, 1, 4)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("torch.nn.Identity", {}, "Unknown network"),
        ("ProjectionHead", {}, "Unknown network"),
        ("build_network", {}, "Unknown network"),
        ("monai.networks.nets.TorchVisionFCModel", {}, "not supported"),
        ("monai.networks.nets.unet.torch.load", {}, "not supported"),
        ("monai.networks.nets.FlexibleUNet", {"backbone": "resnet10", "pretrained": True}, "must not download"),
        ("monai.networks.nets.DynUNet", {"deep_supervision": True}, "one logit map"),
        ("monai.networks.nets.UNet", {"chanels": [4, 8]}, "Did you mean 'channels'"),
        ("monai.networks.nets.UNet", {}, "missing.*channels"),
        ("ResUNet", {"decoder_widths": [8]}, "one value per stage"),
    ],
)
def test_invalid_descriptions_are_rejected(name, arguments, message):
    with pytest.raises(InputError, match=message):
        build_network({"name": name, "args": arguments}, 2, 1, 2)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (nn.Conv2d, "cannot be stored in a plan"),
        (type("UNet", (nets.UNet,), {"__module__": "custom"}), "cannot be stored in a plan"),
        (partial(nets.SegResNet, act=nn.ReLU), "act=.*cannot store"),
        (nn.Identity(), "_mode_: callable"),
    ],
)
def test_entries_that_a_plan_cannot_store_are_rejected(entry, message):
    with pytest.raises(InputError, match=message):
        describe_network(entry)


def test_our_networks_do_not_import_monai():
    code = (
        "import sys; from leanseg.networks import build_network; "
        "build_network({'name': 'TwoHeads', 'args': {'base': {'name': 'UNet', 'args': {}}}}, 2, 1, 2); "
        "print('monai' in sys.modules)"
    )
    assert run_python("-c", code).stdout.strip() == "False"
