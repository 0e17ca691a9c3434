"""Host-to-device transfers that do not synchronize with the device."""

from functools import cache

import numpy as np
import torch

ASYNC_DEVICE_TYPES = {"cuda"}


def is_async_device(tensor: torch.Tensor) -> bool:
    """Return whether reading the values of ``tensor`` would block the host until the device has computed them."""
    return tensor.device.type in ASYNC_DEVICE_TYPES


def to_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Copy ``array`` to ``device`` without blocking. Floating-point values become float32."""
    values = array.astype(np.float32) if array.dtype.kind == "f" else array
    return torch.from_numpy(values).to(device, non_blocking=True)


def get_constant(values: tuple[float, ...], like: torch.Tensor) -> torch.Tensor:
    """Return a cached tensor with the dtype and device of ``like``. Callers must not modify it."""
    return _create_constant(values, like.dtype, like.device)


@cache
def _create_constant(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.tensor(values, dtype=dtype, device=device)
