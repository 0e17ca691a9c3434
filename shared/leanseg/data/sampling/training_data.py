"""The labeled, unlabeled and source cases of a run, as patch samplers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ...parallel import thread_map
from ...transforms import Augment
from ...transforms.cuda_graphs import CudaBackend
from ...transforms.intensity import HUWindow
from ..labels.label import UNKNOWN
from ..labels.schema import LabelSchema
from ..planning.fingerprint import CaseFingerprint
from ..planning.plan import Plan
from ..planning.planner import Planner
from ..planning.preprocessing import compute_target_shape
from ..planning.split import Split
from .cache import CachedCase, DatasetCache, Targets
from .patches import PatchSampler, PatchTransform


@dataclass
class TrainingData:
    """Each sampler is loaded on first access, and is ``None`` if it would have no cases."""

    split: Split
    plan: Plan
    planner: Planner
    augment: Augment
    cache: DatasetCache
    source_classes: LabelSchema | None = None
    patch_transform: PatchTransform | None = None
    cuda_graphs: bool = True

    @cached_property
    def labeled(self) -> PatchSampler:
        cases = self.cache.load_cases(self.split.training, self.plan)
        cases = [case for case in cases if not case.is_partial or len(case.labeled_slices)]
        return self._create_sampler(_share_class_sets(cases))

    @cached_property
    def unlabeled(self) -> PatchSampler | None:
        return (
            self._create_sampler(self.cache.load_cases(self.split.unlabeled, self.plan))
            if self.split.unlabeled
            else None
        )

    @cached_property
    def source(self) -> PatchSampler | None:
        """The source domain with the target's classes and channels, scaled so that its structures are equally thick."""
        cases, target = self.split.source, self.plan
        if not cases or self.source_classes is None:
            return None
        class_indices = self.source_classes.match_classes(target.classes, "The source set")
        planner = replace(self.planner, colour="rgb" if target.colour == "rgb" else "green")
        plan = planner.create_plan(cases, self.source_classes)
        zoom = _measure_thickness(self.split.training, target) / _measure_thickness(cases, plan)
        median_side = np.median(
            [min(compute_target_shape(plan, case.orientations[plan.plane], case.fov_width)[1:]) for case in cases]
        )
        zoom = float(min(max(zoom, 0.75 * min(target.patch) / median_side), 4))
        update = {
            "spacing_mm": plan.spacing_mm and (plan.spacing_mm[0], *(step / zoom for step in plan.spacing_mm[1:])),
            "picture_scale": plan.picture_scale and plan.picture_scale * zoom,
            "field_pixels": plan.field_pixels and plan.field_pixels * zoom,
        }
        if HUWindow.__name__ not in (plan.intensity.name, target.intensity.name):
            update["intensity"] = target.intensity  # type: ignore[assignment]
        cached_cases = self.cache.load_cases(
            cases,
            plan.model_copy(update=update),
            lambda label: np.where(label < 0, UNKNOWN, class_indices[label.clip(0)].astype(np.int16)),
        )
        for case in cached_cases:
            if len(case.image) != target.channels:
                case.image = case.image[:1].expand(target.channels, -1, -1, -1)
        return self._create_sampler(cached_cases)

    def add_targets(self, cases: Sequence[CachedCase], derive: Callable[[Targets], Targets]) -> None:
        """Compute and cache auxiliary targets from each case's existing ones."""
        derived = thread_map(lambda case: derive(case.get_target_arrays()), cases)
        for case, targets in zip(cases, derived, strict=True):
            case.targets |= {name: self.cache.cache_array(array) for name, array in targets.items()}

    def _create_sampler(self, cases: Sequence[CachedCase]) -> PatchSampler:
        device, augment = self.cache.device, self.augment if self.plan.mirroring else self.augment.preserve_sides()
        backend = CudaBackend(device) if self.cuda_graphs and device.type == "cuda" else None
        return PatchSampler(cases, self.plan, augment, device, self.patch_transform, backend)


def _share_class_sets(cases: list[CachedCase]) -> list[CachedCase]:
    """Renumber the negative label values in place, so that they have the same meaning in all cases of a batch."""
    class_sets = tuple(dict.fromkeys(classes for case in cases for classes in case.class_sets))
    for case in cases:
        label = case.targets["label"]
        masks = [label == -2 - index for index in range(len(case.class_sets))]
        for mask, classes in zip(masks, case.class_sets, strict=True):
            label.masked_fill_(mask, -2 - class_sets.index(classes))
        case.class_sets = class_sets
    return cases


def _measure_thickness(cases: Sequence[CaseFingerprint], plan: Plan) -> float:
    """Return the median width of the labeled structures, in pixels at the plan's resolution."""
    widths = []
    for case in cases:
        orientation = case.orientations[plan.plane]
        if case.label and case.label.thickness:
            scale = compute_target_shape(plan, orientation, case.fov_width)[-1] / (
                orientation.shape[-1] * orientation.spacing[-1]
            )
            widths.append(case.label.thickness * scale)
    return float(np.median(widths)) if widths else 1.0
