"""Object-level Dice as a trainable loss (Xie et al., MICCAI 2020)."""

from dataclasses import dataclass

import numpy as np
import torch

from ..transforms import device_objects
from ..transforms.objects import label_components
from ..transforms.transfer import is_async_device
from .dice import upcast_to_float32

_MAX_OBJECTS = 511


@dataclass(frozen=True)
class ObjectDiceLoss:
    """One minus the GlaS object-level Dice of each image, averaged over the batch. It is exact for binary predictions.

    Objects, matches and weights are discrete and have no gradient; only the overlaps are soft. Pixels outside the
    predicted objects get no gradient, so it must be added to a pixel-level loss. On a GPU, all objects of a patch
    after the 510th count as one.
    """

    def __call__(self, logits: torch.Tensor, instances: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
        """``instances`` is ``(batch, *size)`` object ids, with 0 for background. All foreground classes are merged.

        Pixels outside a boolean ``mask`` are ignored.
        """
        probs = 1 - upcast_to_float32(logits).softmax(1)[:, 0]
        return self.compute_from_probabilities(probs if mask is None else probs * mask, instances)

    def compute_from_probabilities(self, probs: torch.Tensor, instances: torch.Tensor) -> torch.Tensor:
        """Compute the loss for ``(batch, *size)`` foreground probabilities, from one overlap table per image."""
        masks = probs.detach() > 0.5
        if is_async_device(probs) and probs.ndim == 3:
            num_rows = num_columns = _MAX_OBJECTS + 1
            predicted_ids = device_objects.label_components(masks).clamp(max=_MAX_OBJECTS)
            instances = device_objects.relabel_sequential(instances).clamp(max=_MAX_OBJECTS)
        else:
            predicted_ids = torch.from_numpy(np.stack([label_components(mask) for mask in masks.cpu().numpy()])).to(
                probs.device
            )
            # One extra row and column, so that the table is not empty when there are no objects.
            num_rows, num_columns = int(predicted_ids.max()) + 2, int(instances.max()) + 2
        keys = (predicted_ids * num_columns + instances).flatten(1)

        def sum_by_object_pair(values: torch.Tensor) -> torch.Tensor:
            return (
                probs.new_zeros(len(probs), num_rows * num_columns)
                .scatter_add(1, keys, values.flatten(1))
                .view(-1, num_rows, num_columns)
            )

        counts, soft_counts = sum_by_object_pair(torch.ones_like(probs)), sum_by_object_pair(probs)
        predicted_area, true_area = counts.sum(2)[:, 1:], counts.sum(1)[:, 1:]
        dice = 2 * soft_counts[:, 1:, 1:] / (soft_counts.sum(2)[:, 1:, None] + true_area[:, None]).clamp(min=1e-6)
        score = torch.zeros_like(probs.flatten(1)[:, 0])
        for area, axis in ((predicted_area, 2), (true_area, 1)):
            match_indices = counts[:, 1:, 1:].argmax(axis, keepdim=True)
            score = (
                score + (area * dice.gather(axis, match_indices).squeeze(axis)).sum(1) / area.sum(1).clamp(min=1) / 2
            )
        return ((1 - score) * (predicted_area.sum(1) + true_area.sum(1) > 0)).mean()
