"""Sliding-window inference with the result of MONAI's, whose import takes seconds."""

import itertools
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F


def sliding_window_inference(
    images: torch.Tensor,
    predictor: Callable[[torch.Tensor], torch.Tensor],
    roi_size: Sequence[int],
    sw_batch_size: int,
    overlap: float,
    is_gaussian: bool,
) -> torch.Tensor:
    """Return the weighted mean of ``predictor`` over overlapping windows.

    Args:
        images: ``(batch, channels, *size)``. Images smaller than ``roi_size`` are padded symmetrically with zeros.
        sw_batch_size: the maximum number of windows in one call of ``predictor``, if above the number of images.
        overlap: the fraction by which neighboring windows overlap.
        is_gaussian: weight each window by a Gaussian importance map, and not uniformly.
    """
    size = images.shape[2:]
    paddings = [max(0, length - side) for length, side in zip(roi_size, size, strict=True)]
    if any(paddings):
        images = F.pad(images, [amount for total in reversed(paddings) for amount in (total // 2, total - total // 2)])
    crop: list[Any] = [slice(total // 2, total // 2 + side) for total, side in zip(paddings, size, strict=True)]
    ranges = [_get_ranges(side, length, overlap) for side, length in zip(images.shape[2:], roi_size, strict=True)]
    windows: list[Any] = list(itertools.product(*ranges))
    if len(windows) == 1:
        return predictor(images)[..., *crop]

    profiles = [torch.exp(-32 * is_gaussian * ((torch.arange(n) - (n - 1) / 2) / n) ** 2) for n in roi_size]
    importance_map = reduce(lambda a, b: a[..., None] * b, profiles).clamp(min=1e-3).to(images.device)
    output, weights = None, images.new_zeros(images.shape[2:])
    window_count = max(1, sw_batch_size // len(images))
    for group in (windows[start : start + window_count] for start in range(0, len(windows), window_count)):
        results = predictor(torch.cat([images[..., *window] for window in group]))
        output = results.new_zeros(len(images), results.shape[1], *weights.shape) if output is None else output
        for window, result in zip(group, results.split(len(images)), strict=True):
            output[..., *window].addcmul_(result, importance_map)
            weights[*window] += importance_map
    assert output is not None
    return output.div_(weights)[..., *crop]


def _get_ranges(side: int, length: int, overlap: float) -> list[slice]:
    starts = [*range(0, side - length, max(1, int(length * (1 - overlap)))), side - length]
    return [slice(start, start + length) for start in starts]
