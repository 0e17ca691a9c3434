"""The training loop, which uses methods only through :class:`~leanseg.methods.Method`."""

import itertools
import logging
import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from monai import engines
from torch.nn.parallel import DistributedDataParallel

from ...data.sampling.patches import Batch
from ...errors import InputError
from ...methods.base import LOG_ONLY_PREFIX, Losses, Method
from ...transforms.cuda_graphs import CudaGraphRunner
from ..devices import get_memory_format, move_module_to_device, select_training_dtype
from . import distributed
from .optimizer import Optimizer, OptimizerFactory, ScheduledOptimizer
from .self_training import PseudoLabeler

STEPS_PER_EPOCH = 50
_MAX_GRAPH_BATCH_VALUES = 2**22  # larger batches keep a GPU busy without a graph, which would retain their memory
_GPU_STARTUP_STEPS = 4


@dataclass(frozen=True)
class Budget:
    """The limits of a run, which ends when it reaches either."""

    steps: int | None = None
    seconds: float | None = None


class Trainer(engines.Trainer):
    """A MONAI engine that trains a method until its budget is spent. Handlers attach to ignite's events.

    Each step seeds its random streams from the seed, the rank and the step index, so a checkpoint needs no random
    state. A step with a non-finite gradient is skipped on the device, without a synchronization. ``state.output`` is a
    list of one dictionary of scalar losses, whose sum is under ``loss``, as MONAI's handlers expect.

    Args:
        optimizer_config: an :class:`Optimizer`, or a callable that builds a ``torch.optim`` optimizer from parameters.
        amp: use the narrowest floating-point type that the device supports.

    Attributes:
        step: the number of completed steps, including those before a resume.
        elapsed: the seconds that they took.
        progress: the fraction of the budget that is spent.
        interrupted: whether a signal ended the run early.
    """

    def __init__(
        self,
        method: Method,
        optimizer_config: Optimizer | OptimizerFactory,
        budget: Budget,
        device: torch.device,
        seed: int = 0,
        amp: bool = True,
        pseudo_labeler: PseudoLabeler | None = None,
    ) -> None:
        super().__init__(device, 2**31, itertools.count(), epoch_length=STEPS_PER_EPOCH, decollate=False)
        self.logger.setLevel(logging.CRITICAL)  # ignite would log each exception before raising it
        self.method, self.network, self.optimizer_config = method, method.network, optimizer_config
        self.budget, self.device, self.seed, self.pseudo_labeler = budget, device, seed, pseudo_labeler
        plan = method.labeled.plan
        move_module_to_device(method, device, plan.spatial_dims)
        self.memory_format = get_memory_format(plan.spatial_dims)
        example = torch.zeros(1, plan.in_channels, *plan.patch, device=device)
        self.precision = select_training_dtype(method.network, example) if amp else torch.float32
        is_half = self.precision == torch.float16
        self.grad_scaler = torch.amp.GradScaler(
            device.type, 2.0**14 if is_half else 1.0, growth_interval=2000 if is_half else 2**30
        )
        self.step, self.stage, self.elapsed, self.progress = 0, 0, 0.0, 0.0
        self.interrupted = self._has_signal = False
        self._model: torch.nn.Module = method
        self._rng = np.random.RandomState()
        self._start_time, self._first_step, self._startup_seconds = 0.0, 0, 0.0
        self._create_optimizer()

    @property
    def finished(self) -> bool:
        return self.progress >= 1

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        return self.scheduled_optimizer.optimizer

    def get_checkpoint_state(self) -> dict[str, Any]:
        """Return everything that the next step depends on."""
        parts: dict[str, Any] = {"method": self.method, "optimizer": self.optimizer, "scaler": self.grad_scaler}
        parts["labeller"] = self.pseudo_labeler
        counters = {"step": self.step, "stage": self.stage, "elapsed": self.elapsed}
        return {name: part.state_dict() for name, part in parts.items() if part} | counters

    def load_checkpoint_state(self, checkpoint: dict[str, Any]) -> None:
        """Restore the state that ``get_checkpoint_state`` returned."""
        self.method.load_state_dict(checkpoint["method"])
        self.scheduled_optimizer.load_state_dict(checkpoint["optimizer"])
        self.grad_scaler.load_state_dict(checkpoint["scaler"])
        if self.pseudo_labeler and "labeller" in checkpoint:
            self.pseudo_labeler.load_state_dict(checkpoint["labeller"])
        self.step, self.stage, self.elapsed = checkpoint["step"], checkpoint["stage"], checkpoint["elapsed"]

    def run(self) -> None:
        self._start_time, self._first_step = time.monotonic() - self.elapsed, self.step
        self._update_progress(self.elapsed)
        if not self.finished:
            self.method.train()
            self.state.iteration, self.state.epoch = self.step, self.step // STEPS_PER_EPOCH
            self.state.max_epochs = math.ceil(self.budget.steps / STEPS_PER_EPOCH) if self.budget.steps else 2**31
            if distributed.is_distributed():
                self._model = DistributedDataParallel(self.method, find_unused_parameters=True)
            try:
                with self._handle_signals():
                    super().run()
            except torch.OutOfMemoryError as error:
                raise InputError(
                    f"{self.device} ran out of memory at step {self.step}. Lower --planner#patch or the batch size, "
                    "stop other programs that use the GPU, or train with --device cpu."
                ) from error
            finally:
                self._model = self.method  # the wrapper holds a reference to the process group
        distributed.broadcast_buffers(self.method)

    def sample_batch(self, rng: np.random.RandomState) -> Batch:
        """Return the method's next batch, in the memory format of its network."""
        return {
            name: value.contiguous(memory_format=self.memory_format)
            if value.is_floating_point() and value.ndim
            else value
            for name, value in self.method.draw(rng, self.progress).items()
        }

    def optimize_batch(self, batch: Batch) -> Losses:
        """Run the forward pass, the backward pass and the update, as one CUDA graph where possible."""
        is_large = sum(value.numel() for value in batch.values()) > _MAX_GRAPH_BATCH_VALUES
        return self._optimize_eagerly(batch) if is_large else self.step_runner(batch)

    def _create_optimizer(self) -> None:
        self.scheduled_optimizer = ScheduledOptimizer(self.optimizer_config, self.method)
        supports_graph = self.method.replayable and self.scheduled_optimizer.is_capturable
        backend = self.method.labeled.graph_backend if supports_graph and not distributed.is_distributed() else None
        self.step_runner = CudaGraphRunner(self._optimize_eagerly, self.device, backend)

    def _iteration(self, engine: Any, batchdata: Any) -> list[Losses]:
        stage, lr_factor = self.method.stage(self.progress)
        if stage != self.stage:
            self.stage = stage
            self._create_optimizer()
            self.scheduled_optimizer.start_stage(lr_factor)
        self.scheduled_optimizer.update_lr(self.progress, self.step, lr_factor)

        self._rng.seed([self.seed, distributed.get_rank(), self.step])
        is_cuda = self.device.type == "cuda"
        generator = torch.cuda.default_generators[self.device.index] if is_cuda else torch.default_generator
        generator.manual_seed(self._rng.randint(2**31 - 1))
        losses = self.optimize_batch(self.sample_batch(self._rng))
        self.method.after_step(self.step)
        if self.pseudo_labeler:
            self.pseudo_labeler.after_step(self.step, self.progress)

        self.step += 1
        elapsed = time.monotonic() - self._start_time
        if is_cuda and self.step - self._first_step <= _GPU_STARTUP_STEPS:
            # Loading kernels takes seconds. That shortens the schedule instead of skipping its warm-up.
            self._start_time += elapsed - self.elapsed
            self._startup_seconds += elapsed - self.elapsed
            elapsed = self.elapsed
        self._update_progress(elapsed)
        if self.finished or self.interrupted:
            self.terminate()
        return [losses]

    def _optimize_eagerly(self, batch: Batch) -> Losses:
        self.optimizer.zero_grad()
        with torch.autocast(self.device.type, self.precision, self.precision != torch.float32, cache_enabled=False):
            losses = self._model(batch, self.progress)
        total = torch.stack([value for name, value in losses.items() if not name.startswith(LOG_ONLY_PREFIX)]).sum()
        self.grad_scaler.scale(total).backward()
        self.scheduled_optimizer.step(self.grad_scaler)
        return {name: value.detach() for name, value in {"loss": total, **losses}.items()}

    def _update_progress(self, elapsed: float) -> None:
        self.elapsed, startup, has_signal = distributed.all_reduce_max(elapsed, self._startup_seconds, self._has_signal)
        seconds = self.budget.seconds and max(self.budget.seconds - startup, self.budget.seconds / 2)
        limits = ((self.step, self.budget.steps), (self.elapsed, seconds))
        self.progress = min(1.0, max(elapsed / limit for elapsed, limit in limits if limit))
        self.interrupted = bool(has_signal) and not self.finished

    @contextmanager
    def _handle_signals(self) -> Iterator[None]:
        """The first SIGINT or SIGTERM stops the run after the current step. A second SIGINT stops it at once."""

        def request_stop(number: int, _: object) -> None:
            if self._has_signal and number == signal.SIGINT and not distributed.is_distributed():
                raise KeyboardInterrupt
            self._has_signal = True

        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        previous_handlers = {number: signal.signal(number, request_stop) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous_handlers.items():
                signal.signal(number, handler)
