"""Keep the target grid fine enough for the smallest labeled structures."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .anatomy import compute_lower_decile, find_fixed_structures
from .fingerprint import CaseFingerprint
from .plan import Plan
from .preprocessing import compute_scale_factors

MIN_WIDTH_PIXELS = 2.5
_MIN_LENGTH_PIXELS = 10
_TINY_LENGTH_PIXELS = 7
_MAX_ENLARGED_VOXELS = 2**25
_MIN_DEPTH_SLICES = 3
_MINOR_COMPONENT_FRACTION = 0.01


def refine_target_grid(plan: Plan, cases: Sequence[CaseFingerprint], margin: int = 0) -> Plan:
    """Return ``plan``, with a finer grid if it would shrink labeled components to too few voxels.

    Nine in ten components of each class keep a width of 2.5 pixels, a length of 10 pixels and a depth of 3 slices,
    or else the resolution of their own image. For components under 7 pixels, a 2D plan enlarges images up to twofold.

    Args:
        plan: the plan with the default target grid.
        cases: the labeled training cases.
        margin: the pixels by which each instance is eroded for training, which add to the required width.
    """
    zoom = np.ones(2)  # between slices, in plane
    fixed_structures = find_fixed_structures(cases, plan.classes)
    for index in range(1, len(plan.classes)):
        if len(zooms := _compute_component_zooms(plan, cases, index, margin, index in fixed_structures)):
            zoom = np.maximum(zoom, -compute_lower_decile(-zooms))
    depth_zoom, plane_zoom = np.where(zoom > 1.01, zoom, 1).tolist()
    if depth_zoom == plane_zoom == 1:
        return plan
    update: dict[str, Any]
    if plan.spacing_mm:
        spacing = np.divide(plan.spacing_mm, (depth_zoom, plane_zoom, plane_zoom))
        update = {"spacing_mm": round_spacing(spacing.tolist())}
    elif plan.picture_scale:
        update = {"picture_scale": round(plan.picture_scale * plane_zoom, 4)}
    else:
        update = {"field_pixels": float(round((plan.field_pixels or 0) * plane_zoom))}
    return plan.model_copy(update=update)


def round_spacing(spacing: Sequence[float]) -> tuple[float, ...]:
    """Round each value to four significant digits."""
    return tuple(float(f"{step:.4g}") for step in spacing)


def _compute_component_zooms(
    plan: Plan, cases: Sequence[CaseFingerprint], index: int, margin: int, is_fixed: bool
) -> np.ndarray:
    """Return the ``(count, 2)`` factors, between slices and in plane, by which each component needs a finer grid."""
    zooms, minor_zooms, slice_zooms = [], [], []
    for case in cases:
        if case.label is None or (structure := case.label.structures[index]) is None or structure.is_open[1:].any():
            continue  # scribbles do not show the size of a structure
        orientation = case.orientations[plan.plane]
        extents = np.where(structure.is_open, np.inf, structure.extents)[
            :, [case.orientations["acquired"].order.index(a) for a in orientation.order]
        ]
        lengths = extents[:, 1:].max(1)
        # The 2D networks decode at half resolution, so tiny components are enlarged where memory allows.
        max_scale = np.clip(
            np.sqrt(_MAX_ENLARGED_VOXELS / np.prod(orientation.shape)), 1, 2 if plan.spatial_dims == 2 else 1
        )
        width_scales = np.minimum((MIN_WIDTH_PIXELS + 2 * margin) / structure.widths, 1)
        length_scales = np.minimum(_MIN_LENGTH_PIXELS / lengths, np.where(lengths < _TINY_LENGTH_PIXELS, max_scale, 1))
        in_plane_scales = np.maximum(width_scales, length_scales)
        required_scales = np.column_stack([np.minimum(_MIN_DEPTH_SLICES / extents[:, 0], 1), in_plane_scales])
        scale = compute_scale_factors(plan, orientation, case.fov_width)
        case_zooms = required_scales / (scale[0], scale[1:].min())
        is_minor = structure.component_sizes < _MINOR_COMPONENT_FRACTION * structure.component_sizes.max()
        is_valid = ~structure.is_fragment | structure.is_fragment.all()
        if structure.is_open[0]:
            slice_zooms.append(case_zooms[is_valid & ~is_minor])
            continue
        zooms.append(case_zooms[is_valid & ~is_minor])
        is_compact = lengths < 5 * structure.widths  # unlike a detached branch of a vessel tree
        minor_zooms.append(case_zooms[is_valid & is_minor & is_compact])
    # Tiny components beside a large one are lesions if they recur. Otherwise they are stray brush strokes.
    minor_counts = np.array([len(rows) for rows in minor_zooms])
    if not is_fixed and minor_counts.sum() >= 3 and np.count_nonzero(minor_counts) >= len(minor_counts) / 4:
        zooms += minor_zooms
    # A single slice may graze a large structure, so only the typical cross-section counts.
    if slice_zooms and len(rows := np.concatenate(slice_zooms)):
        zooms.append(np.broadcast_to(np.quantile(rows, 0.5, axis=0, method="lower"), rows.shape))
    return np.concatenate(zooms) if zooms else np.zeros((0, 2))
