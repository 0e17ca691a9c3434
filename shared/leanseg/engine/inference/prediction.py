"""The result of segmenting one scan."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import torch

from ...data.planning.plan import Plan
from ...data.planning.preprocessing import PreprocessedImage
from ...io import Scan, Structures
from ...transforms.resample import iterate_resized_slabs


@dataclass(frozen=True)
class Prediction:
    """A segmented scan.

    Attributes:
        labels: class indices or instance ids, ``(k, j, i)`` like the scan.
        probabilities: ``(classes, slices, rows, columns)`` at the plan's resolution, on the predictor's device or CPU.
        removed_fractions: for each class in ``keep_largest``, the fraction of its voxels that was removed.
        confidence: see :func:`compute_confidence`.
    """

    scan: Scan
    plan: Plan
    preprocessed: PreprocessedImage
    labels: np.ndarray
    probabilities: torch.Tensor
    removed_fractions: dict[int, float]
    confidence: float

    @cached_property
    def sizes(self) -> list[int]:
        """The voxel count of each class."""
        classes = self.plan.classes
        planes = self.preprocessed.orientation(classes.to_class_indices(self.labels))
        return np.sum([np.bincount(plane.ravel(), minlength=len(classes)) for plane in planes], 0).tolist()

    @property
    def mask(self) -> np.ndarray:
        """The labels in the user's label codes, or instance ids."""
        return self.plan.classes.to_label_codes(self.labels)

    @property
    def region_sizes(self) -> dict[str, int]:
        """The voxel count of each region by name."""
        regions = self.plan.classes.get_regions()
        return {name: sum(self.sizes[index] for index in indices) for name, indices in regions.items()}

    @property
    def region_masks(self) -> Structures:
        """The boolean ``(k, j, i)`` mask of each region by name, computed on access."""
        get_mask = partial(self.plan.task.get_region_mask, self.labels)
        return Structures(self.scan.path, [(name, partial(get_mask, name)) for name in self.plan.classes.get_regions()])

    def compute_foreground_probability(self) -> np.ndarray:
        """Return the probability of any foreground class, ``(k, j, i)`` like the scan."""
        orientation, foreground = self.preprocessed.orientation, self.probabilities[1:].sum(0, keepdim=True)
        resized = iterate_resized_slabs(foreground, orientation.shape, self.plan.postprocessing.block_averaging)
        slabs = [slab[0].cpu() for _, slab in resized]
        return orientation.inverse(torch.cat(slabs).numpy())


def compute_confidence(probabilities: torch.Tensor, removed_fractions: Mapping[int, float]) -> float:
    """Return the mean foreground Dice that the mask would have if ``probabilities`` were calibrated.

    A class that is not predicted anywhere scores 0, and removed components count as false negatives.
    """
    class_count, flat = len(probabilities), probabilities.flatten(1)
    max_probabilities, indices = flat.max(0)
    predicted_sizes = torch.bincount(indices, minlength=class_count).cpu()
    overlaps = torch.bincount(indices, max_probabilities.double(), minlength=class_count).cpu()
    kept_fractions = torch.tensor([1 - removed_fractions.get(index, 0) for index in range(class_count)])
    expected_dice = 2 * overlaps / (predicted_sizes + flat.sum(1).cpu() / kept_fractions).clamp(min=1)
    return float(expected_dice[1:].mean())
