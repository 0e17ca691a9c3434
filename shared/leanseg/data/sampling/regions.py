"""Copy rectangular regions of cached cases into one zero-padded batch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ...transforms.transfer import is_async_device
from .cache import CachedCase


class Regions(NamedTuple):
    """One region for each patch. Slice indices outside a case are clamped, so end slices repeat as context.

    Attributes:
        starts, sizes: ``(patches, 3)`` voxels along ``(slice, row, column)``.
    """

    cases: Sequence[CachedCase]
    starts: np.ndarray
    sizes: np.ndarray


def copy_regions(
    regions: Regions, buffer_size: Sequence[int], names: Sequence[str], device: torch.device
) -> tuple[torch.Tensor, torch.Tensor]:
    """Copy region by region, which is the fastest way on a CPU and works for cases on any device.

    Returns:
        Float images ``(patches, channels, *buffer_size)`` and targets ``(patches, len(names), *buffer_size)``.
    """
    images = torch.zeros(len(regions.cases), len(regions.cases[0].image), *buffer_size, device=device)
    targets = torch.zeros(len(regions.cases), len(names), *buffer_size, device=device)
    rows = zip(regions.cases, regions.starts.tolist(), regions.sizes.tolist(), strict=True)
    for row, (case, (z, y, x), (depth, height, width)) in enumerate(rows):
        slices: Any = slice(z, z + depth)
        if z < 0 or z + depth > case.image.shape[1]:
            slices = np.arange(z, z + depth).clip(0, case.image.shape[1] - 1).tolist()
        source: Any = (..., slices, slice(y, y + height), slice(x, x + width))
        images[row, :, :depth, :height, :width].copy_(case.image[source], non_blocking=True)
        for index, name in enumerate(names):
            targets[row, index, :depth, :height, :width].copy_(case.targets[name][source], non_blocking=True)
    return images, targets


class PackedCases:
    """Cases concatenated into flat tensors, from which one gather reads the regions of a whole batch."""

    def __init__(self, cases: Sequence[CachedCase]) -> None:
        unique = list({id(case): case for case in cases}.values())
        offsets = np.cumsum([0, *(case.image[0].numel() for case in unique)]).tolist()
        self._layouts = {
            id(case): (offset, *case.image.shape[1:]) for case, offset in zip(unique, offsets, strict=False)
        }
        self.images = torch.cat([case.image.flatten(1) for case in unique], 1)
        self.targets = {
            name: torch.cat([case.targets.get(name, case.image[0].bool()).flatten() for case in unique])
            for name in {name for case in unique for name in case.targets}
        }

    @staticmethod
    def is_supported(cases: Sequence[CachedCase]) -> bool:
        """Return whether all cases lie on a GPU, with enough free memory for a second copy."""
        tensors = {id(tensor): tensor for case in cases for tensor in (case.image, *case.targets.values())}.values()
        if not all(map(is_async_device, tensors)):
            return False
        image = cases[0].image
        return not image.is_cuda or sum(t.nbytes for t in tensors) < torch.cuda.mem_get_info(image.device)[0] // 4

    def describe_regions(self, regions: Regions) -> np.ndarray:
        """Return a ``(patches, 10)`` table of each case's offset and shape, and the region's start and size."""
        return np.hstack([[self._layouts[id(case)] for case in regions.cases], regions.starts, regions.sizes])

    def gather_regions(
        self, table: torch.Tensor, buffer_size: Sequence[int], names: Sequence[str]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the result of :func:`copy_regions` for a table from :meth:`describe_regions`."""
        columns = table.T[:, :, None, None, None]
        indices, is_inside = torch.zeros_like(columns[0]), columns[0] >= 0
        for axis, length in enumerate(buffer_size):
            extent, start, size = columns[1 + axis :: 3]
            steps = torch.arange(length, device=table.device).view(-1, *[1] * (2 - axis))
            indices = indices * extent + (start + steps).clamp_(min=0).minimum(extent - 1)
            is_inside = is_inside & (steps < size)
        indices += columns[0]
        images = torch.where(is_inside, self.images[:, indices], 0).transpose(0, 1).float()
        targets = [(self.targets[name][indices] * is_inside).float() for name in names]
        return images, torch.stack(targets, 1) if names else images[:, :0]
