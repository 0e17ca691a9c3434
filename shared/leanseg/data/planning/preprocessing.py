"""Orient, normalize and resample a scan to the plan's target grid, for both training and prediction."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch

from ...errors import InputError
from ...io import Scan
from ...limits import MAX_VOXELS
from ...transforms.field_of_view import estimate_field_of_view, measure_fov_width
from ...transforms.orientation import Orientation
from ...transforms.resample import resize_classes, resize_image
from ..discovery.channels import match_channels
from ..labels.label import Label
from .plan import Plan

_SAMPLE_VOXELS = 2**21
_LUMA_WEIGHTS = (0.299, 0.587, 0.114)
_MAX_SLICE_SCALE = 0.55  # a 2D network keeps a scan's own slices unless they are thinner than this fraction


@dataclass(frozen=True)
class PreprocessedImage:
    """A scan as the network's input.

    Attributes:
        image: normalized ``(channels, slices, rows, columns)`` tensor on the target grid.
        orientation: maps between the file's storage order and ``(slices, rows, columns)``.
        fov_mask: boolean ``(slices, rows, columns)`` field of view at the scan's own resolution, if there is one.
    """

    image: torch.Tensor
    orientation: Orientation
    fov_mask: np.ndarray | None

    def compute_targets(self, label: Label | None, plan: Plan) -> dict[str, np.ndarray]:
        """Return those of ``label`` (class indices), ``instances`` and ``field`` that exist, on the target grid.

        Args:
            label: the label on the scan's ``(k, j, i)`` grid, or ``None``. If it is partial, the target ``label`` is
                int16 and keeps its negative values, and ``instances`` is 0 where it is unknown.
            plan: the plan that the image was preprocessed with.
        """
        shape = self.image.shape[1:]
        targets = {} if self.fov_mask is None else {"field": resize_classes(self.fov_mask.view(np.uint8), shape)}
        if label is None:
            return targets
        return targets | plan.task.compute_targets(Label(self.orientation(label.values), label.class_sets), shape)


def sample_values(data: np.ndarray, fov_mask: np.ndarray | None = None, max_count: int = _SAMPLE_VOXELS) -> np.ndarray:
    """Return a regular float32 ``(channels, count)`` sample of a ``(channels, slices, rows, columns)`` image.

    Args:
        data: the image.
        fov_mask: if given, only voxels inside it are sampled.
        max_count: the approximate upper limit of ``count``.
    """
    step = math.ceil(math.sqrt(math.prod(data.shape[1:]) / max_count))
    sample = data[..., ::step, ::step].astype(np.float32, order="C")
    inside = None if fov_mask is None else fov_mask[..., ::step, ::step]
    return sample[:, inside] if inside is not None and inside.any() else sample.reshape(len(data), -1)


def compute_intensity_deciles(image: torch.Tensor) -> np.ndarray:
    """Return the nine deciles of the first channel of a preprocessed image."""
    return np.percentile(sample_values(image[:1, :, ::2, ::2].cpu().numpy()), np.arange(10, 100, 10))


def compute_scale_factors(plan: Plan, orientation: Orientation, fov_width: int) -> np.ndarray:
    """Return the factors by which a scan's slices, rows and columns are resized to the target grid.

    Args:
        plan: the plan that defines the target grid.
        orientation: the scan's shape and spacing after reorientation.
        fov_width: the width of the field of view in pixels, used with ``plan.field_of_view``.
    """
    if plan.spacing_mm is None:
        width = fov_width if plan.field_of_view else max(orientation.shape)
        factor = plan.picture_scale or (plan.field_pixels or width) / width
        return np.array([1, factor, factor])
    scale = np.divide(orientation.spacing, plan.spacing_mm)
    if plan.spatial_dims == 2 and scale[0] > _MAX_SLICE_SCALE:
        scale[0] = 1
    return scale


def compute_target_shape(plan: Plan, orientation: Orientation, fov_width: int) -> tuple[int, ...]:
    """Return a scan's ``(slices, rows, columns)`` on the target grid; see :func:`compute_scale_factors`."""
    scale = compute_scale_factors(plan, orientation, fov_width).tolist()
    return tuple(max(1, round(side * factor)) for side, factor in zip(orientation.shape, scale, strict=True))


def preprocess_image(
    scan: Scan, plan: Plan, fov_mask: np.ndarray | None = None, device: torch.device | str = "cpu"
) -> PreprocessedImage:
    """Orient, normalize and resample a scan.

    Args:
        scan: the image. Its own ``fov_mask`` restricts the field of view, but does not affect the scale.
        plan: the model's plan.
        fov_mask: boolean ``(k, j, i)`` field of view. With ``plan.field_of_view``, the default is an estimate.
        device: where the image is normalized and resampled.

    Raises:
        InputError: if the scan's dimensionality, channels, size or intensities do not fit the plan.
    """
    if plan.pictures and scan.shape[0] == 1:
        scan = replace(scan, affine=None)
    if scan.is_2d != plan.pictures:
        actual, expected = ("a volume", "2D images") if plan.pictures else ("a 2D image with no spacing", "volumes")
        hint = " Give its whole DICOM series, or set SliceThickness and the other geometry tags of this slice."
        hint = hint if scan.is_2d and scan.modality in ("CT", "MR", "PT") else ""
        raise InputError(f"{scan.path}: is {actual}, but the model was trained on {expected}.{hint}")
    orientation = Orientation.from_scan(scan, plan.plane)
    if fov_mask is None and plan.field_of_view:
        fov_mask = estimate_field_of_view(scan.data)
    fov_width = max(scan.shape) if fov_mask is None else measure_fov_width(orientation(fov_mask))
    if scan.fov_mask is not None:
        fov_mask = scan.fov_mask if fov_mask is None else fov_mask & scan.fov_mask
    fov_mask = None if fov_mask is None else orientation(fov_mask)
    data = orientation(_select_channels(scan, plan))
    shape = compute_target_shape(plan, orientation, fov_width)
    if math.prod(shape) * len(plan.classes) > MAX_VOXELS or max(shape[1:]) < 4:
        raise InputError(
            f"{scan.path}: ({scan.describe()}) would be {' x '.join(map(str, shape[::-1]))} voxels at the model's "
            "resolution. Check the spacing and units in its header."
        )
    normalization = plan.build_normalization()
    try:
        bounds = normalization.compute_intensity_range(sample_values(data, fov_mask))
    except InputError as error:
        raise InputError(f"{scan.path}: {error}") from error
    image = resize_image(data, shape, lambda slab: normalization.apply(slab.to(device), bounds))
    return PreprocessedImage(image, orientation, fov_mask)


def stack_context_slices(image: torch.Tensor, slices: torch.Tensor, context: int) -> torch.Tensor:
    """Stack ``context`` neighbors on each side of each slice as channels. The end slices are repeated as padding.

    Args:
        image: ``(channels, depth, rows, columns)``.
        slices: ``(count,)`` slice indices.
        context: the number of neighbors on each side.

    Returns:
        ``(count, channels * (2 * context + 1), rows, columns)``.
    """
    indices = (slices[:, None] + torch.arange(-context, context + 1)).clamp(0, image.shape[1] - 1)
    return image[:, indices.to(image.device)].transpose(0, 1).flatten(1, 2)


def _select_channels(scan: Scan, plan: Plan) -> np.ndarray:
    """Return the scan's data with the plan's channels, in the plan's order."""
    data = scan.data
    if scan.is_color and plan.colour == "green":
        return data[1:2]
    if scan.is_color and plan.colour == "grey":
        return sum(channel * np.float32(weight) for channel, weight in zip(data, _LUMA_WEIGHTS, strict=True))[None]  # type: ignore[index]
    if plan.colour == "rgb" and len(data) == 1:
        return np.broadcast_to(data, (3, *scan.shape))
    order = match_channels(scan.channel_names, plan.channel_names, scan.path)
    if len(data) != plan.channels:
        shape = " x ".join(map(str, data.shape[::-1]))
        names = f" ({', '.join(plan.channel_names)})" if plan.channel_names else ""
        raise InputError(
            f"{scan.path}: has the shape {shape}, so {len(data)} channel{'s or time points' * (len(data) > 1)}, "
            f"but the model takes {plan.channels}{names}."
        )
    return data if order is None else data[order]
