"""Capture a tensor function as a CUDA graph, and replay it.

The default networks and their augmentation use kernels that finish before Python can launch the next one, so an eager
training step leaves the GPU idle most of the time.
"""

import gc
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch

from ..errors import logger
from .transfer import to_device

NUM_WARMUP_CALLS = 2
MAX_GRAPHS = 32

Tensors = dict[str, torch.Tensor]


class CaptureBackend(Protocol):
    def run_warmup(self, function: Callable[[], Tensors]) -> Tensors:
        """Run ``function`` eagerly on the capture stream, so that libraries select kernels and allocate workspaces."""

    def capture_graph(self, function: Callable[[], Tensors]) -> tuple[Callable[[], None], Tensors]:
        """Return a callable that replays ``function`` on the same memory, and the tensors that it writes."""


class CudaBackend:
    """Its graphs share one memory pool, which is safe because each replay's outputs are copied before the next."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.stream, self.pool = device, torch.cuda.Stream(device), torch.cuda.graph_pool_handle()

    def __reduce__(self) -> tuple[Any, ...]:
        return CudaBackend, (self.device,)

    def run_warmup(self, function: Callable[[], Tensors]) -> Tensors:
        main_stream = torch.cuda.current_stream(self.device)
        self.stream.wait_stream(main_stream)
        with torch.cuda.stream(self.stream):
            outputs = function()
        main_stream.wait_stream(self.stream)
        return outputs

    def capture_graph(self, function: Callable[[], Tensors]) -> tuple[Callable[[], None], Tensors]:
        graph = torch.cuda.CUDAGraph()
        gc.collect()  # a collection during the capture could destroy an unreachable graph, which CUDA forbids then
        with torch.cuda.graph(graph, self.pool, self.stream, capture_error_mode="thread_local"):
            outputs = function()
        return graph.replay, outputs


@dataclass(frozen=True)
class _Graph:
    inputs: Tensors
    replay: Callable[[], None]
    outputs: Tensors


class CudaGraphRunner:
    """Calls ``function(inputs, *constants)``, through one graph for each combination of input shapes and constants.

    Args:
        function: maps named tensors to named tensors without reading a value back from the device.
        device: where the inputs are placed.
        backend: captures the graphs. With ``None``, every call is eager.
    """

    def __init__(self, function: Callable[..., Tensors], device: torch.device, backend: CaptureBackend | None) -> None:
        self.function, self.device, self.backend = function, device, backend
        self.graphs: dict[Hashable, _Graph] = {}
        self._call_counts: Counter[Hashable] = Counter()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts without graphs, since they refer to the original's memory."""
        return CudaGraphRunner, (self.function, self.device, self.backend)

    def __call__(self, inputs: Mapping[str, torch.Tensor | np.ndarray], *constants: Hashable) -> Tensors:
        key = (*((name, value.shape) for name, value in inputs.items()), *constants)
        if (graph := self.graphs.get(key)) is None:
            tensors = {
                name: to_device(value, self.device) if isinstance(value, np.ndarray) else value
                for name, value in inputs.items()
            }
            if self.backend is None or len(self.graphs) >= MAX_GRAPHS:
                return self.function(tensors, *constants)
            self._call_counts[key] += 1
            if self._call_counts[key] <= NUM_WARMUP_CALLS:
                return self.backend.run_warmup(lambda: self.function(tensors, *constants))
            static_inputs = {name: value.clone() for name, value in tensors.items()}
            try:
                replay, outputs = self.backend.capture_graph(lambda: self.function(static_inputs, *constants))
            except RuntimeError as error:
                logger.warning(f"CUDA graph capture failed, so training continues eagerly and more slowly: {error}")
                self.backend = None
                return self.function(tensors, *constants)
            graph = self.graphs[key] = _Graph(static_inputs, replay, outputs)

        for name, value in inputs.items():
            source = to_device(value, torch.device("cpu")) if isinstance(value, np.ndarray) else value
            graph.inputs[name].copy_(source, non_blocking=True)
        graph.replay()
        return {name: value.clone() for name, value in graph.outputs.items()}
