"""Measure one label for planning. A statistic that needs a whole label is omitted where the label is partial."""

import hashlib
from dataclasses import dataclass, replace

import numpy as np
from scipy import ndimage

from ...io import Scan
from ...transforms.objects import get_bounding_box, label_components
from ...transforms.orientation import Orientation
from ..labels.label import UNKNOWN, Label
from ..labels.schema import LabelSchema
from ..labels.sparse_slices import SparseSlices, detect_sparse_slices
from .preprocessing import sample_values
from .structures import Structure, measure_body, measure_structures

_MAX_OPEN_BOUNDARY_FRACTION = 0.25
_MAX_EDGE_BAND_RATIO = 3
_CLUSTER_RADIUS_MM = 5


@dataclass(frozen=True)
class LabelStats:
    """Statistics of one label.

    Attributes:
        sizes: ``(classes,)`` count of the voxels that certainly have each class. All others count as background.
        region_sizes: ``(regions,)`` voxel count of each region, or NaN if it is not wholly labeled.
        is_whole: ``(classes,)`` whether the label decides for every voxel if it has the class.
        open_classes: the classes that the label leaves possible among others, such as those that were not outlined.
        unlabeled_fraction: the fraction of the voxels for which every class is possible.
        has_background: whether the label distinguishes any voxel that can be background from the foreground.
        sparse_slices: the evidence that empty slices were not outlined, if there is any.
        structures: the geometry of each class; ``None`` for the background and for absent classes.
        body: in a volume, the centroid and spread of the body, in the coordinates of ``structures``.
        quantiles: the 0.5th and 99.5th percentile of the first channel in the foreground, if there is foreground.
        thickness: the foreground's mean in-plane width, in millimeters or pixels; 0 for scribbles.
        fov_fraction: the fraction of the foreground inside the given or estimated field of view.
        digest: a hash of the label that does not depend on the storage order.
        legend: the color of each code, for a color mask.
    """

    sizes: np.ndarray
    region_sizes: np.ndarray
    is_whole: np.ndarray
    open_classes: frozenset[int]
    unlabeled_fraction: float
    has_background: bool
    sparse_slices: SparseSlices | None
    structures: list[Structure | None]
    body: tuple[np.ndarray, np.ndarray] | None
    quantiles: np.ndarray | None
    thickness: float
    fov_fraction: float
    digest: str
    legend: dict[int, str]


def measure_label(label: Label, scan: Scan, classes: LabelSchema, fov_mask: np.ndarray | None) -> LabelStats:
    """Return the statistics of ``label``, which lies on the grid of ``scan`` like the optional ``fov_mask``."""
    label = label.fill_outside_fov()
    digest = hashlib.sha256(sample_values(Orientation.from_scan(scan)(label.values)[None]).tobytes())
    digest.update(repr([sorted(entry) for entry in label.class_sets]).encode() * bool(label.class_sets))
    foreground, is_partial = label.get_foreground(), label.is_partial
    count = int(np.count_nonzero(foreground))
    orientation = Orientation.from_scan(scan, "acquired")
    image, known_labels = orientation(scan.data), orientation(label.values.clip(0) if is_partial else label.values)
    structures = measure_structures(known_labels, len(classes), classes.instances, image if scan.is_2d else None)
    sizes = np.array([0, *(entry.component_sizes.sum() if entry else 0 for entry in structures[1:])])
    sizes[0] = foreground.size - sizes.sum()
    regions = classes.get_regions().values()
    region_sizes = np.array([sizes[list(region)].sum() for region in regions], float)
    is_whole = np.full(len(classes), not is_partial)
    if is_partial:
        oriented = Label(orientation(classes.to_class_indices(label.values)), label.class_sets)
        for index in range(1, len(classes)):
            is_inside, is_uncertain = oriented.get_region_masks([index])
            is_whole[index] = not is_uncertain.any()
            if (structure := structures[index]) and not is_whole[index]:
                structures[index] = _mark_open_axes(structure, is_inside, is_uncertain, orientation.spacing)
        for position, region in enumerate(regions):
            if not is_whole[list(region)].all():
                is_inside, is_uncertain = oriented.get_region_masks(region)
                region_sizes[position] = np.nan if is_uncertain.any() else np.count_nonzero(is_inside)
    unlabeled_count = np.count_nonzero(label.values == UNKNOWN) if is_partial else 0
    perimeter = sum(np.count_nonzero(np.diff(plane, axis=axis)) for plane in orientation(foreground) for axis in (0, 1))
    is_scribbled = any(entry.is_open[1:].any() for entry in structures if entry)
    return LabelStats(
        sizes=sizes,
        region_sizes=region_sizes,
        is_whole=is_whole,
        open_classes=frozenset().union(*label.class_sets),
        unlabeled_fraction=unlabeled_count / foreground.size,
        has_background=bool(count + unlabeled_count < foreground.size),
        sparse_slices=detect_sparse_slices(label, scan),
        structures=structures,
        body=None if scan.is_2d else measure_body(image[0]),
        quantiles=np.percentile(scan.data[0][foreground], [0.5, 99.5]) if count else None,
        thickness=0.0 if is_scribbled else 2 * count / max(perimeter, 1) * orientation.spacing[-1],
        fov_fraction=1.0 if fov_mask is None or not count else np.count_nonzero(foreground & fov_mask) / count,
        digest=digest.hexdigest(),
        legend={} if classes.instances else label.legend,
    )


def _mark_open_axes(
    structure: Structure, is_inside: np.ndarray, is_uncertain: np.ndarray, spacing: tuple[float, ...]
) -> Structure:
    """Record along which axes a structure may continue into unlabeled voxels, and widen its spread along them."""
    if np.count_nonzero(is_uncertain) <= _MAX_EDGE_BAND_RATIO * np.count_nonzero(is_inside):
        return structure  # for example an unlabeled band along the edge, which hardly changes the geometry
    box = get_bounding_box(is_inside, margin=1)
    is_open = np.zeros(3, bool)
    for axis in range(3):
        inside, uncertain = np.moveaxis(is_inside[box], axis, 0), np.moveaxis(is_uncertain[box], axis, 0)
        is_boundary = inside[:-1] != inside[1:]
        open_count = np.count_nonzero(is_boundary & (uncertain[:-1] | uncertain[1:]))
        is_open[axis] = open_count > _MAX_OPEN_BOUNDARY_FRACTION * np.count_nonzero(is_boundary)
    spread = np.where(is_open, (structure.spread * spacing).max() / np.array(spacing), structure.spread)
    axis = int(is_open.argmax())
    counts = np.count_nonzero(is_inside[box], axis)
    clusters = label_components(
        ndimage.distance_transform_edt(counts == 0, np.delete(spacing, axis)) <= _CLUSTER_RADIUS_MM
    )
    footprint_fraction = np.bincount(clusters.ravel(), counts.ravel()).max() / counts.sum()
    return replace(structure, is_open=is_open, spread=spread, footprint_fraction=footprint_fraction)
