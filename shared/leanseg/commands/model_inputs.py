"""Convert each input type of ``load_model`` to a scan, and the mask back to that type."""

import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
import torch
from nibabel.orientations import axcodes2ornt
from nibabel.spatialimages import SpatialImage

from ..data.planning.plan import Plan
from ..errors import InputError, logger
from ..io import Scan, convert_itk_image, convert_nibabel_image, read_image
from ..io.pixels import make_2d_scan
from ..io.scan import LPS_TO_RAS
from ..transforms.orientation import get_acquisition_plane

_IN_MEMORY = Path("<image>")


@dataclass(frozen=True)
class ArrayLayout:
    """The keyword arguments of ``Model.__call__``, which describe an array."""

    spacing: Sequence[float] | None = None
    orientation: str | None = None
    affine: Any = None
    channel_axis: int | None = None

    @property
    def has_geometry(self) -> bool:
        return any(value is not None for value in (self.spacing, self.orientation, self.affine))


@dataclass(frozen=True)
class ConvertedInput:
    """An input as a scan, and the function that converts a ``(k, j, i)`` mask to the input's type and geometry."""

    scan: Scan
    convert_mask: Callable[[np.ndarray], Any]


def convert_input(image: Any, plan: Plan, layout: ArrayLayout) -> ConvertedInput:
    """Convert one image for the model of ``plan``. Neither MONAI nor SimpleITK is imported for this."""
    if _is_instance(image, "monai.data", "MetaTensor"):
        return _convert_meta_tensor(image, plan, layout)
    if isinstance(image, torch.Tensor):
        converted = _convert_array(_convert_to_numpy(image), plan, layout)
        return ConvertedInput(converted.scan, lambda mask: _convert_to_tensor(converted.convert_mask(mask), image))
    if isinstance(image, np.ndarray):
        return _convert_array(image, plan, layout)
    if isinstance(image, str | os.PathLike):
        converted = _convert_path(Path(image).expanduser())
    elif isinstance(image, SpatialImage):
        scan = convert_nibabel_image(image, _IN_MEMORY)
        converted = ConvertedInput(scan, lambda mask: _make_nibabel_mask(mask, image))
    elif _is_instance(image, "SimpleITK", "Image"):
        converted = _convert_itk_image(image, plan)
    else:
        raise InputError(
            f"Cannot segment an image of type {type(image).__module__}.{type(image).__name__}. Pass a path, a "
            "SimpleITK or nibabel image, a MetaTensor, or a NumPy array or tensor."
        )
    if layout.has_geometry or layout.channel_axis is not None:
        raise InputError(
            "spacing, orientation, affine and channel_axis describe arrays and tensors, but this "
            f"{type(image).__name__} has its own geometry. Omit them."
        )
    return converted


def _is_instance(value: object, module_name: str, class_name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module_name), class_name, ()))


def _convert_path(path: Path) -> ConvertedInput:
    scan = read_image(path)

    def convert_mask(mask: np.ndarray) -> Any:
        if scan.is_2d:
            return np.ascontiguousarray(mask[0])
        image = nib.Nifti1Image(mask.T, scan.affine, dtype=mask.dtype)
        image.header.set_xyzt_units("mm")
        return image

    return ConvertedInput(scan, convert_mask)


def _make_nibabel_mask(mask: np.ndarray, image: SpatialImage) -> SpatialImage:
    result = type(image)(mask.T.reshape(image.shape[:3]), image.affine, image.header)
    result.set_data_dtype(np.uint8 if mask.itemsize == 1 else np.int32)
    if isinstance(result.header, nib.AnalyzeHeader):  # the display range and text describe the image, not the mask
        result.header["cal_min"] = result.header["cal_max"] = 0
        result.header["descrip"] = b""
    return result


def _convert_itk_image(image: Any, plan: Plan) -> ConvertedInput:
    import SimpleITK as sitk

    scan = convert_itk_image(image, _IN_MEMORY)
    reference = image[:, :, :, 0] if image.GetDimension() == 4 else image

    def convert_mask(mask: np.ndarray) -> Any:
        result = sitk.GetImageFromArray(mask.reshape(reference.GetSize()[::-1]), isVector=False)
        result.CopyInformation(reference)
        return result

    if plan.pictures and image.GetDimension() == 2:
        scan = replace(scan, affine=None, is_color=len(scan.data) == 3 and plan.colour != "none")
    return ConvertedInput(scan, convert_mask)


def _convert_meta_tensor(image: Any, plan: Plan, layout: ArrayLayout) -> ConvertedInput:
    """The mask has a channel axis of size 1 where the input has its channel axis, and the input's transform history."""
    array, meta = _convert_to_numpy(image), image.meta
    channel_axis = _find_channel_axis(array.shape, plan, layout.channel_axis)
    is_transposed = plan.pictures
    if plan.pictures:  # Pillow's reader records the size, which reveals reverse_indexing=False unless it is square
        shape = tuple(size for axis, size in enumerate(array.shape) if axis != channel_axis)
        is_rows_first = shape == (meta.get("height"), meta.get("width")) and shape[0] != shape[1]
        is_transposed = not is_rows_first or bool(image.applied_operations)
    elif "original_affine" in meta or not np.array_equal(image.affine.cpu(), np.eye(4)):
        if layout.has_geometry:
            raise InputError("This MetaTensor has its own affine. Omit spacing, orientation and affine.")
        affine = _validate_affine(image.affine)
        layout = replace(layout, affine=LPS_TO_RAS @ affine if meta.get("space") == "LPS" else affine)
    elif not layout.has_geometry:
        raise InputError(
            "This MetaTensor has the default identity affine, so its spacing is unknown. Set its affine, or pass "
            "spacing= or affine=."
        )
    channels = array[None] if channel_axis is None else np.moveaxis(array, channel_axis, 0)
    channels = channels.swapaxes(1, 2) if is_transposed else channels
    converted = _convert_array(channels, plan, replace(layout, channel_axis=0))

    def convert_mask(mask: np.ndarray) -> Any:
        mask = converted.convert_mask(mask)
        mask = mask.T if is_transposed else mask
        mask = mask if channel_axis is None else np.expand_dims(mask, channel_axis)
        result = type(image)(_convert_to_tensor(mask, image)).copy_meta_from(image)
        result.affine = image.affine.clone()
        return result

    return ConvertedInput(converted.scan, convert_mask)


def _convert_array(array: np.ndarray, plan: Plan, layout: ArrayLayout) -> ConvertedInput:
    """The mask has the array's spatial axes and no channel axis."""
    if array.dtype.kind not in "biuf" or not array.size:
        raise InputError(f"Expected a non-empty array of real numbers, but received {array.dtype} {array.shape}.")
    array = np.asarray(array, array.dtype.newbyteorder("="))
    channel_axis = _find_channel_axis(array.shape, plan, layout.channel_axis)
    channels_last = array[..., None] if channel_axis is None else np.moveaxis(array, channel_axis, -1)
    if plan.pictures:
        if channels_last.shape[-1] == 3 and plan.colour != "none":
            scan = make_2d_scan(channels_last, _IN_MEMORY)
        else:
            scan = Scan(np.moveaxis(channels_last, -1, 0)[:, None], None, _IN_MEMORY)
        return ConvertedInput(scan, lambda mask: np.ascontiguousarray(mask[0]))

    has_orientation = layout.affine is not None or layout.orientation is not None
    scan = Scan(channels_last.T, _build_affine(layout), _IN_MEMORY, has_orientation=has_orientation)
    if not has_orientation:
        plane, _ = get_acquisition_plane(scan)
        if plane not in (None, "axial", plan.plane):
            raise InputError(
                f"With the shape {scan.shape[::-1]} and spacing={layout.spacing}, the slice axis is not the last one, "
                "so the default orientation 'RAS' is unlikely. Pass orientation=, such as 'SPL' for the (slices, rows, "
                "columns) of an axial DICOM series, or affine=."
            )
        logger.warning("The array's axes are assumed to be 'RAS'. If they are not, pass orientation= or affine=.")
    return ConvertedInput(scan, lambda mask: np.ascontiguousarray(mask.T))


def _find_channel_axis(shape: tuple[int, ...], plan: Plan, channel_axis: int | None) -> int | None:
    """Return the non-negative index of the channel axis, or ``None`` if ``shape`` has only spatial axes."""
    spatial_dims = 2 if plan.pictures else 3
    if len(shape) == spatial_dims and channel_axis is None:
        return None
    if len(shape) != spatial_dims + 1 or not -len(shape) <= (channel_axis or 0) < len(shape):
        raise InputError(
            f"The model takes {spatial_dims} spatial axes, an optional channel axis and no batch axis, but received "
            f"the shape {shape} with channel_axis={channel_axis}."
        )
    if channel_axis is not None:
        return channel_axis % len(shape)
    channel_counts = {1, plan.channels} if plan.colour == "none" else {1, 3}
    candidates = [axis for axis in (0, spatial_dims) if shape[axis] in channel_counts]
    if len(candidates) != 1:
        raise InputError(
            f"Cannot identify the channel axis in the shape {shape}: exactly one of the first and last axes must have "
            f"the size {' or '.join(map(str, sorted(channel_counts)))}. Pass channel_axis=."
        )
    return candidates[0]


def _build_affine(layout: ArrayLayout) -> np.ndarray:
    if layout.affine is not None and layout.spacing is None and layout.orientation is None:
        return _validate_affine(layout.affine)
    if layout.affine is not None or layout.spacing is None:
        raise InputError("A 3D array needs either affine=, or spacing= with an optional orientation=.")
    spacing = np.asarray(layout.spacing, float)
    if spacing.shape != (3,) or not (np.isfinite(spacing) & (spacing > 0)).all():
        raise InputError(f"spacing={layout.spacing} must be 3 positive numbers, in millimeters.")
    codes = "".join(layout.orientation or "RAS").upper()
    if len(codes) != 3 or not all(set(pair) & set(codes) for pair in ("LR", "PA", "IS")):
        raise InputError(f"orientation={layout.orientation!r} must have one letter from each of L/R, P/A and I/S.")
    world_axes, signs = axcodes2ornt(codes).astype(int).T
    affine = np.diag([0.0, 0.0, 0.0, 1.0])
    affine[world_axes, range(3)] = signs * spacing
    return affine


def _validate_affine(affine: Any) -> np.ndarray:
    matrix = np.array(affine.cpu().numpy() if isinstance(affine, torch.Tensor) else affine, float)
    if matrix.shape != (4, 4) or not np.allclose(matrix[3], (0, 0, 0, 1)):
        raise InputError(f"affine must be a 4 x 4 matrix whose last row is 0, 0, 0, 1, but is {matrix.tolist()}.")
    return matrix


def _convert_to_numpy(tensor: torch.Tensor) -> np.ndarray:
    tensor = tensor.as_subclass(torch.Tensor).detach().cpu()
    return (tensor.float() if tensor.is_floating_point() else tensor).numpy()


def _convert_to_tensor(mask: np.ndarray, reference: torch.Tensor) -> torch.Tensor:
    """Return ``mask`` on the device of ``reference``. Few torch operators support unsigned types wider than uint8."""
    return torch.from_numpy(np.ascontiguousarray(mask, np.uint8 if mask.itemsize == 1 else np.int32)).to(
        reference.device
    )
