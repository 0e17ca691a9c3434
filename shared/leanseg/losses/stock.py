"""Use a loss of MONAI or PyTorch where a method expects ``loss(logits, label)``."""

from collections.abc import Callable

import torch
from torch import nn

from ..errors import InputError
from .dice import encode_one_hot, upcast_to_float32

Loss = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
"""Maps logits ``(batch, classes, *size)`` and class indices ``(batch, *size)`` to a scalar."""

_ACTIVATION_ARGUMENTS = ("softmax", "sigmoid", "other_act")


class StockLoss(nn.Module):
    """Calls a stock loss with float32 logits, and with the label in the form that the loss expects."""

    def __init__(self, loss: nn.Module) -> None:
        super().__init__()
        self.loss = loss
        self.takes_indices = isinstance(loss, nn.CrossEntropyLoss)
        self.encodes_one_hot = any(getattr(module, "to_onehot_y", False) for module in loss.modules())

    def forward(self, logits: torch.Tensor, label: torch.Tensor) -> torch.Tensor:
        """Return the loss of ``(batch, classes, *size)`` logits and ``(batch, *size)`` class indices."""
        logits = upcast_to_float32(logits)
        if self.encodes_one_hot:
            label = label[:, None]
        elif not self.takes_indices:
            label = encode_one_hot(label, logits.shape[1]).to(logits.dtype)
        with torch.autocast(logits.device.type, enabled=False):
            return self.loss(logits, label)


def adapt_loss(loss: Loss, num_classes: int, spatial_dims: int) -> Loss:
    """Wrap a loss of MONAI or PyTorch in :class:`StockLoss`. Any other callable is returned unchanged.

    Args:
        loss: the configured loss.
        num_classes, spatial_dims: the shape of the logits, for a trial call.

    Raises:
        InputError: the loss is configured so that it would not train the class logits correctly.
    """
    if isinstance(loss, type) or not callable(loss):
        raise InputError(f"The loss must be a loss object, not {loss!r}. Give it a '_target_' and no '_mode_'.")
    is_stock = any(base.__module__.startswith(("monai.losses", "torch.nn.modules.loss")) for base in type(loss).__mro__)
    if not (is_stock and isinstance(loss, nn.Module)):
        return loss
    _check_activation(loss)
    stock_loss = StockLoss(loss)
    _check_trial_call(stock_loss, num_classes, spatial_dims)
    return stock_loss


def _check_activation(loss: nn.Module) -> None:
    name = type(loss).__name__
    if type(loss).__module__.startswith("torch.") and not isinstance(loss, nn.CrossEntropyLoss | nn.BCEWithLogitsLoss):
        raise InputError(f"The loss {name} does not take class logits. Use torch.nn.CrossEntropyLoss.")
    for module in loss.modules():
        activations = [getattr(module, key) for key in _ACTIVATION_ARGUMENTS if hasattr(module, key)]
        if activations and not any(activations):
            raise InputError(
                f"The loss {name} has neither softmax nor sigmoid, so it would treat the network's logits as "
                "probabilities. Add 'softmax: true' to its arguments."
            )


def _check_trial_call(stock_loss: StockLoss, num_classes: int, spatial_dims: int) -> None:
    """Evaluate the loss on fixed inputs, so that no random stream is advanced."""
    name = type(stock_loss.loss).__name__
    shape = (2, max(8, num_classes), *[8] * (spatial_dims - 1))
    label = torch.arange(torch.Size(shape).numel()).view(shape) % num_classes
    device = next(stock_loss.buffers(), label).device
    one_hot = encode_one_hot(label, num_classes).float().to(device)
    logits = (one_hot / 2).requires_grad_()
    try:
        value = stock_loss(logits, label.to(device))
        saturated_value = stock_loss(100 * one_hot - 50, label.to(device))
    except (TypeError, ValueError, RuntimeError, AssertionError, IndexError) as error:
        raise InputError(
            f"The loss {name} fails on {spatial_dims}D logits of {num_classes} classes: {error}"
        ) from error
    if value.ndim:
        raise InputError(f"The loss {name} returns shape {tuple(value.shape)}, not a scalar. Set reduction to 'mean'.")
    if not saturated_value < value:
        raise InputError(f"The loss {name} does not decrease for correct logits. Use a loss that applies a softmax.")
    if not torch.autograd.grad(value, logits)[0][:, 0].any():
        raise InputError(
            f"The loss {name} gives the background logit no gradient, but prediction compares all class logits. "
            "Set include_background to true, or use softmax instead of sigmoid."
        )
