"""Convert decoded 2D pixel arrays to scans: display orientation, transparency and channel layout."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from .scan import Scan

_MAX_LAYER_OPACITIES = 8


def make_2d_scan(pixels: np.ndarray, path: Path, palette_indices: np.ndarray | None = None) -> Scan:
    """Make a scan from ``(rows, columns)`` or ``(rows, columns, channels)`` pixels. Equal channels become one."""
    data = pixels[None] if pixels.ndim == 2 else np.moveaxis(pixels, -1, 0)
    if all(np.array_equal(data[0], channel) for channel in data[1:]):
        data = data[:1]
    return Scan(data[:, None], None, path, is_color=len(data) == 3, palette_indices=palette_indices)


def apply_orientation_tag(pixels: np.ndarray, orientation: object) -> np.ndarray:
    """Return a view of ``(rows, columns, ...)`` pixels as displayed under an EXIF or TIFF ``orientation`` of 1 to 8."""
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    return pixels[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def is_transparency(alpha: np.ndarray) -> bool:
    """Return whether most nonzero values are near the maximum, unlike intensities stored in an alpha channel."""
    return bool(2 * np.count_nonzero(alpha >= 0.9 * alpha.max()) >= np.count_nonzero(alpha))


def apply_alpha(scan: Scan, alpha: np.ndarray | None, as_label: bool) -> Scan:
    """Remove the influence of the values stored under transparent pixels.

    Opacity is relative to the maximum of ``alpha``, so uniform and nearly opaque alpha channels have no effect.

    Args:
        scan: a 2D image or label.
        alpha: its ``(rows, columns)`` alpha channel, if it has one.
        as_label: set transparent pixels to 0. Otherwise they get each channel's median, and ``fov_mask`` excludes them.
    """
    if alpha is None or (is_opaque := alpha[None] >= alpha.max() / 2).all():
        return scan
    if as_label:
        if alpha.min() == 0 and len(np.unique(alpha)) <= _MAX_LAYER_OPACITIES:  # classes may differ in opacity
            is_opaque = alpha[None] > 0
        data = scan.data * is_opaque
        if not data.any():  # drawn in black
            return replace(scan, data=is_opaque[None] * np.uint8(255), is_color=False, palette_indices=None)
        return _merge_equal_channels(replace(scan, data=data))
    if not is_transparency(alpha):
        return scan
    fill_values = np.nanmedian(scan.data[:, is_opaque], axis=1).astype(scan.data.dtype)
    data = np.where(is_opaque, scan.data, fill_values[:, None, None, None])
    return _merge_equal_channels(replace(scan, data=data, fov_mask=is_opaque))


def _merge_equal_channels(scan: Scan) -> Scan:
    is_gray = scan.is_color and (scan.data == scan.data[0]).all()
    return replace(scan, data=scan.data[:1], is_color=False) if is_gray else scan
