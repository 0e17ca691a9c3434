"""A predictor with stock MONAI transforms before and after it, and a stock inferer inside it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from monai import transforms as stock
from monai.data import MetaTensor
from torch import nn

from ...data.planning.plan import Plan
from ...engine.inference.prediction import Prediction
from ...engine.inference.predictor import Predictor
from ...errors import InputError
from ...io import Scan
from .meta_tensors import (
    convert_from_monai_order,
    convert_to_meta_tensor,
    convert_to_monai_order,
    convert_to_scan,
    has_geometry,
)

Transform = Callable[[dict[str, Any]], dict[str, Any]]

_SPATIAL_MODULES = ("monai.transforms.spatial", "monai.transforms.croppad")
_GEOMETRY_REASON = "the plan reorients and resamples the image, and the mask is returned on the image's own grid"
_REFUSAL_REASONS = {
    (stock.Transposed, stock.Invertd): _GEOMETRY_REASON,
    (stock.Activationsd, stock.AsDiscreted): "'pred' is already a one-channel mask of class indices, not logits",
    (stock.SaveImaged,): "leanseg writes the masks itself, with the original label codes",
    (stock.LoadImaged,): "leanseg.bundle.LoadScand reads the image",
}


@dataclass(frozen=True)
class Pipeline:
    """The stock components that a config adds to the plan's own processing.

    Attributes:
        preprocessing: dictionary transforms of ``image``, applied before the plan's normalization and resampling.
        inferer: replaces the plan's sliding window on the normalized and resampled image.
        postprocessing: dictionary transforms of ``pred``, the class indices on the image's own grid.
    """

    preprocessing: Sequence[Transform] = ()
    inferer: Callable[..., Any] | None = None
    postprocessing: Sequence[Transform] = ()


class PipelinePredictor:
    """Has the interface of :class:`Predictor`, and gives the same result if ``pipeline`` is empty."""

    def __init__(self, plan: Plan, network: nn.Module, device: torch.device, pipeline: Pipeline) -> None:
        self.plan, self.pipeline = plan, pipeline
        self._predictor = Predictor(plan, network, device, self._run_inferer if pipeline.inferer else None)
        for transform in pipeline.postprocessing:
            _check_applied_labels(transform, plan)

    def __call__(self, scan: Scan, fov_mask: np.ndarray | None = None) -> Prediction:
        if not (self.pipeline.preprocessing or self.pipeline.postprocessing):
            return self._predictor(scan, fov_mask)
        data = {"image": convert_to_meta_tensor(scan)}
        for transform in self.pipeline.preprocessing:
            with _report_failure("preprocessing", transform):
                data = transform(data)
        prediction = self._predictor(convert_to_scan(data["image"]) if self.pipeline.preprocessing else scan, fov_mask)
        labels = self._apply_postprocessing(prediction, data) if self.pipeline.postprocessing else prediction.labels
        return replace(prediction, scan=scan, labels=labels)

    def _run_inferer(self, batch: torch.Tensor, network: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
        assert self.pipeline.inferer is not None
        expected_shape = (len(batch), len(self.plan.classes), *batch.shape[2:])
        note = f" The network is {self.plan.spatial_dims}D, and was trained on patches of {list(self.plan.patch)}."
        with _report_failure("inferer", self.pipeline.inferer, note):
            logits = self.pipeline.inferer(batch, network)
            if tuple(logits.shape) != expected_shape:
                raise ValueError(f"expected logits of shape {expected_shape}, but received {tuple(logits.shape)}")
        return logits.to(batch.device)

    def _apply_postprocessing(self, prediction: Prediction, data: dict[str, Any]) -> np.ndarray:
        """Return the transformed ``(k, j, i)`` labels. Instances are transformed as one foreground class."""
        classes, affine = self.plan.classes, data["image"].affine
        indices = classes.to_class_indices(prediction.labels).astype(np.uint8)
        mask = convert_to_monai_order(indices[None], prediction.scan.is_2d)
        data["pred"] = MetaTensor(torch.from_numpy(mask.copy()), affine.clone())
        for transform in self.pipeline.postprocessing:
            with _report_failure("postprocessing", transform):
                if isinstance(transform, stock.RemoveSmallObjectsd) and transform.converter.independent_channels:
                    data = _apply_per_class(transform, data, len(classes))
                else:
                    data = transform(data)
        pred = torch.as_tensor(data["pred"])
        if len(pred) == 1 and has_geometry(pred, mask.shape[1:], affine):
            values = convert_from_monai_order(pred)[0]
            if np.isin(np.unique(values), range(len(classes))).all():
                return self.plan.task.update_labels(prediction.labels, values.astype(np.uint8))
        raise InputError(
            f"Config entry 'postprocessing': 'pred' must keep its affine and its shape {mask.shape}, and contain only "
            f"the class indices 0 to {len(classes) - 1}."
        )


def list_transforms(entry_id: str, transforms: Any, key: str) -> list[Transform]:
    """Flatten a config entry's ``Compose`` or list, and refuse the transforms that would give a wrong mask.

    Args:
        entry_id: the entry's name, for error messages.
        transforms: the evaluated entry.
        key: the dictionary key that the transforms operate on.
    """
    if transforms is None:
        return []
    if type(transforms) is stock.Compose or isinstance(transforms, list | tuple):
        children = getattr(transforms, "transforms", transforms)
        return [transform for child in children for transform in list_transforms(entry_id, child, key)]
    reason = next((text for types, text in _REFUSAL_REASONS.items() if isinstance(transforms, types)), None)
    if any(base.__module__.startswith(_SPATIAL_MODULES) for base in type(transforms).__mro__):
        reason = _GEOMETRY_REASON
    elif isinstance(transforms, stock.MapTransform) and key not in transforms.keys:
        reason = reason or f"its keys {list(transforms.keys)} do not include '{key}'"
    elif not callable(transforms) or (
        type(transforms).__module__.startswith("monai.") and not isinstance(transforms, stock.MapTransform)
    ):
        reason = f"expected a dictionary transform with keys: {key}"
    if reason:
        raise InputError(f"Config entry '{entry_id}': {type(transforms).__name__} cannot be used: {reason}.")
    return [transforms]


@contextmanager
def _report_failure(entry_id: str, component: object, note: str = "") -> Iterator[None]:
    try:
        yield
    except (InputError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # a user's component may raise any exception
        cause = f"{type(error).__name__}: {' '.join(str(error).split())}"
        raise InputError(f"Config entry '{entry_id}': {type(component).__name__} failed ({cause}).{note}") from error


def _check_applied_labels(transform: Transform, plan: Plan) -> None:
    """Refuse label codes in place of class indices. MONAI stores them on the wrapped array transform."""
    for attribute in getattr(transform, "__dict__", {}).values():
        labels = getattr(attribute, "applied_labels", None) or ()
        if not set(labels) <= set(range(len(plan.classes))):
            raise InputError(
                f"Config entry 'postprocessing': applied_labels={list(labels)} of {type(transform).__name__} must be "
                f"class indices, not label codes: {dict(enumerate(plan.classes.names))}."
            )


def _apply_per_class(transform: Transform, data: dict[str, Any], class_count: int) -> dict[str, Any]:
    """Apply ``transform`` to each class's binary mask. ``RemoveSmallObjectsd`` would take a class for one object."""
    pred = data["pred"]
    masks = (index * transform(data | {"pred": (pred == index).byte()})["pred"] for index in range(1, class_count))
    return data | {"pred": sum(masks)}
