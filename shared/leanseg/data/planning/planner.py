"""Create a plan from the fingerprints of the training cases."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from pydantic import PositiveInt

from ...errors import InputError, logger, raise_validation_errors
from ...transforms.intensity import (
    HUWindow,
    IntensityNormalization,
    PercentileNormalize,
    has_offset_tissue_peak,
    is_hounsfield,
)
from ..discovery.channels import are_names_informative, match_channels
from ..labels.schema import LabelSchema
from .anatomy import compute_lower_decile, find_fixed_structures, has_sided_classes
from .fingerprint import CaseFingerprint
from .plan import ComponentConfig, Plan, Postprocessing
from .preprocessing import compute_target_shape
from .resolution import MIN_WIDTH_PIXELS, refine_target_grid, round_spacing

_MAX_PADDING_VALUE = -900  # without a modality, only padding this low identifies CT that lacks its intercept


@dataclass(frozen=True, kw_only=True)
class Planner:
    """A bundle's settings for the plan. The remaining fields of the plan are measured from the data.

    Args:
        spatial_dims: 2 for slices and 2D images, 3 for whole volumes.
        resolution: the target size of the median case, in pixels. It is raised if small structures need it. The median
            case is not enlarged, and ``None`` keeps its own spacing.
        patch: the longest side of a training patch. It is reduced to fit small cases.
        context: the number of slices on each side that a 2D network gets as channels.
        colour: whether color images stay ``rgb``, or are reduced to ``grey`` or to their ``green`` channel.
        same_magnification: whether 2D images share a pixel size, as slides do, instead of a field of view.
        field_of_view: estimate each 2D image's field of view, scale by its width, and predict only inside it.
        ct_window: the window for Hounsfield units. The default is measured from the labeled structures.
        intensity: the normalization of all other images.
        instances: whether labels without a class table hold one id per object.
        keep_largest: keep only the largest connected component of every class, of no class or, with ``auto``, of the
            classes that are fixed anatomical structures in the training volumes.
        mirroring: whether augmentation may mirror images. ``auto`` allows it unless a class keeps to one side.
        margin: see :class:`Postprocessing`. It is reduced if it would erase small instances.
        opening: see :class:`Postprocessing`.
        smallest_object: see :class:`Postprocessing`. The default is measured.
        overlap: predict in patch-sized windows that overlap by this fraction, instead of on whole images.
        flip_average: average the predictions for the mirror images of a 2D image, if mirroring is allowed.
        protocol: ``vessels`` selects the threshold from the data and adds the vessel metrics to evaluation.
    """

    spatial_dims: Literal[2, 3] = 2
    resolution: PositiveInt | None = 192
    patch: PositiveInt = 128
    context: int = 0
    colour: Literal["rgb", "grey", "green"] = "rgb"
    same_magnification: bool = False
    field_of_view: bool = False
    ct_window: HUWindow | None = None
    intensity: IntensityNormalization | None = None
    instances: bool = False
    keep_largest: bool | Literal["auto"] = "auto"
    mirroring: bool | Literal["auto"] = "auto"
    margin: int = 0
    opening: int = 0
    smallest_object: float | None = None
    overlap: float | None = None
    flip_average: bool = False
    protocol: Literal["regions", "vessels"] = "regions"

    def __post_init__(self) -> None:
        limits = {"patch": (16, 4096), "context": (0, 8), "margin": (0, 32), "opening": (0, 64), "overlap": (0, 0.9)}
        for name, (low, high) in limits.items():
            if not low <= (value := getattr(self, name) or 0) <= high:
                raise InputError(f"{name} must lie in {low} to {high}, but is {value}.")

    def create_plan(self, cases: Sequence[CaseFingerprint], classes: LabelSchema, modality: str | None = None) -> Plan:
        """Return a plan without a network.

        Args:
            cases: the labeled training cases.
            classes: their label schema.
            modality: the data set's modality. The default is that of the first case.
        """
        first = cases[0]
        if first.is_2d and self.spatial_dims == 3:
            raise InputError(f"{first.case.image[0]}: is a 2D image, but this bundle needs volumes. Use a 2D bundle.")
        modality = modality or first.modality
        mirroring = not has_sided_classes(cases) if self.mirroring == "auto" else self.mirroring
        default_plan = Plan(
            classes=classes,
            modality=modality,
            pictures=first.is_2d,
            context=0 if first.is_2d or self.spatial_dims == 3 else self.context,
            patch=(self.patch,) * self.spatial_dims,
            intensity=self._select_normalization(cases, modality),
            overlap=self.overlap,
            mirroring=mirroring,
            flip_average=self.flip_average and first.is_2d and mirroring,
            protocol=self.protocol if len(classes) == 2 and not classes.instances else "regions",
            **self._select_channels(cases),
            **(self._compute_2d_grid(cases) if first.is_2d else self._compute_volume_grid(cases)),
        )
        plan = refine_target_grid(default_plan, cases, self.margin * classes.instances)
        if plan != default_plan:
            logger.info(f"The resolution is raised above {self.resolution or 'the median'} to keep small structures.")
        shapes = np.array([compute_target_shape(plan, case.orientations[plan.plane], case.fov_width) for case in cases])
        step = 16 if self.spatial_dims == 2 else 8
        patch = [min(self.patch, max(2 * step, step * math.ceil(side / step))) for side in np.median(shapes, 0)]
        postprocessing = self._create_postprocessing(cases, classes, shapes)
        widths = [case.orientations[plan.plane].shape[-1] for case in cases]
        if plan != default_plan and (shapes[:, -1] >= 1.5 * np.array(widths)).any():
            postprocessing = postprocessing.model_copy(update={"block_averaging": True})
        return plan.model_copy(update={"patch": tuple(patch[-self.spatial_dims :]), "postprocessing": postprocessing})

    def _select_channels(self, cases: Sequence[CaseFingerprint]) -> dict[str, Any]:
        if any(case.is_color for case in cases):
            return {"channels": 3 if self.colour == "rgb" else 1, "colour": self.colour}
        if cases[0].is_2d and cases[0].channels == 1:
            return {"channels": 1, "colour": "green" if self.colour == "green" else "grey"}
        names = next((case.channel_names for case in cases if are_names_informative(case.channel_names)), ())
        return {"channels": cases[0].channels, "channel_names": names if len(names) == cases[0].channels else ()}

    def _compute_volume_grid(self, cases: Sequence[CaseFingerprint]) -> dict[str, Any]:
        plane_counts = Counter(case.acquisition_plane[0] or "axial" for case in cases)
        plane = "acquired" if any(case.acquisition_plane[1] for case in cases) else plane_counts.most_common(1)[0][0]
        orientations = [case.orientations[plane] for case in cases]
        spacing = np.median([orientation.spacing for orientation in orientations], 0)
        extent = np.median([np.multiply(orientation.shape, orientation.spacing) for orientation in orientations], 0)
        min_spacing = extent[-self.spatial_dims :].max() / self.resolution if self.resolution else 0
        in_plane = max(min_spacing, spacing[1:].min())
        return {"plane": plane, "spacing_mm": round_spacing((max(spacing[0], in_plane), in_plane, in_plane))}

    def _compute_2d_grid(self, cases: Sequence[CaseFingerprint]) -> dict[str, Any]:
        uses_fov = self.field_of_view and all(case.label is None or case.label.fov_fraction > 0.98 for case in cases)
        widths = [case.fov_width if uses_fov else max(case.orientations["axial"].shape) for case in cases]
        width = float(np.median(widths))
        scale = min(1.0, self.resolution / width) if self.resolution else 1.0
        if self.same_magnification:
            return {"field_of_view": uses_fov, "picture_scale": round(scale, 4)}
        return {"field_of_view": uses_fov, "field_pixels": round(width * scale)}

    def _select_normalization(self, cases: Sequence[CaseFingerprint], modality: str | None) -> ComponentConfig:
        normalization = self.intensity or PercentileNormalize(0.5, 99.5)
        is_declared_ct = (modality or "").upper().removeprefix("CB").startswith("CT")
        # Without a modality, only values far below zero distinguish CT from interpolated MR.
        is_probable_ct = modality is None and any(
            low <= -100 and high < -8 * low for low, high in (case.intensity_range for case in cases)
        )
        if cases[0].channels == 1 and not cases[0].is_2d and (is_declared_ct or is_probable_ct):
            if any(is_hounsfield(case.intensity_quantiles) for case in cases):
                normalization = self.ct_window or _measure_window(cases)
            else:
                _check_intercept(cases, modality)
                logger.warning("These CT scans are not in Hounsfield units, so each is scaled by its own values.")
        return ComponentConfig(name=type(normalization).__name__, args=dict(vars(normalization)))

    def _create_postprocessing(
        self, cases: Sequence[CaseFingerprint], classes: LabelSchema, target_shapes: np.ndarray
    ) -> Postprocessing:
        if classes.instances:
            return self._create_instance_postprocessing(cases, target_shapes)
        if self.keep_largest == "auto":
            return Postprocessing(keep_largest=find_fixed_structures(cases, classes))
        return Postprocessing(keep_largest=tuple(range(1, len(classes))) if self.keep_largest else ())

    def _create_instance_postprocessing(
        self, cases: Sequence[CaseFingerprint], target_shapes: np.ndarray
    ) -> Postprocessing:
        sizes: list[float] = []
        widths: list[float] = []
        for case, shape in zip(cases, target_shapes, strict=True):
            if case.label and (structure := case.label.structures[1]):
                scale = shape / case.orientations["acquired"].shape
                sizes.extend(structure.component_sizes * scale.prod())
                widths.extend(structure.widths[~structure.is_fragment] * scale[-1])
        size, width = np.percentile(sizes, 10), float(compute_lower_decile(widths or [1.0]))
        margin = min(self.margin, max(0, round((width - MIN_WIDTH_PIXELS) / 2)))
        # The threshold is applied to the eroded instances that the network predicts.
        eroded_size = max(math.sqrt(size) - 2 * margin - 1, 0) ** 2
        min_size = round(min(0.5 * size, 0.9 * eroded_size))
        return Postprocessing(
            smallest_object=min_size if self.smallest_object is None else self.smallest_object,
            margin=margin,
            opening=self.opening,
        )


def check_cases_fit_plan(plan: Plan, cases: Sequence[CaseFingerprint]) -> None:
    """Raise one ``InputError`` that lists every case whose channel names or intensities the plan would refuse."""
    errors = []
    for case in cases:
        try:
            match_channels(case.channel_names, plan.channel_names, case.case.image[0])
        except InputError as error:
            errors += error.errors
        try:
            plan.build_normalization().compute_intensity_range(np.array([case.intensity_quantiles] * plan.channels))
        except InputError as error:
            advice = "" if plan.modality else " If these scans are not CT, give their 'modality' in dataset.json."
            errors.append(f"{case.case.image[0]}: {error}{advice}")
    raise_validation_errors(errors)


def _check_intercept(cases: Sequence[CaseFingerprint], modality: str | None) -> None:
    """Refuse CT scans that all lack their intercept. Cone-beam CT is exempt, because it is often uncalibrated."""
    low, high = cases[0].intensity_range
    is_ct = modality.upper().startswith("CT") if modality else low <= _MAX_PADDING_VALUE
    if is_ct and all(has_offset_tissue_peak(np.asarray(case.intensity_quantiles)) for case in cases):
        raise InputError(
            f"{cases[0].case.image[0]}: values run from {low:.4g} to {high:.4g} with soft tissue near +1000, as in "
            "every training scan, so the CT lacks its rescale intercept. Convert the scans to Hounsfield units, "
            "usually by subtracting 1024. To scale each scan by its own values instead, set 'modality' to 'other' in "
            "dataset.json."
        )


def _measure_window(cases: Sequence[CaseFingerprint]) -> HUWindow:
    """Return the foreground's intensity range with a margin, limited to the range of the training scans."""
    quantiles = np.array([case.label.quantiles for case in cases if case.label and case.label.quantiles is not None])
    minima, maxima = np.transpose([case.intensity_range for case in cases])
    low, high = max(quantiles.min() - 150, minima.min()), min(quantiles.max() + 100, maxima.max())
    return HUWindow(math.floor(low), math.ceil(high))
