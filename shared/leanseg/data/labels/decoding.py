"""Convert the values stored in a label file to class indices or instance ids."""

from dataclasses import replace

import numpy as np

from ...errors import InputError
from ...io import Scan
from ...limits import MAX_CODE
from ...transforms.objects import get_bounding_box, label_components, relabel_sequential
from .colors import decode_colors
from .label import UNKNOWN, apply_lookup_table
from .label_map import VOID_CODE, RawLabelMap, find_border_mode, find_uniform_pixels
from .schema import IGNORE, LabelSchema, normalize_name

_MAX_INSTANCE_ID = 2**24
_MAX_LISTED_VALUES = 8
_FLOAT_TOLERANCE = 0.01
_MAX_SCALING_ERROR = 0.3
_MIN_BACKGROUND_BORDER_FRACTION = 0.75


def decode_label_map(label: Scan, color_codes: dict[str, int] | None = None) -> RawLabelMap:
    """Convert a label that is stored as colors, palette indices or floats to integers.

    Args:
        label: the result of ``read_label``.
        color_codes: the declared code of each ``#rrggbb`` color.
    """
    has_colors = label.is_color or (color_codes and label.data.dtype == np.uint8 and label.data.max() > 1)
    array, legend = decode_colors(label, color_codes or {}) if has_colors else (label.data[0], {})
    minimum, maximum = array.min(), array.max()
    if minimum < -_MAX_SCALING_ERROR or maximum > _MAX_INSTANCE_ID:
        raise InputError(
            f"{label.path}: label codes must lie in 0 to {MAX_CODE}, with 0 as the background, "
            f"but run from {minimum} to {maximum}."
        )
    if array.dtype.kind == "f":
        array = _round_to_integers(array, label)

    indexed = None
    if label.palette_indices is not None and not legend and not color_codes:
        border_index, border_fraction = find_border_mode(label.palette_indices)
        is_white = (array[label.palette_indices == 0] >= 250).all()
        if border_index == 0 and border_fraction >= _MIN_BACKGROUND_BORDER_FRACTION and is_white:
            indexed = RawLabelMap(label.palette_indices, _list_values(label.palette_indices), label.path)
    return RawLabelMap(array, _list_values(array), label.path, legend, label.names, indexed)


def convert_to_indices(label_map: RawLabelMap, classes: LabelSchema) -> np.ndarray:
    """Return ``(k, j, i)`` class indices as uint8 or, if ``classes.instances``, consecutive instance ids as int32.

    Codes in ``classes.ignore`` become ``UNKNOWN``, and class indices are then int16.
    """
    index_by_code = classes.code_to_index | dict.fromkeys(classes.ignore, UNKNOWN)
    if label_map.indexed and label_map.values[-1] not in index_by_code:
        label_map = label_map.indexed
    values = label_map.values
    if classes.instances:
        return _convert_to_partial_instances(label_map, classes)
    if label_map.names:
        index_by_code = index_by_code | _match_segment_names(label_map, classes)
    if any(value not in index_by_code for value in values):
        if len(classes) > 2 or values[-1] in classes.ignore or not _can_threshold(label_map, index_by_code):
            raise _make_undeclared_code_error(label_map, index_by_code)
        black_index = index_by_code.get(0, 0)
        index_by_code = {value: 1 - black_index if value > values[-1] // 2 else black_index for value in values}
    indices = [index_by_code[value] for value in values]
    table = np.zeros(values[-1] + 1, np.int16 if UNKNOWN in indices else np.uint8)
    table[values] = indices
    return apply_lookup_table(table, label_map.array)


def convert_to_fov_mask(label: Scan) -> np.ndarray:
    """Threshold a field-of-view image at half its maximum, and return a boolean ``(k, j, i)`` mask."""
    brightness = label.data.max(0)
    if not brightness.any():
        raise InputError(f"{label.path}: the field of view is empty.")
    return brightness > brightness.max() / 2


def make_background_error(label_map: RawLabelMap) -> InputError:
    """Return the error for a label whose background is not 0."""
    code, _ = find_border_mode(label_map.array)
    return InputError(
        f"{label_map.path}: the label has no code 0, and its background appears to be code {code}. Declare the "
        f'background code under \'labels\' in dataset.json, as "{code}": "background", or renumber it to 0.'
    )


def make_void_error(label_map: RawLabelMap) -> InputError:
    """Return the error for a label that may use 255 for unlabeled pixels."""
    return InputError(
        f"{label_map.path}: holds the undeclared label code {VOID_CODE} beside lower codes, where it usually marks "
        f'unlabeled pixels. If it does, declare it under \'labels\' in dataset.json as "{VOID_CODE}": "ignore", beside '
        "the classes. Otherwise declare it as 'background' or as a class."
    )


def _round_to_integers(array: np.ndarray, label: Scan) -> np.ndarray:
    """Round floats that are codes with a storage error, or scale a soft mask from [0, 1] to [0, 255]."""
    maximum, scale = float(array.max()), 1
    error = max(abs(plane - np.rint(plane)).max() for plane in array)
    if error > _FLOAT_TOLERANCE:
        # A scale factor moves all voxels of a code equally, whereas interpolation spreads them over many values.
        values = np.unique(np.concatenate([np.unique(plane) for plane in array]))
        is_scaled = len(np.unique(np.rint(values))) == len(values)
        if not (is_scaled and error <= np.clip(maximum / 200, 0.05, _MAX_SCALING_ERROR)):
            if maximum > 1 + _FLOAT_TOLERANCE or values[0] < -_FLOAT_TOLERANCE:
                raise InputError(
                    f"{label.path}: the label's values (up to {maximum:.4g}) are not whole numbers. It may be an "
                    "image, or was resampled linearly: export it with nearest-neighbor interpolation."
                )
            scale = 255
    limit = 255 if scale > 1 else round(maximum)
    return np.stack([np.rint(plane * scale).clip(0, limit).astype(np.min_scalar_type(limit)) for plane in array])


def _list_values(array: np.ndarray) -> list[int]:
    is_present = np.zeros(int(array.max()) + 1, bool)
    for plane in array:
        is_present[plane] = True
    return np.flatnonzero(is_present).tolist()


def _convert_to_partial_instances(label_map: RawLabelMap, classes: LabelSchema) -> np.ndarray:
    """Return instance ids, with ``UNKNOWN`` where the label has a code in ``classes.ignore``."""
    if not set(classes.ignore) & set(label_map.values):
        return _convert_to_instances(label_map, classes)
    is_ignored = np.isin(label_map.array, classes.ignore)
    array = np.where(is_ignored, classes.codes[0][0], label_map.array)
    ids = _convert_to_instances(replace(label_map, array=array, values=_list_values(array)), classes)
    return np.where(is_ignored, UNKNOWN, ids)


def _convert_to_instances(label_map: RawLabelMap, classes: LabelSchema) -> np.ndarray:
    array, background_codes = label_map.array, classes.codes[0]
    if label_map.is_noisy_binary:
        return label_components((array > label_map.values[-1] // 2) == (0 in background_codes))
    ids = [value for value in label_map.values if value not in background_codes]
    if len(ids) == len(label_map.values) and _has_object_as_background(array):
        raise make_background_error(label_map)
    if VOID_CODE in ids and label_map.has_void_code and is_outline(array == VOID_CODE):
        raise make_void_error(label_map)
    if background_codes != (0,):
        array = np.where(np.isin(array, background_codes), 0, array.astype(np.int32) + 1)
    return label_components(array > 0) if len(ids) <= 1 else relabel_sequential(array)


def _has_object_as_background(ids: np.ndarray) -> bool:
    """Return whether one id covers most of the border or spans the image, unlike the cells of a dense tissue."""
    border_id, border_fraction = find_border_mode(ids)
    return border_fraction > 0.5 or ids[get_bounding_box(ids == border_id)].size > 0.9 * ids.size


def is_outline(mask: np.ndarray) -> bool:
    """Return whether ``mask`` has many pixels but no region that is 7 pixels wide."""
    return mask.sum() > 100 and not any(find_uniform_pixels(plane, 7)[plane].any() for plane in mask)


def _can_threshold(label_map: RawLabelMap, index_by_code: dict[int, int]) -> bool:
    """Return whether a label with undeclared values is an encoding of a binary mask."""
    if label_map.values[-1] == 1 or label_map.is_noisy_binary:
        return True
    if len(label_map.values) > 1 and label_map.values[0] > label_map.values[-1] // 2:
        return False
    return label_map.is_black_and_white and not any(index_by_code.get(value) for value in label_map.values[1:-1])


def _make_undeclared_code_error(label_map: RawLabelMap, index_by_code: dict[int, int]) -> InputError:
    undeclared = [value for value in label_map.values if value not in index_by_code]
    if undeclared == [VOID_CODE] and label_map.has_void_code:
        return make_void_error(label_map)
    listed = ", ".join(map(str, undeclared[:_MAX_LISTED_VALUES])) + ", ..." * (len(undeclared) > _MAX_LISTED_VALUES)
    hint = ""
    if label_map.values[0] != 0:
        hint = (
            f" The label has no code 0, and its background appears to be code {find_border_mode(label_map.array)[0]}."
        )
    return InputError(
        f"{label_map.path}: holds the undeclared label code {listed} (declared: "
        f"{', '.join(map(str, sorted(index_by_code)))}).{hint} "
        "Add it to 'labels' in the datalist, as a class, as 'background', or as 'ignore' if it is unlabeled."
    )


def _match_segment_names(label_map: RawLabelMap, classes: LabelSchema) -> dict[int, int]:
    """Map codes to class indices by segment name, because 3D Slicer numbers segments in their order of creation."""
    index_by_name = {normalize_name(name): index for index, name in enumerate(classes.names)} | {IGNORE: UNKNOWN}
    matches = {
        code: index_by_name[normalize_name(name)]
        for code, name in label_map.names.items()
        if normalize_name(name) in index_by_name
    }
    for code, name in label_map.names.items():
        is_declared = classes.code_to_index.get(code) == 0 or code in classes.ignore
        if set(matches.values()) - {UNKNOWN} and code not in matches and not is_declared:
            raise InputError(
                f"{label_map.path}: the segment '{name}' is none of the classes {', '.join(classes.names[1:])}. "
                "Rename or remove it."
            )
    return matches
