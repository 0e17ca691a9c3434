"""Fuse batch norm into the preceding convolution, for inference."""

import copy

from torch import nn
from torch.nn.utils import fuse_conv_bn_eval


def fuse_conv_bn(network: nn.Module) -> nn.Module:
    """Return a frozen copy of ``network`` that computes the same function as its evaluation mode, in fewer passes.

    A module opts in through the attribute ``conv_bn_pairs``: the ``(convolution, batch norm)`` names of children where
    the norm is applied directly to the convolution's output and nothing else uses either. Other modules are unchanged.
    """
    fused_network = copy.deepcopy(network).eval().requires_grad_(False)
    for block in list(fused_network.modules()):
        for conv_name, norm_name in getattr(block, "conv_bn_pairs", ()):
            norm = getattr(block, norm_name)
            if not isinstance(norm, nn.Identity):  # an already fused network can be passed again
                setattr(block, conv_name, fuse_conv_bn_eval(getattr(block, conv_name), norm))
                setattr(block, norm_name, nn.Identity())
    return fused_network
