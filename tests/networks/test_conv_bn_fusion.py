import pytest
import torch
from monai.networks import nets
from torch import nn

from leanseg.networks import ConvCaps, DeepLabV3Plus, ResUNet
from leanseg.networks.conv_bn_fusion import fuse_conv_bn


class PreActivationBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(2, 2, 3, padding=1), nn.BatchNorm2d(2)

    def forward(self, features):
        return self.conv1(self.bn1(features).relu())


def get_batch_norms(network):
    return [layer for layer in network.modules() if isinstance(layer, nn.BatchNorm2d | nn.BatchNorm3d)]


@pytest.mark.parametrize(
    ("create_network", "spatial_dims", "num_unfused"),
    [
        (PreActivationBlock, 2, 1),
        (lambda: nets.SegResNet(2, in_channels=2, norm="batch", blocks_down=(1, 1), blocks_up=(1,)), 2, 7),
        (lambda: ResUNet(2, 2, 2), 2, 0),
        (lambda: DeepLabV3Plus(2, 2, 2, width=8), 2, 2),
        (lambda: ConvCaps(3, 2, 2, (4,), 3, widths=(8, 8), decoder_widths=[4] * 5, norm="batch"), 3, 0),
    ],
)
@torch.no_grad()
def test_only_declared_pairs_are_fused_and_the_output_is_unchanged(create_network, spatial_dims, num_unfused):
    network, image = create_network().double().eval(), torch.randn(1, 2, *[16] * spatial_dims).double()
    for norm in get_batch_norms(network):
        for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
            tensor.uniform_(0.5, 1.5)
    fused_network = fuse_conv_bn(fuse_conv_bn(network))
    assert len(get_batch_norms(fused_network)) == num_unfused
    torch.testing.assert_close(fused_network(image), network(image))
