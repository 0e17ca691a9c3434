"""Convert stored DICOM values to physical values, in the order that the standard gives."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from ...errors import InputError
from .decoding import decode_pixels, import_pixel_module
from .header import Header, translate_errors

_AIR_HU = -1000
_MAX_FAT_HU = -50  # a CT in Hounsfield units contains fat or air below this value
_QUANTITATIVE_MODALITIES = ("CT", "PT", "NM")  # MONOCHROME1 only affects how these are displayed


def read_pixel_values(frames: Sequence[tuple[Header, int]], as_label: bool = False) -> np.ndarray:
    """Read frames of equal size into one array of physical values.

    Args:
        frames: the header and zero-based frame index of each slice.
        as_label: whether to skip the replacement of padding and the inversion of MONOCHROME1.

    Returns:
        ``(slices, rows, columns)`` values, or ``(slices, rows, columns, 3)`` RGB.
    """
    decode_file = lru_cache(maxsize=1)(decode_pixels)
    volume = np.empty(0)
    padding_masks, minimum = {}, np.inf
    for k, (header, frame_index) in enumerate(frames):
        with translate_errors(header.path):
            values, is_padding = _convert_frame(decode_file(header)[frame_index], header, frame_index, as_label)
        if k == 0:
            volume = np.empty((len(frames), *values.shape), values.dtype)
        if values.shape != volume.shape[1:]:
            raise InputError(f"{header.path}: its size or color format differs from the other slices of the series.")
        if not np.can_cast(values.dtype, volume.dtype):
            volume = volume.astype(np.float32, copy=False)
        volume[k] = values
        if is_padding is not None and is_padding.any():
            padding_masks[k], values = is_padding, values[~is_padding]
        if values.size:
            minimum = np.fmin(minimum, np.fmin.reduce(values, axis=None))
    if np.isfinite(minimum):
        # Writing air into a CT that has lost its intercept would make it pass for Hounsfield units.
        is_hounsfield = frames[0][0].modality == "CT" and minimum < _MAX_FAT_HU and volume.itemsize > 1
        for k, is_padding in padding_masks.items():
            volume[k][is_padding] = _AIR_HU if is_hounsfield else minimum
    return volume


def _convert_frame(
    raw: np.ndarray, header: Header, frame_index: int, as_label: bool
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the physical values of one frame, and its padding mask if the file declares padding."""
    if raw.ndim == 3:
        return _narrow_dtype(raw[..., :3]), None
    stored, stored_range = _extract_stored_bits(raw, header)
    photometric_interpretation = header.get_text("PhotometricInterpretation").upper()
    if photometric_interpretation == "PALETTE COLOR":
        rgb = import_pixel_module().apply_color_lut(stored, header.dataset)[..., :3]
        return (rgb >> 8 if rgb.max() > 255 else rgb).astype(np.uint8), None

    if (lut_dataset := header.find_dataset("ModalityLUTSequence", frame_index)) is not None:
        values = import_pixel_module().apply_modality_lut(stored.astype(np.int32), lut_dataset)
        range_sum = 2.0 ** lut_dataset.ModalityLUTSequence[0].LUTDescriptor[2] - 1
    else:
        slope = header.get_number("RescaleSlope", frame_index) or header.get_number("DoseGridScaling") or 1.0
        intercept = header.get_number("RescaleIntercept", frame_index) or 0.0
        values = _rescale_values(stored, slope, intercept)
        range_sum = sum(stored_range) * slope + 2 * intercept
    if as_label:
        return _narrow_dtype(values), None
    is_inverted = photometric_interpretation == "MONOCHROME1" or header.get_text("PresentationLUTShape") == "INVERSE"
    if is_inverted and header.modality not in _QUANTITATIVE_MODALITIES:
        values = (range_sum - values).astype(values.dtype)
    return _narrow_dtype(values), _find_padding(raw, stored, header)


def _extract_stored_bits(raw: np.ndarray, header: Header) -> tuple[np.ndarray, tuple[int, int]]:
    """Apply ``BitsStored``, ``HighBit`` and ``PixelRepresentation``. Also return the range that these allow."""
    if raw.dtype.kind == "f":
        return raw, (0, 0)
    container_bits = 8 * raw.itemsize
    bit_count = min(header.dataset.get("BitsStored") or container_bits, container_bits)
    is_signed = header.dataset.get("PixelRepresentation") == 1 or raw.dtype.kind == "i"
    stored = raw.view(f"{'i' if is_signed else 'u'}{raw.itemsize}")
    if unused_bits := container_bits - bit_count:
        low_bit = min((header.dataset.get("HighBit") or 0) + 1 - bit_count, unused_bits)
        if low_bit < 0 or (low_bit and (stored & (2**low_bit - 1)).any()):  # the data contradicts HighBit
            low_bit = 0
        stored = (stored << (unused_bits - low_bit)) >> unused_bits
    minimum = -(2 ** (bit_count - 1)) if is_signed else 0
    return stored, (minimum, minimum + 2**bit_count - 1)


def _rescale_values(stored: np.ndarray, slope: float, intercept: float) -> np.ndarray:
    if slope == 1 and intercept == 0:
        return stored
    if slope == 1 and intercept.is_integer() and stored.dtype.kind != "f":  # the usual CT, without a float copy
        minimum, maximum = int(stored.min()), int(stored.max())
        if max(map(abs, (intercept, maximum, minimum, minimum + intercept, maximum + intercept))) < 2**15:
            return stored.astype(np.int16, copy=False) + np.int16(intercept)
    return stored * np.float64(slope) + intercept


def _find_padding(raw: np.ndarray, stored: np.ndarray, header: Header) -> np.ndarray | None:
    """Return the mask of pixels from ``PixelPaddingValue`` to ``PixelPaddingRangeLimit``, or ``None``."""
    limits = []
    for keyword in ("PixelPaddingValue", "PixelPaddingRangeLimit"):
        value = header.dataset.get(keyword)
        if isinstance(value, int):  # files often have the wrong one of the VRs US and SS
            limits.append((value + 2**15) % 2**16 - 2**15 if stored.dtype.kind == "i" else value % 2**16)
    if not limits:
        return None
    low, high = min(limits), max(limits)
    is_padding = (stored >= low) & (stored <= high)
    # Some writers use a padding value that does not fit BitsStored.
    return is_padding if np.may_share_memory(raw, stored) else is_padding | ((raw >= low) & (raw <= high))


def _narrow_dtype(values: np.ndarray) -> np.ndarray:
    """Convert a wide type to int16 if that is lossless, as for Hounsfield units, and otherwise to float32."""
    if values.itemsize <= 2:
        return values
    with np.errstate(invalid="ignore"):
        integers = values.astype(np.int16)
    return integers if np.array_equal(integers, values) else values.astype(np.float32)
