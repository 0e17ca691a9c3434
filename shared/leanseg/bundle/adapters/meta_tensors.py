"""Convert between scans and MONAI's tensors, which are ``(channels, i, j, k)`` or ``(channels, columns, rows)``."""

import json
from pathlib import Path

import numpy as np
import torch
from monai.data import MetaTensor

from ...errors import InputError
from ...io import Scan
from .monai_label.viewer_grid import convert_from_viewer_grid, convert_to_viewer_grid

_SCAN_ATTRIBUTES = ("is_color", "has_orientation", "modality", "fov_mask")


def convert_to_monai_order(array: np.ndarray, is_2d: bool, exif_orientation: int = 1) -> np.ndarray:
    """Return a view of a ``(channels, k, j, i)`` array in MONAI's axis order, with ``exif_orientation`` undone."""
    array = convert_to_viewer_grid(array[:, 0], exif_orientation) if is_2d else array
    return np.moveaxis(array.T, -1, 0)


def convert_from_monai_order(tensor: torch.Tensor, exif_orientation: int = 1) -> np.ndarray:
    """Return the ``(channels, k, j, i)`` array of ``tensor``. This is the inverse of :func:`convert_to_monai_order`."""
    array = np.moveaxis(tensor.detach().cpu().numpy().T, -1, 0)
    return convert_from_viewer_grid(array, exif_orientation)[:, None] if array.ndim == 3 else array


def convert_to_meta_tensor(scan: Scan, exif_orientation: int = 1) -> MetaTensor:
    """Return a float32 copy of ``scan``, whose metadata has everything that prediction needs."""
    array = convert_to_monai_order(scan.data.astype(np.float32), scan.is_2d, exif_orientation)
    affine = np.eye(4) if scan.affine is None else scan.affine
    meta = {name: value for name in _SCAN_ATTRIBUTES if (value := getattr(scan, name)) is not None}
    meta["channel_names"] = json.dumps(scan.channel_names)  # collating a batch would restructure a tuple
    meta |= {"filename_or_obj": str(scan.path), "exif_orientation": exif_orientation}
    meta |= {"spatial_shape": array.shape[1:], "original_affine": affine}  # MONAI Label writes the mask with these
    return MetaTensor(torch.from_numpy(array if exif_orientation == 1 else array.copy()), torch.tensor(affine), meta)


def convert_to_scan(image: MetaTensor) -> Scan:
    """Return the scan that ``image`` holds. One from :func:`convert_to_meta_tensor` must still have its geometry."""
    if not isinstance(image, MetaTensor):
        raise InputError(f"The image is a {type(image).__name__}, which has no geometry. It must remain a MetaTensor.")
    meta, is_2d = image.meta, image.ndim == 3
    path = Path(meta.get("filename_or_obj", "image"))
    if "exif_orientation" in meta and not has_geometry(image, meta["spatial_shape"], meta["original_affine"]):
        raise InputError(
            f"{path}: 'preprocessing' changed the image's shape or affine, so the mask would not match the file. "
            "Remove that transform: the plan reorients and resamples the image itself."
        )
    data = convert_from_monai_order(image, meta.get("exif_orientation", 1))
    attributes = {name: meta[name] for name in _SCAN_ATTRIBUTES if name in meta}
    attributes["is_color"] = len(data) == 3 and meta.get("is_color", is_2d)
    attributes["channel_names"] = tuple(json.loads(meta.get("channel_names", "[]")))
    if "fov_mask" in attributes:  # collation converts it to a tensor
        attributes["fov_mask"] = np.asarray(attributes["fov_mask"])
    return Scan(data, None if is_2d else image.affine.cpu().numpy(), path, **attributes)


def has_geometry(tensor: torch.Tensor, spatial_shape: tuple[int, ...], affine: np.ndarray) -> bool:
    """Return whether a channel-first ``tensor`` has ``spatial_shape`` and, if it has an affine, ``affine``."""
    return tuple(tensor.shape[1:]) == tuple(spatial_shape) and np.allclose(getattr(tensor, "affine", affine), affine)
