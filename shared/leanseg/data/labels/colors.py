"""Convert color and palette masks to integer label values."""

import numpy as np

from ...errors import InputError
from ...io import Scan
from .label_map import find_border_mode, find_uniform_pixels

_BLACK, _WHITE = 0x000000, 0xFFFFFF
_GRAY_TOLERANCE = 8
_MAX_LOSSLESS_COLORS = 32
_MAX_ROUNDING_ERROR = 2
_MAX_JPEG_ERROR = 12
_MAX_LISTED_COLORS = 8


def decode_colors(label: Scan, color_codes: dict[str, int]) -> tuple[np.ndarray, dict[int, str]]:
    """Return the ``(k, j, i)`` values of an RGB label, and the ``#rrggbb`` color of each value that has one.

    Args:
        label: a label with three channels, or with one channel of gray colors.
        color_codes: the declared code of each ``#rrggbb`` color. Black is 0 unless it is declared.

    Raises:
        InputError: the mask has several colors, and neither ``color_codes`` nor a palette gives their codes.
    """
    rgb = np.broadcast_to(label.data, (3, *label.shape))
    if rgb.max() > 255:
        rgb = (rgb // 256).astype(np.uint8)
    packed = (rgb[0].astype(np.int32) << 16) | (rgb[1].astype(np.int32) << 8) | rgb[2].astype(np.int32)
    colors, inverse, counts = np.unique(packed, return_inverse=True, return_counts=True)
    inverse, components = inverse.reshape(packed.shape), _unpack_colors(colors)
    names = [f"#{color:06x}" for color in colors]

    code_by_name = {"#000000": 0, **color_codes}
    if all(name in code_by_name for name in names):
        return np.array([code_by_name[name] for name in names], np.uint16)[inverse], {}
    if not label.is_color:
        return label.data[0], {}
    if not color_codes:
        is_gray = np.ptp(components, axis=0).max() <= _GRAY_TOLERANCE
        if is_gray and (len(colors) > _MAX_LOSSLESS_COLORS or len(set(components[1])) == len(colors)):
            return label.data[1], {}
        if label.palette_indices is not None and _has_background_at_index_0(label.palette_indices, packed):
            indices, positions = np.unique(label.palette_indices, return_index=True)
            return label.palette_indices, dict(
                zip(indices.tolist(), (names[index] for index in inverse.flat[positions]), strict=True)
            )
        if single_color := _decode_single_color(components, counts, inverse):
            return single_color

    undeclared = [names[index] for index in np.argsort(-counts) if names[index] not in code_by_name]
    raise InputError(
        f"{label.path}: the mask has colors without a class: {', '.join(undeclared[:_MAX_LISTED_COLORS])}"
        f"{', ...' * (len(undeclared) > _MAX_LISTED_COLORS)}. Give the code of each under 'colours' in the datalist."
    )


def _unpack_colors(colors: np.ndarray) -> np.ndarray:
    """Return the ``(3, count)`` components of ``0xrrggbb`` integers."""
    return (colors >> np.array([[16], [8], [0]]) & 0xFF).astype(float)


def _has_background_at_index_0(indices: np.ndarray, packed: np.ndarray) -> bool:
    """Return whether palette indices are label codes, and not an image editor's own order of the colors."""
    border_index, _ = find_border_mode(indices)
    if packed[indices == border_index][0] in (_BLACK, _WHITE) and border_index == 0:
        return True
    if (packed == _BLACK).any():
        return bool((indices[packed == _BLACK] == 0).all())
    return packed[indices == border_index][0] != _WHITE


def _decode_single_color(
    components: np.ndarray, counts: np.ndarray, inverse: np.ndarray
) -> tuple[np.ndarray, dict[int, str]] | None:
    """Decode one color on black, with smoothed edges or JPEG noise, as levels from 0 to 255. Otherwise return ``None``.

    Args:
        components: the ``(3, count)`` distinct colors, starting with the lowest.
        counts: the number of pixels of each color.
        inverse: the ``(k, j, i)`` index of each pixel's color.
    """
    brightness = components.max(0)
    is_bright = brightness > brightness.max() / 2
    if is_bright[0]:
        return None

    def compute_hue_error(index: int) -> np.ndarray:
        return abs(components - components[:, index, None] * brightness / brightness[index]).max(0)

    main_index = int(brightness.argmax())
    is_lossless = len(counts) <= 256 and compute_hue_error(main_index)[is_bright].max() <= _MAX_ROUNDING_ERROR
    is_lossless |= len(counts) <= _MAX_LOSSLESS_COLORS
    if is_lossless:
        main_color, tolerance, region_size = components[:, main_index], 0, 3
        is_other_hue = (compute_hue_error(main_index)[1:] > max(_MAX_ROUNDING_ERROR, brightness[0])).any()
    else:
        main_index, tolerance, region_size = int((counts * is_bright).argmax()), _MAX_JPEG_ERROR, 5
        main_color = np.round(2 * components[:, main_index] / brightness[main_index]) * 127.5  # varies between files
        is_outlier = compute_hue_error(main_index) > 0.25 * brightness[main_index]
        is_other_hue = counts[is_outlier].sum() > 0.2 * counts[is_bright].sum()

    is_other_color = (abs(components - components[:, main_index, None]).max(0) > tolerance) & (
        brightness > brightness[0] + 3 * tolerance
    )
    if is_other_hue or any(is_other_color[plane[find_uniform_pixels(plane, region_size)]].any() for plane in inverse):
        return None
    levels = np.minimum(np.rint(brightness * 255 / brightness[main_index]), 255).astype(np.uint8)
    return levels[inverse], {255: "#" + "".join(f"{int(component):02x}" for component in main_color)}
