"""Write and read tensors, without ever running code from a file."""

import io
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..errors import InputError
from ..io import write_atomically

Weights = dict[str, torch.Tensor]


def copy_state_dict(network: nn.Module) -> Weights:
    """Return a contiguous copy of the state dict on the CPU."""
    return {name: value.detach().to("cpu", copy=True).contiguous() for name, value in network.state_dict().items()}


def save_tensors(content: dict[str, Any], path: Path) -> None:
    """Write ``content`` to ``path`` atomically, in the format of ``torch.save``."""
    buffer = io.BytesIO()
    torch.save(content, buffer)  # torch would report a full disk as an internal error
    with write_atomically(path) as partial:
        partial.write_bytes(buffer.getbuffer())


def load_tensors(path: Path) -> dict[str, Any]:
    """Load onto the CPU, without unpickling anything but tensors and plain values."""
    try:
        return dict(torch.load(path, "cpu", weights_only=True))
    except Exception as error:
        raise InputError(
            f"{path}: is damaged, or holds something other than weights ({type(error).__name__})."
        ) from error


def load_state_dict_strictly(network: nn.Module, weights: Weights, name: object) -> None:
    """Load ``weights``, which must be finite and have exactly the keys and shapes of ``network``."""
    expected = network.state_dict()
    mismatched = [
        key
        for key in expected | weights
        if getattr(expected.get(key), "shape", 0) != getattr(weights.get(key), "shape", 1)
    ]
    if mismatched:
        raise InputError(
            f"{name}: does not fit the plan's network: {len(mismatched)} tensors differ, such as '{mismatched[0]}'."
        )
    if not is_finite(weights):
        raise InputError(f"{name}: holds weights that are not finite.")
    network.load_state_dict(weights)


def is_finite(weights: Weights) -> bool:
    """Return whether no tensor in ``weights`` contains NaN or infinity."""
    return bool(torch.stack([value.isfinite().all() for value in weights.values()]).all())
