"""Read NRRD and MetaImage files through SimpleITK, including the segment tables of 3D Slicer."""

import re
from dataclasses import dataclass, replace
from itertools import count, takewhile
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ..errors import InputError
from ..limits import check_size
from .pixels import make_2d_scan
from .scan import LPS_TO_RAS, Scan, convert_to_millimeters

if TYPE_CHECKING:
    import SimpleITK as sitk

_MAX_HEADER_BYTES = 2**20
_MM_PER_UNIT = {
    r"|mm|millimet(er|re)s?|pixels?|voxels?|unknown|\?+": 1.0,
    r"m|met(er|re)s?": 1e3,
    r"cm|centimet(er|re)s?": 10.0,
    r"(u|µ|μ|\\u00b5)m|microns?|micromet(er|re)s?": 1e-3,
    r"nm|nanomet(er|re)s?": 1e-6,
}
_TIME_UNITS = ("s", "ms", "sec", "msec")
_ANATOMICAL_SPACE_PATTERN = r"(right|left)\W|ras|las|lps"


@dataclass(frozen=True)
class Segment:
    """A 3D Slicer segment, which consists of the voxels of one layer that have its label value."""

    name: str
    layer: int
    label_value: int


def read_segment_table(path: Path) -> list[Segment]:
    """Return the segments in the header of a NRRD file, or an empty list if it has none."""
    return _parse_segments(_read_itk_header(path, "NrrdImageIO"))


def read_nrrd(path: Path, keep_layers: bool = False) -> Scan:
    """Read a NRRD file of 2 to 4 axes. Vector components and a fourth axis become channels.

    Args:
        path: the file.
        keep_layers: return the layers of a Slicer segmentation as channels, without merging them.
    """
    fields = _read_header_fields(path, r"\r?\n\r?\n", ":(?!=)")
    image = _read_itk_header(path, "NrrdImageIO").Execute()
    scan = convert_itk_image(image, path, keep_layers)
    direction_count = len(re.findall(r"\(\s*[-+.\d]", fields.get("spacedirections", "")))
    spacing_count = len(re.findall(r"\S*\d\S*", fields.get("spacings", "")))
    if max(direction_count, spacing_count) < min(image.GetDimension(), 3):
        return _convert_without_spacing(scan, "'space directions' or 'spacings'")

    assert scan.affine is not None
    units = re.findall(r'"([^"]*)"', fields.get("spaceunits") or fields.get("units", ""))
    mm_per_unit = _parse_length_unit(units, path)
    is_anatomical = re.match(_ANATOMICAL_SPACE_PATTERN, fields.get("space", "")) or image.GetDimension() != 3
    return replace(
        scan,
        affine=convert_to_millimeters(scan.affine, mm_per_unit, scan.shape, path),
        has_orientation=bool(direction_count and is_anatomical),
        viewer_affines=(scan.affine,),  # ITK ignores the unit
    )


def read_metaimage(path: Path) -> Scan:
    """Read a MetaImage file of 2 to 4 axes. Vector components and a fourth axis become channels."""
    fields = _read_header_fields(path, "elementdatafile", "=")
    scan = convert_itk_image(_read_itk_header(path, "MetaImageIO").Execute(), path)
    if not fields.keys() & {"elementspacing", "elementsize"}:
        return _convert_without_spacing(scan, "'ElementSpacing'")
    return replace(scan, has_orientation=bool(fields.keys() & {"transformmatrix", "orientation", "rotation"}))


def convert_itk_image(image: "sitk.Image", path: Path, keep_layers: bool = False) -> Scan:
    """Convert a SimpleITK image of 2 to 4 dimensions. A 2D image becomes a volume with one slice.

    Args:
        image: the image, whose pixels are copied.
        path: the name to use in error messages.
        keep_layers: return the layers of a Slicer segmentation as channels, without merging them.
    """
    import SimpleITK as sitk

    dimension, component_count = image.GetDimension(), image.GetNumberOfComponentsPerPixel()
    check_size(path, (*image.GetSize(), component_count))
    spatial_dims = min(dimension, 3)
    affine = np.eye(4)
    axes = np.reshape(image.GetDirection(), (dimension, dimension)) * image.GetSpacing()
    affine[:spatial_dims, :spatial_dims] = axes[:spatial_dims, :spatial_dims]
    affine[:spatial_dims, 3] = image.GetOrigin()[:spatial_dims]

    data = sitk.GetArrayFromImage(image)
    if data.dtype.kind == "c":
        raise InputError(f"{path}: the voxels are complex numbers. Save their magnitude.")
    segments = _parse_segments(image)
    if dimension == 2 and component_count in (3, 4) and data.dtype == np.uint8 and not segments:
        return replace(make_2d_scan(data[..., :3], path), affine=LPS_TO_RAS @ affine, has_two_axes=True)
    if component_count > 1:
        data = np.moveaxis(data, -1, 0)
    data = data.reshape(-1, *(*image.GetSize(), 1)[2::-1])
    names = {segment.label_value: segment.name for segment in segments}
    if segments and not keep_layers:
        data, names = _flatten_segments(data, segments, path)
    return Scan(data, LPS_TO_RAS @ affine, path, names=names, has_two_axes=dimension == 2)


def _read_itk_header(path: Path, image_io: str) -> "sitk.ImageFileReader":
    import SimpleITK as sitk

    reader = sitk.ImageFileReader()
    reader.SetImageIO(image_io)
    reader.SetFileName(str(path))
    reader.ReadImageInformation()
    check_size(path, (*reader.GetSize(), reader.GetNumberOfComponents()))
    return reader


def _read_header_fields(path: Path, end_pattern: str, separator_pattern: str) -> dict[str, str]:
    """Return a text header's fields in lower case, without spaces in the keys. ITK does not report absent fields."""
    with path.open("rb") as stream:
        text = stream.read(_MAX_HEADER_BYTES).lower().decode(errors="replace")
    header = re.split(end_pattern, text, maxsplit=1)[0]
    fields = re.findall(rf"^([\w \t]+){separator_pattern}(.*)", header, re.MULTILINE)
    return {"".join(key.split()): value.strip() for key, value in fields}


def _convert_without_spacing(scan: Scan, field_names: str) -> Scan:
    """Return a single slice as a 2D image, and refuse a volume."""
    if scan.shape[0] > 1:
        raise InputError(
            f"{scan.path}: the header has no voxel spacing. Add {field_names} to it, in millimeters, "
            "or export the volume again with its geometry."
        )
    return replace(scan, affine=None)


def _parse_length_unit(units: list[str], path: Path) -> float:
    """Return the number of millimeters in the unit that the spatial axes share."""
    factors = {
        next((factor for pattern, factor in _MM_PER_UNIT.items() if re.fullmatch(pattern, unit)), 0.0)
        for unit in units
        if unit and unit not in _TIME_UNITS
    }
    if len(factors) > 1 or 0 in factors:
        raise InputError(f"{path}: the 'space units' {units} are unknown or differ between axes. Convert them to mm.")
    return max(factors, default=1.0)


def _parse_segments(source: "sitk.Image | sitk.ImageFileReader") -> list[Segment]:
    fields = {key: source.GetMetaData(key) for key in source.GetMetaDataKeys() if key.startswith("Segment")}
    return [
        Segment(
            fields[f"Segment{index}_Name"].strip() or f"Segment {index + 1}",
            int(fields.get(f"Segment{index}_Layer", index)),
            int(fields.get(f"Segment{index}_LabelValue", 1)),
        )
        for index in takewhile(lambda index: f"Segment{index}_Name" in fields, count())
    ]


def _flatten_segments(layers: np.ndarray, segments: list[Segment], path: Path) -> tuple[np.ndarray, dict[int, str]]:
    """Merge Slicer's ``(layers, k, j, i)`` array into one label map. Also return the segment name of each code."""
    label_map = np.zeros((1, *layers.shape[1:]), np.uint16)
    names: dict[int, str] = {}
    for segment in segments:
        name, value = segment.name, segment.label_value
        segment_mask = layers[segment.layer] == value
        if overlapping_code := int(label_map[0][segment_mask].max(initial=0)):
            raise InputError(
                f"{path}: the segments '{names[overlapping_code]}' and '{name}' overlap, and a voxel can have only "
                "one class. Subtract one from the other, or export them as a label map."
            )
        code = max(names) + 1 if value in names else value
        label_map[0][segment_mask] = code
        names[code] = name
    return label_map, names
