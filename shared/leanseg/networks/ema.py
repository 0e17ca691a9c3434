"""An exponential moving average (EMA) of a network's weights."""

from collections.abc import Mapping

import torch
from torch import nn


class ExponentialMovingAverage:
    """Averages a network's floating-point tensors with one fused operation and no host synchronization.

    The tensors are collected once, so create it after the network has been moved to its device.

    Args:
        network: the module that is being trained.
        averaged_network: a copy of ``network`` whose tensors are updated in place. By default the average is held in
            new tensors, which start at the current values.
        include_buffers: also average floating-point buffers, such as the running statistics of batch norm.
    """

    def __init__(
        self, network: nn.Module, averaged_network: nn.Module | None = None, include_buffers: bool = True
    ) -> None:
        current = _get_floating_tensors(network, include_buffers)
        if averaged_network is None:
            self._average = {name: tensor.detach().clone() for name, tensor in current.items()}
        else:
            self._average = _get_floating_tensors(averaged_network, include_buffers)
        self._current_tensors = list(current.values())
        self._average_tensors = [self._average[name] for name in current]

    @torch.no_grad()
    def update(self, weight: float) -> None:
        """Set ``average = (1 - weight) * average + weight * current``."""
        torch._foreach_lerp_(self._average_tensors, self._current_tensors, weight)

    def state_dict(self) -> dict[str, torch.Tensor]:
        """Return the averaged tensors, not copies, under the keys of the network's state dict."""
        return dict(self._average)

    @torch.no_grad()
    def load_state_dict(self, state: Mapping[str, torch.Tensor]) -> None:
        """Copy a result of :meth:`state_dict`, from any device, into the average."""
        for name, tensor in self._average.items():
            tensor.copy_(state[name])


def _get_floating_tensors(network: nn.Module, include_buffers: bool) -> dict[str, torch.Tensor]:
    """A tensor that is registered under several names is returned once, so that it is updated once."""
    tensors = [*network.named_parameters(), *(network.named_buffers() if include_buffers else ())]
    state_keys = network.state_dict().keys()
    return {name: tensor for name, tensor in tensors if tensor.is_floating_point() and name in state_keys}
