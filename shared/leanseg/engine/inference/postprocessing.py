"""From class probabilities, on any device, to labels on the host."""

from collections.abc import Sequence

import numpy as np
import torch

from ...data.planning.plan import Plan
from ...transforms.objects import get_bounding_box, label_components
from ...transforms.resample import iterate_resized_slabs


def keep_largest_components(
    probabilities: torch.Tensor, plan: Plan, partial_label: np.ndarray | None = None
) -> dict[int, float]:
    """For each class in the plan's ``keep_largest``, move all other components to the background, in place.

    A class of nested regions is connected through the other classes of those regions, which are never removed.

    Args:
        probabilities: ``(classes, slices, rows, columns)``.
        partial_label: where it shows a class, the component with the most labeled voxels is kept, whatever its size.

    Returns:
        The fraction of each predicted class that was removed.
    """
    removed_fractions: dict[int, float] = {}
    if not plan.postprocessing.keep_largest:
        return removed_fractions
    indices = probabilities.max(0).indices.byte().cpu().numpy()
    for index in plan.postprocessing.keep_largest:
        if not (mask := indices == index).any():
            continue
        enclosing_classes = plan.classes.get_enclosing_classes(index)
        region = np.isin(indices, enclosing_classes) if len(enclosing_classes) > 1 else mask
        box = get_bounding_box(region)
        components = label_components(region[box])
        removed_fractions[index] = 0.0
        if components.max() > 1:
            sizes = np.bincount(components[mask[box]])
            kept = sizes.argmax()
            if partial_label is not None and (is_labeled := mask[box] & (partial_label[box] == index)).any():
                kept = np.bincount(components[is_labeled]).argmax()
            is_removed = torch.from_numpy(mask[box] & (components != kept)).to(probabilities.device)
            removed = probabilities[index][box] * is_removed
            probabilities[0][box] += removed
            probabilities[index][box] -= removed
            removed_fractions[index] = float(1 - sizes[kept] / sizes.sum())
    return removed_fractions


def discretize_probabilities(
    probabilities: torch.Tensor, plan: Plan, size: Sequence[int], fov_mask: np.ndarray | None = None
) -> np.ndarray:
    """Return class indices or instance ids of shape ``size``. Resizing the probabilities keeps boundaries smooth."""
    settings, is_binary = plan.postprocessing, len(probabilities) == 2
    labels = np.empty(size, np.uint8)
    for slices, slab in iterate_resized_slabs(
        probabilities[1:] if is_binary else probabilities, size, settings.block_averaging
    ):
        labels[slices] = (slab[0] >= settings.threshold if is_binary else slab.max(0).indices).byte().cpu().numpy()
    if fov_mask is not None:
        labels *= fov_mask
    return plan.task.convert_to_labels(labels, probabilities.shape[1:], fov_mask)
