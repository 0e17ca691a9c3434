"""MONAI's segmentation networks, padded so that they accept any input size. Only this module imports MONAI."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Annotated, Any

import numpy as np
import torch
import torch.nn.functional as F
from monai.networks import nets
from pydantic import Field, PositiveInt
from torch import nn

from ..errors import InputError, make_unknown_name_error
from .blocks import crop_to_size
from .registry import register_network


def _multiply_strides(strides: Sequence[int | Sequence[int]]) -> np.ndarray:
    return np.prod(np.broadcast_arrays(*strides), 0)


# The supported networks, each with its total downsampling factor as a function of its arguments. This is an allowlist
# because other classes of monai.networks.nets download or load files, or do not output one logit map.
_DOWNSAMPLING_FACTORS: dict[str, Callable[[Mapping[str, Any]], Any]] = {
    "AttentionUnet": lambda arguments: _multiply_strides(arguments["strides"][: len(arguments["channels"]) - 1]),
    "BasicUNet": lambda arguments: 16,
    "BasicUNetPlusPlus": lambda arguments: 16,
    "DynUNet": lambda arguments: _multiply_strides(arguments["strides"]),
    "FlexibleUNet": lambda arguments: 32,
    "HighResNet": lambda arguments: 1,
    "MedNeXt": lambda arguments: 2 ** len(arguments["blocks_down"]),
    "SegResNet": lambda arguments: 2 ** (len(arguments["blocks_down"]) - 1),
    "SegResNetDS": lambda arguments: 2 ** (len(arguments["blocks_down"]) - 1),
    "SwinUNETR": lambda arguments: arguments["patch_size"] ** 5,
    "UNet": lambda arguments: _multiply_strides(arguments["strides"][: len(arguments["channels"]) - 1]),
    "VNet": lambda arguments: 16,
}
# Arguments with only one supported value, and the reason.
_FIXED_ARGUMENTS = {
    "pretrained": (False, "a plan must not download or read files"),
    "deep_supervision": (False, "the methods train on one logit map"),
    "dsdepth": (1, "the methods train on one logit map"),
    "use_conv_final": (True, "the network must output class logits"),
}


def create_stock_factory(name: str, arguments: Mapping[str, Any]) -> Callable[[int, int, int], nn.Module]:
    """Return a function of ``(spatial_dims, in_channels, out_channels)`` that builds a MONAI network.

    The network is an instance of MONAI's class and has the same state dict.

    Args:
        name: a class name in ``monai.networks.nets``.
        arguments: its other constructor arguments, as JSON values.
    """
    if name not in _DOWNSAMPLING_FACTORS or not hasattr(nets, name):
        supported_names = ", ".join(known for known in _DOWNSAMPLING_FACTORS if hasattr(nets, known))
        raise InputError(f"The network monai.networks.nets.{name} is not supported. Choose from: {supported_names}.")
    parameters = inspect.signature(getattr(nets, name)).parameters
    for key, value in arguments.items():
        if key not in parameters:
            raise make_unknown_name_error(f"{name} argument", key, parameters)
        if key in _FIXED_ARGUMENTS and value != _FIXED_ARGUMENTS[key][0]:
            supported_value, reason = _FIXED_ARGUMENTS[key]
            raise InputError(f"The network {name} has {key}={value!r}, but {reason}. Set {key} to {supported_value}.")
    defaults = {key: parameter.default for key, parameter in parameters.items()}

    def build_stock_network(spatial_dims: int, in_channels: int, out_channels: int) -> nn.Module:
        network = _create_padded_class(name)(
            spatial_dims=spatial_dims, in_channels=in_channels, out_channels=out_channels, **arguments
        )
        factors = _DOWNSAMPLING_FACTORS[name](defaults | dict(arguments))
        network.size_multiples = np.broadcast_to(factors, spatial_dims).tolist()
        return network

    return build_stock_network


@cache
def _create_padded_class(name: str) -> Any:
    stock_class = getattr(nets, name)

    def forward(self: Any, image: torch.Tensor) -> torch.Tensor:
        # Instance norm needs more than one element per channel at the coarsest level, hence at least two multiples.
        size = image.shape[2:]
        padding = [max(-side % step, 2 * step - side) for side, step in zip(size, self.size_multiples, strict=True)]
        output = stock_class.forward(self, F.pad(image, [end for amount in padding[::-1] for end in (0, amount)]))
        logits = output[0] if isinstance(output, list) else output
        if any(output_side < side for output_side, side in zip(logits.shape[2:], size, strict=True)):
            raise InputError(f"The network {name} outputs fewer pixels than it receives. Set its first stride to 1.")
        return crop_to_size(logits, size)

    return type(name, (stock_class,), {"forward": forward, "__module__": __name__})


@register_network
class BasicUNet(nets.BasicUNet):
    """MONAI's ``BasicUNet`` with an affine norm, for the ``unet`` variants. Inputs are padded to at least 32 pixels.

    Args:
        features: the channels of the five encoder levels and of the last decoder level.
        norm: the name of a MONAI norm layer.
    """

    def __init__(
        self,
        spatial_dims: int,
        in_channels: int,
        out_channels: int,
        features: Annotated[Sequence[PositiveInt], Field(min_length=6, max_length=6)] = (32, 32, 64, 128, 256, 32),
        norm: str = "instance",
    ) -> None:
        super().__init__(spatial_dims, in_channels, out_channels, features, norm=(norm, {"affine": True}))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        padding = [amount for side in reversed(x.shape[2:]) for amount in (0, max(0, 32 - side))]
        return crop_to_size(super().forward(F.pad(x, padding)), x.shape[2:])
