"""Describe the slices of one scan by their encoder features, their content and a model's uncertainty."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from ...data.labels.label import UNKNOWN
from ...data.planning.preprocessing import preprocess_image, sample_values
from ...io import Scan
from ...networks.conv_bn_fusion import fuse_conv_bn
from ...networks.imagenet import SHIPPED_BLOCKS, load_imagenet
from ...networks.resnet import ResNetEncoder
from ...transforms.intensity import HUWindow, PercentileNormalize, is_hounsfield
from ...transforms.orientation import Orientation
from ...transforms.resample import resize_image
from ..devices import move_module_to_device, use_full_precision
from ..inference.predictor import Predictor

_INPUT_SIZE = 128
_POOLED_SIZE = 2
_IMAGENET_MEAN, _IMAGENET_STD = 0.45, 0.225
_INTENSITY_SAMPLE_SIZE = 2**17
_MAX_CANDIDATES = 48  # thinner slices are almost identical to their neighbors
_MIN_RELATIVE_CONTRAST = 0.2
_EDGE_FRACTION = 0.1


@dataclass(frozen=True)
class SliceFeatures:
    """The candidate slices of a scan, in anatomical order. Blank slices are not candidates.

    Attributes:
        axis: see :func:`get_slice_axis`.
        indices: ``(count,)`` indices along ``axis``.
        embeddings: ``(count, features)`` float16 encoder features.
        priors: ``(count,)`` weights in (0, 1], which are lower for low contrast and near the ends of the scan.
    """

    axis: int
    indices: np.ndarray
    embeddings: np.ndarray
    priors: np.ndarray


def get_slice_axis(scan: Scan) -> int:
    """Return the axis of ``(k, j, i)`` along which slices are labeled: the thick axis, or else the axial one."""
    return Orientation.from_scan(scan, "acquired").order[0]


def find_labeled_slices(label_values: np.ndarray, scan: Scan) -> list[int]:
    """Return the indices of the slices in which any of the ``(k, j, i)`` ``label_values`` is not ``UNKNOWN``."""
    planes = np.moveaxis(label_values, get_slice_axis(scan), 0)
    return [index for index, plane in enumerate(planes) if (plane != UNKNOWN).any()]


def load_encoder(device: torch.device) -> nn.Module:
    """Return the shipped ImageNet encoder for inference on ``device``."""
    with torch.random.fork_rng([]):
        encoder = ResNetEncoder(3, blocks=SHIPPED_BLOCKS)
    load_imagenet(encoder, "auto")
    fused = fuse_conv_bn(encoder.eval())
    move_module_to_device(fused, device, 2)
    return fused


@torch.no_grad()
def extract_slice_features(scan: Scan, encoder: nn.Module, device: torch.device) -> SliceFeatures:
    """Encode evenly spaced slices of ``scan``. The result does not depend on the scan's storage order."""
    orientation = Orientation.from_scan(scan, "acquired")
    slice_count = orientation.shape[0]
    positions = np.linspace(0, slice_count - 1, min(slice_count, _MAX_CANDIDATES)).round().astype(int)
    data = orientation(scan.data[: 3 if scan.is_color else 1])[:, positions]
    values = sample_values(data, max_count=_INTENSITY_SAMPLE_SIZE)
    normalization = HUWindow() if is_hounsfield(values) else PercentileNormalize(0.5, 99.5)
    bounds = normalization.compute_intensity_range(values)
    size = len(positions), _INPUT_SIZE, _INPUT_SIZE
    images = resize_image(data, size, lambda slab: normalization.apply(slab, bounds)).transpose(0, 1)
    contrasts = images.std((2, 3)).mean(1).numpy()
    contrasts /= max(contrasts.max(), 1e-3)
    kept = np.flatnonzero(contrasts > _MIN_RELATIVE_CONTRAST)
    edge_distances = np.minimum(np.arange(len(kept)), np.arange(len(kept))[::-1]) + 0.5
    priors = contrasts[kept] * np.minimum(1, edge_distances / (_EDGE_FRACTION * max(1, len(kept))))
    with use_full_precision(device):
        batch = (images[kept].expand(-1, 3, -1, -1).to(device) - _IMAGENET_MEAN) / _IMAGENET_STD
        embeddings = F.adaptive_avg_pool2d(encoder(batch)[-1], _POOLED_SIZE).flatten(1)
    indices = orientation.flip_indices(positions)
    return SliceFeatures(orientation.order[0], indices[kept], embeddings.half().cpu().numpy(), priors)


def compute_slice_uncertainty(scan: Scan, fov_mask: np.ndarray | None, predictor: Predictor) -> np.ndarray:
    """Return the uncertainty of each slice along :func:`get_slice_axis`, in storage order.

    The mean over the slices is the scan's expected Dice loss, ``sum(p * (1 - p)) / sum(p)`` averaged over the
    foreground classes. A small structure therefore counts as much as a large one.
    """
    preprocessed = preprocess_image(scan, predictor.plan, fov_mask, predictor.device)
    orientation, axis = preprocessed.orientation, get_slice_axis(scan)
    model_axis = orientation.order.index(axis)
    other_axes = tuple({0, 1, 2} - {model_axis})
    class_losses = [
        (probabilities * (1 - probabilities)).sum(other_axes) / probabilities.sum().clamp(min=1)
        for probabilities in predictor.predict_probabilities(preprocessed.image)[1:]
    ]
    losses = torch.stack(class_losses).mean(0).nan_to_num().cpu()
    uncertainty = F.adaptive_avg_pool1d(losses[None] * len(losses), scan.shape[axis])[0].numpy()
    return uncertainty[orientation.flip_indices(np.arange(len(uncertainty)), model_axis)]
