"""From a scan to a mask on the scan's own grid, given only a plan and a network."""

import math
from collections.abc import Callable
from functools import cached_property, partial

import numpy as np
import torch
from torch import nn

from ...data.planning.plan import Plan
from ...data.planning.preprocessing import preprocess_image, stack_context_slices
from ...errors import InputError, logger
from ...io import Scan
from ...networks.conv_bn_fusion import fuse_conv_bn
from ..devices import get_memory_format, move_module_to_device, use_full_precision
from .postprocessing import discretize_probabilities, keep_largest_components
from .prediction import Prediction, compute_confidence
from .sliding_window import sliding_window_inference

MAX_WINDOW_SIZE = {2: 1024, 3: 128}
_BATCH_PIXELS = {"cpu": 2**18, "cuda": 2**22}
_MAX_DEVICE_VALUES = 2**27  # larger probability maps are accumulated on the host

Inferer = Callable[[torch.Tensor, Callable[[torch.Tensor], torch.Tensor]], torch.Tensor]


class Predictor:
    """Predicts in float32. Windows depend only on the plan, so all devices give the same mask within rounding.

    Args:
        inferer: maps a batch and a network to logits, in place of the plan's sliding window.
    """

    def __init__(
        self, plan: Plan, network: nn.Module, device: torch.device | str = "cpu", inferer: Inferer | None = None
    ) -> None:
        self.plan, self.network, self.device, self.inferer = plan, fuse_conv_bn(network), torch.device(device), inferer
        move_module_to_device(self.network, self.device, plan.spatial_dims)

    def __call__(self, scan: Scan, fov_mask: np.ndarray | None = None) -> Prediction:
        """Segment ``scan``. Nothing is predicted outside ``fov_mask``, a boolean array on the scan's grid."""
        try:
            with use_full_precision(self.device):
                return self._predict_scan(scan, fov_mask)
        except torch.OutOfMemoryError:
            if self.device.type == "cpu":
                raise
        return self._cpu_fallback(scan, fov_mask)

    def predict_probabilities(self, image: torch.Tensor) -> torch.Tensor:
        """Return ``(classes, slices, rows, columns)`` for a preprocessed ``(channels, slices, rows, columns)`` image.

        The result is on the predictor's device, or on the CPU if it is large.
        """
        try:
            with use_full_precision(self.device):
                return self._run_network(image)
        except torch.OutOfMemoryError:
            if self.device.type == "cpu":
                raise
        return self._cpu_fallback.predict_probabilities(image)

    @cached_property
    def _cpu_fallback(self) -> "Predictor":
        logger.warning("The GPU ran out of memory, so scans that do not fit are predicted on the CPU.")
        return Predictor(self.plan, self.network, "cpu", self.inferer)

    def _predict_scan(self, scan: Scan, fov_mask: np.ndarray | None) -> Prediction:
        plan, preprocessed = self.plan, preprocess_image(scan, self.plan, fov_mask, self.device)
        probabilities, orientation = self._run_network(preprocessed.image), preprocessed.orientation
        if not math.isfinite(probabilities.sum()):
            raise InputError(f"{scan.path}: the network's output is not finite. Its values may be far out of range.")
        removed_fractions = keep_largest_components(probabilities, plan)
        labels = discretize_probabilities(probabilities, plan, orientation.shape, preprocessed.fov_mask)
        confidence = compute_confidence(probabilities, removed_fractions)
        return Prediction(
            scan, plan, preprocessed, orientation.inverse(labels), probabilities, removed_fractions, confidence
        )

    @torch.no_grad()
    def _run_network(self, image: torch.Tensor) -> torch.Tensor:
        plan, size = self.plan, image.shape[-self.plan.spatial_dims :]
        is_large = len(plan.classes) * image[0].numel() > _MAX_DEVICE_VALUES
        image = image.to("cpu" if is_large else self.device)
        max_side = MAX_WINDOW_SIZE[plan.spatial_dims]
        whole_image = [max(patch, min(side, max_side)) for side, patch in zip(size, plan.patch, strict=True)]
        roi_size, overlap = (whole_image, 0.25) if plan.overlap is None else (list(plan.patch), plan.overlap)
        batch_size = max(1, _BATCH_PIXELS[self.device.type] // math.prod(roi_size))
        inferer = self.inferer or partial(
            sliding_window_inference,
            roi_size=roi_size,
            sw_batch_size=batch_size,
            overlap=overlap,
            is_gaussian=plan.overlap is None,
        )
        if plan.spatial_dims == 3:
            return inferer(image[None].float(), self._compute_logits).softmax(1)[0]
        probabilities = torch.empty(len(plan.classes), *image.shape[1:], device=image.device)
        for start in range(0, image.shape[1], batch_size):
            end = min(start + batch_size, image.shape[1])
            batch = stack_context_slices(image, torch.arange(start, end), plan.context).float()
            probabilities[:, start:end] = inferer(batch, self._compute_logits).softmax(1).transpose(0, 1)
        return probabilities

    def _compute_logits(self, images: torch.Tensor) -> torch.Tensor:
        batch = images.to(self.device).contiguous(memory_format=get_memory_format(self.plan.spatial_dims))
        logits = self.network(batch)
        if self.plan.flip_average:
            logits = (logits + sum(self.network(batch.flip(axes)).flip(axes) for axes in ((-1,), (-2,), (-2, -1)))) / 4
        return logits.contiguous().to(images.device)
