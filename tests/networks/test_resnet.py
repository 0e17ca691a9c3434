import os

import pytest
import torch
import torch.nn.functional as F
from monai.networks.nets import ResNet
from safetensors.torch import load_file, save_file

from leanseg.errors import InputError
from leanseg.networks import ResUNet, UNet
from leanseg.networks.imagenet import SHIPPED_BLOCKS, SHIPPED_WEIGHTS, load_imagenet
from leanseg.networks.resnet import ResNetEncoder
from tests.networks.shipped_encoder import serialize_shipped_encoder


def run_reference_resnet18(weights, x):
    """The forward pass from the weights alone."""

    def apply_conv_bn(x, conv, norm, stride):
        kernel = weights[f"{conv}.weight"]
        statistics = (weights[f"{norm}.{name}"] for name in ("running_mean", "running_var", "weight", "bias"))
        return F.batch_norm(F.conv2d(x, kernel, None, stride, kernel.shape[-1] // 2), *statistics)

    x = F.max_pool2d(apply_conv_bn(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for prefix in (f"layer{stage}.{block}" for stage in range(1, 5) for block in (0, 1)):
        stride = 2 if f"{prefix}.downsample.0.weight" in weights else 1
        shortcut = apply_conv_bn(x, f"{prefix}.downsample.0", f"{prefix}.downsample.1", 2) if stride == 2 else x
        x = (
            apply_conv_bn(
                apply_conv_bn(x, f"{prefix}.conv1", f"{prefix}.bn1", stride).relu(),
                f"{prefix}.conv2",
                f"{prefix}.bn2",
                1,
            )
            + shortcut
        ).relu()
    return x


@pytest.mark.skipif(not os.environ.get("LEANSEG_TEST_HUB"), reason="LEANSEG_TEST_HUB is not set")
@torch.no_grad()
def test_imagenet_weights_from_the_hub():
    from huggingface_hub import hf_hub_download

    encoder, image = ResNetEncoder(3).eval(), torch.rand(1, 3, 64, 96)
    load_imagenet(encoder, "timm/resnet18.a1_in1k")
    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    torch.testing.assert_close(encoder(image)[-1], run_reference_resnet18(weights, image), atol=1e-4, rtol=1e-4)
    resnet50 = ResNetEncoder(3, "resnet50", output_stride=16)
    load_imagenet(resnet50, "timm/resnet50.a1_in1k")
    assert resnet50.bn1.running_mean.any()


@torch.no_grad()
def test_a_dilated_stage_computes_the_strided_one_at_every_second_pixel():
    encoder, image = ResNetEncoder(3, output_stride=16).eval(), torch.rand(1, 3, 64, 96)
    expected = run_reference_resnet18(encoder.state_dict(), image)
    torch.testing.assert_close(encoder(image)[-1][..., ::2, ::2], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["weights.safetensors", "weights.pth"])
@torch.no_grad()
def test_a_local_file_initializes_a_truncated_grayscale_encoder(tmp_path, name):
    source_encoder, network, image = ResNetEncoder(3).eval(), ResUNet(2, 1, 2).eval(), torch.rand(1, 1, 32, 32)
    (save_file if name.endswith("tensors") else torch.save)(source_encoder.state_dict(), tmp_path / name)
    load_imagenet(network, str(tmp_path / name))
    torch.testing.assert_close(
        network.encoder(image)[2], source_encoder(image.expand(1, 3, 32, 32))[2], atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize(
    ("kind", "block", "layers"), [("resnet18", "basic", [2] * 4), ("resnet50", "bottleneck", [3, 4, 6, 3])]
)
@torch.no_grad()
def test_equals_monais_resnet(kind, block, layers):
    monai_resnet = ResNet(
        block, layers, [64, 128, 256, 512], 2, 3, conv1_t_stride=2, bias_downsample=False, feed_forward=False
    )
    encoder, image = ResNetEncoder(3, kind), torch.rand(2, 3, 64, 70)
    encoder.load_state_dict(monai_resnet.state_dict())
    torch.testing.assert_close(encoder(image)[-1].mean((2, 3)), monai_resnet(image), atol=1e-3, rtol=1e-3)


@pytest.fixture
def hub_requests(monkeypatch):
    """Replace the Hub by a mock that has no cached files and fails, and return the requested repositories."""
    repositories = []

    def fail_download(repository, filename):
        repositories.append(repository)
        raise ConnectionError("offline")

    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", fail_download)
    return repositories


@pytest.mark.parametrize("blocks", [(2, 2, 1), (1, 2)])
def test_auto_loads_the_shipped_weights_without_the_hub(blocks, hub_requests):
    network = ResUNet(2, 3, 2, blocks, [8] * len(blocks))
    assert load_imagenet(network, "auto") and not hub_requests
    assert torch.equal(
        network.encoder.layer2[1].conv2.weight, load_file(SHIPPED_WEIGHTS)["layer2.1.conv2.weight"].float()
    )
    assert SHIPPED_WEIGHTS.stat().st_size < 4e6


@pytest.mark.parametrize(("blocks", "source"), [((2, 2, 2), "auto"), ((2, 2, 1), "timm/resnet18.a1_in1k")])
def test_a_failed_download_is_an_error(blocks, source, hub_requests):
    with pytest.raises(InputError, match=r"Cannot load .*offline.* false"):
        load_imagenet(ResUNet(2, 3, 2, blocks), source)
    assert hub_requests == ["timm/resnet18.a1_in1k"]


def test_auto_skips_a_network_without_a_resnet():
    assert not load_imagenet(UNet(2, 3, 2), "auto")


@pytest.mark.skipif(not os.environ.get("LEANSEG_TEST_HUB"), reason="LEANSEG_TEST_HUB is not set")
@torch.no_grad()
def test_the_shipped_weights_are_reproducible_and_match_timms():
    assert serialize_shipped_encoder() == SHIPPED_WEIGHTS.read_bytes()
    image, outputs = torch.randn(1, 3, 64, 96), []
    for source in ("auto", "timm/resnet18.a1_in1k"):
        encoder = ResNetEncoder(3, blocks=SHIPPED_BLOCKS).eval()
        load_imagenet(encoder, source)
        outputs.append(encoder(image)[-1])
    assert (outputs[0] - outputs[1]).norm() < 0.005 * outputs[1].norm()


def test_mismatched_weights_and_networks_are_rejected(tmp_path):
    torch.save({"conv1.weight": torch.zeros(64, 3, 7, 7)}, tmp_path / "part.pt")
    with pytest.raises(InputError, match=r"part\.pt: has no 'bn1\.weight'"):
        load_imagenet(ResUNet(2, 3, 2), str(tmp_path / "part.pt"))
    with pytest.raises(InputError, match=r"missing\.pt"):
        load_imagenet(ResUNet(2, 3, 2), str(tmp_path / "missing.pt"))
    with pytest.raises(InputError, match="ResNet encoder"):
        load_imagenet(UNet(2, 3, 2), str(tmp_path / "part.pt"))
