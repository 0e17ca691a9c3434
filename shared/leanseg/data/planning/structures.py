"""Measure the position and the connected components of the structures in one label.

Arrays are ``(slices, rows, columns)`` in the plane of acquisition, and lengths are in voxels.
"""

from dataclasses import dataclass, field

import numpy as np
from scipy import ndimage

from ...transforms.objects import label_components
from ...transforms.resample import resize_image

_MIN_COMPONENT_VOXELS = 4
_FRAGMENT_SIZE_RATIO = 20
_FRAGMENT_DISTANCES = (1, 8, 8)
_THUMBNAIL_SIZE = 96
_MIN_TWIN_CORRELATION = 0.7


@dataclass(frozen=True)
class Structure:
    """One class in one label.

    Attributes:
        centroid: ``(3,)`` mean voxel position.
        spread: ``(3,)`` standard deviation of the voxel positions.
        component_sizes: ``(count,)`` voxel count of each connected component or instance.
        is_fragment: ``(count,)`` whether a component is a speck, or lies next to a much larger component.
        widths: ``(count,)`` mean in-plane width, defined as 4 * area / perimeter. That is the side of a square.
        extents: ``(count, 3)`` size of each component's bounding box.
        twin_offset: in a 2D image, the ``(3,)`` offset of a similar-looking region, if there is one.
        footprint_fraction: the fraction of the voxels in the largest cluster, in a projection along ``open_axis``.
        is_open: ``(3,)`` whether the structure may continue into unlabeled voxels along each axis. Its measures along
            those axes are only lower bounds.
    """

    centroid: np.ndarray
    spread: np.ndarray
    component_sizes: np.ndarray
    is_fragment: np.ndarray
    widths: np.ndarray
    extents: np.ndarray
    twin_offset: np.ndarray | None
    footprint_fraction: float = 1.0
    is_open: np.ndarray = field(default_factory=lambda: np.zeros(3, bool))

    @property
    def open_axis(self) -> int | None:
        """The first axis along which the structure is open. For outlined slices, it is their axis."""
        return int(self.is_open.argmax()) if self.is_open.any() else None


def measure_structures(
    label: np.ndarray, class_count: int, instances: bool, image_2d: np.ndarray | None = None
) -> list[Structure | None]:
    """Return the structure of each class, or ``None`` for the background and for absent classes.

    Args:
        label: class indices, or instance ids if ``instances`` is set.
        class_count: the number of classes, including the background.
        instances: whether ``label`` holds the instance ids of a single class.
        image_2d: the ``(channels, 1, rows, columns)`` image, if it is a 2D image.
    """
    classes = np.ascontiguousarray((label > 0).view(np.uint8) if instances else label)
    structures: list[Structure | None] = [None] * class_count
    for index, box in enumerate(ndimage.find_objects(classes, class_count - 1), 1):
        if box is None:
            continue
        mask = classes[box] == index
        centroid, spread = _compute_moments(mask)
        structures[index] = Structure(
            centroid + np.array([side.start for side in box]),
            spread,
            *_measure_components(label[box] if instances else label_components(mask)),
            None if image_2d is None or instances else _find_twin(image_2d, box),
        )
    return structures


def measure_body(image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the ``(3,)`` centroid and spread of the voxels of ``image`` that are clearly brighter than air."""
    steps = np.maximum(np.array(image.shape) // 64, 1)
    sample = image[tuple(slice(None, None, step) for step in steps)].astype(np.float32)
    low, high = np.percentile(sample, [2, 98])
    centroid, spread = _compute_moments(sample >= low + 0.15 * (high - low))
    return centroid * steps, spread * steps


def _compute_moments(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and standard deviation of the positions in ``mask``. Each voxel counts as a unit cube."""
    means, variances = [], []
    for other_axes in ((1, 2), (0, 2), (0, 1)):
        counts = mask.sum(other_axes)
        positions = np.arange(len(counts))
        means.append(np.average(positions, weights=counts))
        variances.append(np.average((positions - means[-1]) ** 2, weights=counts) + 1 / 12)
    return np.array(means), np.sqrt(variances)


def _measure_components(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return ``component_sizes``, ``is_fragment``, ``widths`` and ``extents`` for a map of component ids."""
    sizes = np.bincount(ids.ravel())
    sizes[0] = 0
    run_counts = np.zeros(len(sizes), int)  # runs along rows and along columns: half the perimeter
    for oriented in (ids, ids.swapaxes(1, 2)):
        is_run_start = oriented > 0
        is_run_start[..., 1:] &= oriented[..., 1:] != oriented[..., :-1]
        run_counts += np.bincount(oriented[is_run_start], minlength=len(sizes))
    boxes = {index: box for index, box in enumerate(ndimage.find_objects(ids), 1) if box}
    is_fragment, max_size = sizes < _MIN_COMPONENT_VOXELS, sizes.max()
    for index, box in boxes.items():
        if not is_fragment[index] and _FRAGMENT_SIZE_RATIO * sizes[index] <= max_size:
            neighborhood = tuple(
                slice(max(side.start - distance, 0), side.stop + distance)
                for side, distance in zip(box, _FRAGMENT_DISTANCES, strict=True)
            )
            is_fragment[index] = _FRAGMENT_SIZE_RATIO * sizes[index] <= sizes[ids[neighborhood]].max()
    present = list(boxes)
    extents = np.array([[side.stop - side.start for side in box] for box in boxes.values()])
    return sizes[present], is_fragment[present], 2 * sizes[present] / run_counts[present], extents


def _find_twin(image: np.ndarray, box: tuple[slice, ...]) -> np.ndarray | None:
    """Return the offset to the region of a 2D image that best matches the content of ``box`` or its mirror image."""
    shape = np.array(image.shape[2:])
    starts, stops = np.array([(side.start, side.stop) for side in box[1:]]).T
    if (stops - starts > shape / 2).all():
        return None
    from skimage.feature import match_template

    size = np.maximum(np.round(shape * min(1, _THUMBNAIL_SIZE / shape.max())), 1).astype(int)
    thumbnail = resize_image(image, (1, *size.tolist()))[:, 0].mean(0).numpy()
    scale, margin = size / shape, np.maximum(0.1 * (stops - starts), 2 * shape / size)
    starts, stops = (np.round(edge * scale).astype(int).clip(0, size) for edge in (starts - margin, stops + margin))
    template = thumbnail[starts[0] : stops[0], starts[1] : stops[1]]
    scores = np.max([match_template(thumbnail, np.flip(template, axes)) for axes in ((), (0,), (1,))], 0)
    offsets = np.indices(scores.shape).reshape(2, -1).T - starts
    scores = scores.ravel() * (np.abs(offsets) > 0.6 * np.array(template.shape)).any(1)
    return np.array([0, *offsets[scores.argmax()] / scale]) if scores.max() > _MIN_TWIN_CORRELATION else None
