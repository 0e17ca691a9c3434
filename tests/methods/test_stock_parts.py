"""MONAI's networks and losses in each method."""

import numpy as np
import pytest
from monai.networks import nets
from torch import nn

from leanseg.errors import InputError
from leanseg.networks import get_encoder_parameters
from tests.helpers import METHODS, PHANTOMS, build_method

STOCK_NETWORK = {"_target_": "monai.networks.nets.UNet", "_mode_": "callable", "channels": [4, 8], "strides": [2]}


def compute_losses(method):
    return method(method.draw(np.random.RandomState(0), 0.9), 0.9)


@pytest.mark.parametrize("name", METHODS)
def test_every_method_calls_a_stock_loss(name, phantoms):
    loss = {"_target_": "monai.losses.TverskyLoss", "softmax": True}
    method, _ = build_method(name, phantoms[PHANTOMS[name]], **{"method#loss": loss})
    outputs = []
    method.loss.loss.register_forward_hook(lambda _module, _inputs, output: outputs.append(output))
    total = sum(compute_losses(method).values())
    assert outputs and all(output.requires_grad for output in outputs) and total.isfinite()
    assert not method.replayable


@pytest.mark.parametrize("name", [name for name in METHODS if not name.startswith("jointloss")])
def test_methods_that_need_inner_features_reject_a_stock_network(name, phantoms):
    with pytest.raises(InputError, match=r"inner features.*--variant baseline"):
        build_method(name, phantoms[PHANTOMS[name]], network=STOCK_NETWORK)


@pytest.mark.parametrize(
    ("name", "variant", "norm", "loss_names"),
    [
        ("jointloss_retina_fundus", "default", "instance", "segment pixel fused"),
        ("cscada_coronary_xa", "mean_teacher", "instance", "target consistency"),
        ("cscada_coronary_xa", "dsbn_teacher", "batch", "source target consistency"),
    ],
)
def test_losses_without_inner_features_train_a_stock_network(name, variant, norm, loss_names, phantoms):
    method, _ = build_method(name, phantoms[PHANTOMS[name]], network=STOCK_NETWORK | {"norm": norm}, variant=variant)
    losses = compute_losses(method)
    sum(losses.values()).backward()
    assert list(losses) == loss_names.split()
    assert type(method.network).__name__ == "UNet" and not get_encoder_parameters(method)
    assert all(parameter.grad is not None for parameter in method.network.parameters())


def test_domain_specific_batch_norm_rejects_a_network_without_batch_norm(phantoms):
    with pytest.raises(InputError, match="needs batch norm layers"):
        build_method("cscada_coronary_xa", phantoms["vessels"], network=STOCK_NETWORK, variant="dsbn")


@pytest.mark.parametrize("name", METHODS)
def test_the_baseline_variant_trains_the_given_stock_network_with_the_given_loss(name, phantoms):
    overrides = {"network": STOCK_NETWORK, "method#loss": {"_target_": "torch.nn.CrossEntropyLoss"}}
    method, _ = build_method(name, phantoms[PHANTOMS[name]], variant="baseline", **overrides)
    sum(compute_losses(method).values()).backward()
    assert isinstance(method.network, nets.UNet) and isinstance(method.loss.loss, nn.CrossEntropyLoss)
    assert all(parameter.grad is not None for parameter in method.network.parameters())
