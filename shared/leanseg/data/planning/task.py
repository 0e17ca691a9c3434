"""The behavior that differs between the segmentation of regions, of instances and of vessels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from scipy import ndimage

from ...transforms.objects import label_components, relabel_sequential, resize_instances, separate_objects
from ..labels.label import UNKNOWN, Label
from ..labels.resizing import fill_unknown, resize_any, resize_label
from ..labels.schema import LabelSchema

if TYPE_CHECKING:
    from .plan import Postprocessing


@dataclass(frozen=True)
class RegionTask:
    """Labels and predictions hold class indices. ``Plan.task`` returns the task of a plan.

    Attributes:
        extra_tables: the score tables that evaluation writes besides those of every task.
        tunes_threshold: whether the foreground threshold is selected from the data.
        mask_description: the model card's sentence about the values of a mask, if they are not label codes.
        final_step_description: the step after class indices are chosen, for the description of an exported model.
    """

    classes: LabelSchema
    postprocessing: "Postprocessing"

    extra_tables: ClassVar[tuple[str, ...]] = ()
    tunes_threshold: ClassVar[bool] = False
    mask_description: ClassVar[str] = ""
    final_step_description: ClassVar[str] = ""

    def compute_targets(self, label: Label, shape: Sequence[int]) -> dict[str, np.ndarray]:
        """Return the training targets of a ``(slices, rows, columns)`` label, resized to ``shape``."""
        return {"label": resize_label(label, shape)}

    def convert_to_labels(
        self, indices: np.ndarray, target_shape: Sequence[int], fov_mask: np.ndarray | None
    ) -> np.ndarray:
        """Return the final labels for class ``indices``, which were predicted on a grid of ``target_shape``."""
        return indices

    def convert_to_targets(self, labels: np.ndarray) -> dict[str, np.ndarray]:
        """Return the training targets for ``labels`` that were predicted on the target grid."""
        return {"label": labels}

    def convert_to_separated_indices(self, labels: np.ndarray) -> np.ndarray:
        """Return class indices in which touching instances are separated by background."""
        return labels

    def update_labels(self, labels: np.ndarray, indices: np.ndarray) -> np.ndarray:
        """Return the labels for class ``indices`` that a transform derived from the predicted ``labels``."""
        return indices

    def number_instances(self, labels: np.ndarray, indices: np.ndarray) -> np.ndarray:
        """Return instance ids for predicted ``labels``, whose class ``indices`` are 0 outside the objects."""
        return label_components(indices > 0)

    def select_true_labels(self, values: np.ndarray, region_mask: np.ndarray) -> np.ndarray:
        """Return the reference for ``extra_tables``, given a label's ``values`` and its mask of the model's region."""
        return region_mask

    def count_instances(self, labels: np.ndarray) -> int | None:
        """Return the number of instances in predicted ``labels``, or ``None`` if the task has no instances."""
        return None

    def get_region_mask(self, labels: np.ndarray, name: str) -> np.ndarray:
        """Return the voxels of predicted ``labels`` that are in the region ``name``."""
        first, *others = self.classes.get_regions()[name]
        mask = labels == first
        for index in others:
            mask |= labels == index
        return mask


class VesselTask(RegionTask):
    """One class of thin structures, which is also scored by the protocols of the retinal vessel literature."""

    extra_tables = ("vessels",)
    tunes_threshold = True


class InstanceTask(RegionTask):
    """Labels and predictions hold one id per object. The network predicts eroded objects, so that they do not touch."""

    extra_tables = ("objects", "object_cases")
    mask_description = "Masks hold one id per object."
    final_step_description = "Label the 8-connected components, then remove, fill and dilate them by the plan."

    def compute_targets(self, label: Label, shape: Sequence[int]) -> dict[str, np.ndarray]:
        if not label.is_partial:
            return self.convert_to_targets(resize_instances(label.values, shape, self.postprocessing.margin))
        # Without filling, the edge of an unlabeled area would be eroded as if it were the edge of an object.
        is_known = resize_any(label.values != UNKNOWN, shape)
        ids = resize_instances(fill_unknown(label.values), shape, self.postprocessing.margin) * is_known
        return {"instances": ids, "label": np.where(is_known, ids > 0, np.int16(UNKNOWN))}

    def convert_to_labels(
        self, indices: np.ndarray, target_shape: Sequence[int], fov_mask: np.ndarray | None
    ) -> np.ndarray:
        settings, scale = self.postprocessing, indices.shape[-1] / target_shape[-1]
        min_size = settings.smallest_object * indices.size / math.prod(target_shape)
        ids = separate_objects(indices, min_size, settings.margin * scale, round(settings.opening * scale))
        return ids if fov_mask is None else relabel_sequential(ids * fov_mask)

    def convert_to_targets(self, labels: np.ndarray) -> dict[str, np.ndarray]:
        return {"instances": labels, "label": (labels > 0).view(np.uint8)}

    def convert_to_separated_indices(self, labels: np.ndarray) -> np.ndarray:
        return ((labels > 0) & (labels == ndimage.maximum_filter(labels, 3))).view(np.uint8)

    def update_labels(self, labels: np.ndarray, indices: np.ndarray) -> np.ndarray:
        """Give each foreground voxel of ``indices`` the nearest instance id in ``labels``, renumbered from 1."""
        foreground, is_background = indices > 0, labels == 0
        if is_background.all():
            return label_components(foreground)
        if (foreground & is_background).any():
            nearest = ndimage.distance_transform_edt(is_background, return_distances=False, return_indices=True)
            labels = labels[tuple(nearest)]
        return relabel_sequential(labels * foreground)

    def number_instances(self, labels: np.ndarray, indices: np.ndarray) -> np.ndarray:
        return labels

    def select_true_labels(self, values: np.ndarray, region_mask: np.ndarray) -> np.ndarray:
        return values

    def count_instances(self, labels: np.ndarray) -> int:
        return int(labels.max())

    def get_region_mask(self, labels: np.ndarray, name: str) -> np.ndarray:
        return labels > 0
