"""Resize ``(..., slices, rows, columns)`` arrays in slabs, preserving the physical extent of the grid."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F

_SLAB_VALUES = 2**23


def iterate_slabs(shape: Sequence[int]) -> Iterator[slice]:
    """Yield slice ranges with a bounded number of values each, for an array of ``(channels, slices, ...)``."""
    count = max(1, _SLAB_VALUES // (shape[0] * math.prod(shape[2:])))
    return (slice(start, min(start + count, shape[1])) for start in range(0, shape[1], count))


def resize_planes(image: torch.Tensor, size: Sequence[int]) -> torch.Tensor:
    """Resize the last two of four axes linearly, with antialiasing when downsampling."""
    if tuple(image.shape[-2:]) == tuple(size):
        return image
    is_downsampling = any(new < old for new, old in zip(size, image.shape[-2:], strict=True))
    if is_downsampling and 1 in size:  # torch's smoothing kernel mishandles an output side of one
        return F.adaptive_avg_pool2d(image, (size[0], size[1]))
    return F.interpolate(image, tuple(size), mode="bilinear", antialias=is_downsampling)


def _resize_depth(image: torch.Tensor, depth: int, selected: slice = slice(None)) -> torch.Tensor:
    """Return the ``selected`` slices of ``image`` resized to ``depth`` slices with a triangular filter."""
    old_depth = image.shape[1]
    if old_depth == depth:
        return image[:, selected]
    centers = (torch.arange(depth)[selected] + 0.5) * old_depth / depth - 0.5
    weights = (1 - (torch.arange(old_depth) - centers[:, None]).abs() / max(old_depth / depth, 1)).clamp(min=0)
    used = weights.any(0).nonzero()[:, 0]
    support = slice(int(used[0]), int(used[-1]) + 1)
    weights = (weights / weights.sum(1, keepdim=True))[:, support].to(image)
    return (weights @ image[:, support].flatten(2)).unflatten(2, image.shape[2:])


def resize_image(
    image: np.ndarray, size: Sequence[int], convert: Callable[[torch.Tensor], torch.Tensor] = lambda slab: slab
) -> torch.Tensor:
    """Resize a ``(channels, slices, rows, columns)`` array of any type, applying ``convert`` to each float slab."""
    planes = [
        resize_planes(convert(torch.from_numpy(image[:, slab_range].astype(np.float32, order="C"))), size[1:])
        for slab_range in iterate_slabs(image.shape)
    ]
    return _resize_depth(torch.cat(planes, 1) if len(planes) > 1 else planes[0], size[0])


def iterate_resized_slabs(
    image: torch.Tensor, size: Sequence[int], block_averaging: bool = False
) -> Iterator[tuple[slice, torch.Tensor]]:
    """Yield ``image`` resized to ``size`` as ``(slice range, slab)`` pairs, which bounds the memory use.

    With ``block_averaging``, a twofold enlargement is undone exactly. The wider triangular filter would shrink tiny
    components.
    """
    is_halved = block_averaging and tuple(image.shape[2:]) == (2 * size[1], 2 * size[2])
    for slab_range in iterate_slabs((len(image), *size)):
        slab = _resize_depth(image, size[0], slab_range)
        yield slab_range, F.avg_pool2d(slab, 2) if is_halved else resize_planes(slab, size[1:])


def resize_classes(classes: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """Resize a map of class indices: each new voxel takes the class that covers most of it."""
    if classes.shape == tuple(size):
        return np.ascontiguousarray(classes)
    result = torch.zeros(tuple(size), dtype=torch.uint8)
    max_fraction, background_fraction = torch.zeros(tuple(size)), torch.ones(tuple(size))
    for index in range(1, int(classes.max()) + 1):
        fraction = resize_image((classes == index)[None], size)[0]
        result[fraction > max_fraction] = index
        max_fraction, background_fraction = torch.maximum(max_fraction, fraction), background_fraction - fraction
    return (result * (max_fraction >= background_fraction)).numpy()


def resize_nearest(ids: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """Resize a map of ids by nearest-neighbor sampling at the voxel centers."""
    indices = [((np.arange(new) + 0.5) * old / new).astype(int) for old, new in zip(ids.shape, size, strict=True)]
    return ids[np.ix_(*indices)]
