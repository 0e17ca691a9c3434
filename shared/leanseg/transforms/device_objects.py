"""Connected components and relabeling as a fixed sequence of tensor operations, without host synchronization."""

import torch
import torch.nn.functional as F

_NUM_MERGE_ITERATIONS = 10
_NUM_POINTER_JUMPS = 6
_MAX_ID = 2**16


def label_components(masks: torch.Tensor) -> torch.Tensor:
    """Label the 8-connected components of boolean ``(batch, rows, columns)`` masks from 1, in row-major order.

    Each iteration merges every pixel set with its lowest neighboring set, then compresses paths by pointer jumping.
    """
    foreground = masks.flatten(1)
    num_pixels = foreground.shape[1]
    pixel_indices = torch.arange(num_pixels, device=masks.device).expand_as(foreground)
    roots = pixel_indices
    for _ in range(_NUM_MERGE_ITERATIONS):
        negated = torch.where(foreground, -roots, -num_pixels).view_as(masks).float()
        min_neighbor_roots = torch.where(foreground, -F.max_pool2d(negated, 3, 1, 1).flatten(1).long(), pixel_indices)
        roots = roots.scatter_reduce(1, roots, min_neighbor_roots, "amin")
        for _ in range(_NUM_POINTER_JUMPS):
            roots = roots.gather(1, roots)
    return ((foreground & (roots == pixel_indices)).cumsum(1).gather(1, roots) * foreground).view_as(masks)


def relabel_sequential(ids: torch.Tensor) -> torch.Tensor:
    """Renumber the ids of each map in ``(batch, *size)`` from 1 without gaps, preserving their order."""
    flat = ids.flatten(1).clamp(max=_MAX_ID)
    present = flat.new_zeros(len(ids), _MAX_ID + 1).scatter_(1, flat, (flat > 0).long())
    return present.cumsum(1).gather(1, flat).view_as(ids)
