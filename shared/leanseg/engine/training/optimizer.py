"""The optimizer and its learning-rate schedule."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, Literal

import torch
from torch import nn

from ...errors import InputError, logger
from ...networks import get_encoder_parameters
from ...transforms.transfer import is_async_device

OptimizerFactory = Callable[[list[nn.Parameter]], torch.optim.Optimizer]


@dataclass(frozen=True, kw_only=True)
class Optimizer:
    """The config of a fused optimizer, with a schedule over the fraction of the budget that is spent.

    Args:
        kind: ``adam`` and ``sgd`` add weight decay to the gradient; ``adamw`` decouples it.
        momentum: SGD's momentum, or Adam's first beta.
        encoder_rate, bias_rate: factors on the learning rate of the encoder and of biases.
        decay_all: also apply weight decay to biases and normalization layers.
        warmup: the fraction of the run over which the learning rate rises linearly.
        power: the learning rate is multiplied by ``(1 - progress) ** power``.
        step_every, step_factor: it is also multiplied by ``step_factor`` after every ``step_every`` steps.
    """

    kind: Literal["adamw", "adam", "sgd"] = "adamw"
    learning_rate: float = 5e-3
    weight_decay: float = 0.05
    momentum: float = 0.9
    encoder_rate: float = 1.0
    bias_rate: float = 1.0
    decay_all: bool = False
    warmup: float = 0.05
    power: float = 1.0
    step_every: int | None = None
    step_factor: float = 1.0

    def __post_init__(self) -> None:
        for name in ("learning_rate", "step_every"):
            if (value := getattr(self, name)) is not None and not value > 0:
                raise InputError(f"{name} must be above 0, not {value}.")
        for name in (field.name for field in fields(self) if field.type is float):
            if not 0 <= (value := getattr(self, name)) < math.inf:
                raise InputError(f"{name} must be 0 or more, not {value}.")
        if self.momentum >= 1:
            raise InputError(f"momentum must be below 1, not {self.momentum}.")

    def build(self, method: nn.Module) -> torch.optim.Optimizer:
        """Return an optimizer of all trainable parameters. Each group's ``factor`` scales its learning rate."""
        groups: dict[tuple[float, bool], list[nn.Parameter]] = defaultdict(list)
        encoder_parameters = set(get_encoder_parameters(method))
        if self.encoder_rate != 1 and not encoder_parameters:
            logger.info("The network declares no encoder, so encoder_rate does not apply to any of its parameters.")
        for name, parameter in method.named_parameters():
            if parameter.requires_grad:
                is_bias, is_encoder = name.endswith("bias"), parameter in encoder_parameters
                factor = (self.encoder_rate if is_encoder else 1) * (self.bias_rate if is_bias else 1)
                groups[factor, self.decay_all or (parameter.ndim > 1 and not is_bias)].append(parameter)
        settings: list[dict[str, Any]] = [
            {"params": parameters, "factor": factor, "weight_decay": self.weight_decay * has_decay}
            for (factor, has_decay), parameters in groups.items()
        ]
        if self.kind == "sgd":
            return torch.optim.SGD(settings, self.learning_rate, self.momentum, fused=True)
        optimizer_class = torch.optim.AdamW if self.kind == "adamw" else torch.optim.Adam
        return optimizer_class(settings, self.learning_rate, (self.momentum, 0.999), fused=True)

    def get_lr(self, progress: float, step: int) -> float:
        """Return the learning rate at this point of the run."""
        warmup_factor = min(1, max(progress / self.warmup, 0.02)) if self.warmup else 1
        step_factor = self.step_factor ** (step // self.step_every) if self.step_every else 1
        return self.learning_rate * warmup_factor * step_factor * max(1 - progress, 0) ** self.power


class ScheduledOptimizer:
    """A torch optimizer with the schedule of an :class:`Optimizer`, or one from a factory with its own learning rate.

    Attributes:
        is_capturable: whether a CUDA graph can replay the update. The learning rates are then device tensors.
    """

    def __init__(self, config: Optimizer | OptimizerFactory, method: nn.Module) -> None:
        parameters = [parameter for parameter in method.parameters() if parameter.requires_grad]
        self.config = config if isinstance(config, Optimizer) else None
        self.optimizer = config.build(method) if isinstance(config, Optimizer) else config(parameters)
        self.is_capturable = self.config is not None and is_async_device(parameters[0])
        self.lr = float(self.optimizer.param_groups[0]["lr"])
        factors = [group.get("factor", 1) for group in self.optimizer.param_groups]
        self._factors = torch.tensor(factors, dtype=torch.float32, device=parameters[0].device)
        self._rates = torch.zeros_like(self._factors)
        self._prepare_groups()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the torch optimizer's ``state``, and bind its groups to the learning-rate tensors again."""
        self.optimizer.load_state_dict(state)
        self._prepare_groups()

    def start_stage(self, lr_factor: float) -> None:
        """Apply a stage's factor once to an optimizer that has no schedule."""
        for group in () if self.config else self.optimizer.param_groups:
            group["lr"] *= lr_factor

    def update_lr(self, progress: float, step: int, lr_factor: float) -> None:
        """Set the learning rate for the next update. An optimizer from a factory keeps its own.

        Args:
            progress: the completed fraction of the budget.
            step: the number of completed steps.
            lr_factor: the factor of the method's current stage.
        """
        if self.config is None:
            self.lr = float(self.optimizer.param_groups[0]["lr"])
            return
        self.lr = self.config.get_lr(progress, step) * lr_factor
        if self.is_capturable:
            torch.mul(self._factors, self.lr, out=self._rates)
        else:
            for group in self.optimizer.param_groups:
                group["lr"] = self.lr * group["factor"]

    def step(self, grad_scaler: torch.amp.GradScaler) -> None:
        """Update the parameters, unless a gradient is not finite."""
        # Fused Adam is always safe to capture, but PyTorch requires this flag during a capture and warns outside one.
        is_capturing = self._rates.is_cuda and torch.cuda.is_current_stream_capturing()
        groups = [group for group in self.optimizer.param_groups if is_capturing and "capturable" in group]
        try:
            for group in groups:
                group["capturable"] = True
            grad_scaler.step(self.optimizer)
        finally:
            for group in groups:
                group["capturable"] = False
        grad_scaler.update()

    def _prepare_groups(self) -> None:
        for group, rate in zip(self.optimizer.param_groups, self._rates, strict=True):
            if self.is_capturable:
                group["lr"] = rate
            if isinstance(self.optimizer, torch.optim.SGD) and group["fused"] and group["momentum"]:
                for parameter in group["params"]:  # fused SGD leaves these uninitialized if its first step is skipped
                    self.optimizer.state[parameter].setdefault("momentum_buffer", torch.zeros_like(parameter))
