"""Selection of the device, the floating-point precision and the memory format."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from ..errors import InputError


def choose_device(name: str = "auto") -> torch.device:
    """Parse a device name. ``auto`` is this process's GPU if there is one, and otherwise the CPU."""
    name = {"gpu": "cuda", "auto": "cuda" if torch.cuda.is_available() else "cpu"}.get(name.lower(), name.lower())
    device_type, _, number = name.partition(":")
    if device_type not in ("cpu", "cuda") or (number and not number.isdecimal()):
        raise InputError(f"device: '{name}' is none of auto, cpu, cuda and cuda:N.")
    if device_type == "cpu":
        return torch.device("cpu")
    index = int(number or os.environ.get("LOCAL_RANK", "0"))
    if index >= torch.cuda.device_count():
        raise InputError(
            f"device: there is no cuda:{index}; PyTorch sees {torch.cuda.device_count()} GPUs. Use cpu or auto."
        )
    return torch.device("cuda", index)


@contextmanager
def use_full_precision(device: torch.device) -> Iterator[None]:
    """Compute in IEEE float32 inside the block. By default, cuDNN convolves in TF32, which keeps 10 mantissa bits."""
    backends = (torch.backends.cudnn.conv, torch.backends.cuda.matmul) if device.type == "cuda" else ()  # type: ignore[attr-defined]
    previous = [backend.fp32_precision for backend in backends]
    try:
        for backend in backends:
            backend.fp32_precision = "ieee"
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        for backend, precision in zip(backends, previous, strict=True):
            backend.fp32_precision = precision


def get_memory_format(spatial_dims: int) -> torch.memory_format:
    """Return the channels-last format, in which convolutions are faster on both CPU and GPU."""
    return torch.channels_last if spatial_dims == 2 else torch.channels_last_3d


def move_module_to_device(module: nn.Module, device: torch.device, spatial_dims: int) -> None:
    """Move ``module`` in place, in the channels-last format for ``spatial_dims``."""
    module.to(device, memory_format=get_memory_format(spatial_dims))  # type: ignore[call-overload]


def select_training_dtype(network: nn.Module, example: torch.Tensor) -> torch.dtype:
    """Return the narrowest dtype that the device computes natively and correctly for the batch ``example``."""
    if example.device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(example.device)[0] >= 8 else torch.float16
    if not torch.cpu._is_avx512_bf16_supported() or _has_thin_feature_maps(network, example):
        return torch.float32
    return torch.bfloat16


def _has_thin_feature_maps(network: nn.Module, example: torch.Tensor) -> bool:
    """On the CPU, a 3D convolution of a feature map with a side of 2 gets wrong weight gradients in bfloat16."""
    sides: list[int] = []
    convs = [layer for layer in network.modules() if isinstance(layer, nn.Conv3d) and layer.kernel_size != (1, 1, 1)]
    hooks = [conv.register_forward_pre_hook(lambda _, inputs: sides.extend(inputs[0].shape[2:])) for conv in convs]
    if hooks:
        with torch.no_grad():
            network.eval()(example)
    for hook in hooks:
        hook.remove()
    return min(sides, default=3) <= 2
