"""The position of each DICOM frame in the patient, and the affine of a stack of frames."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ...errors import InputError
from ...limits import check_size
from ..scan import LPS_TO_RAS
from .header import Header, translate_errors

MAX_STEP_DEVIATION = 0.25  # as a fraction of the median slice step
MAX_FRAME_COUNT = 100_000
_PLANE_TAGS = {"ImagePositionPatient": 3, "ImageOrientationPatient": 6, "PixelSpacing": 2}
_THICKNESS_TAGS = ("SliceThickness", "SpacingBetweenSlices")


@dataclass(frozen=True, eq=False)
class Frame:
    """One slice of a DICOM file.

    Attributes:
        header: the file's header.
        index: the zero-based frame index within the file.
        position: ``(3,)`` center of the first pixel, in LPS millimeters.
        directions: ``(2, 3)`` unit vectors along a row and along a column.
        pixel_spacing: ``(2,)`` millimeters between rows and between columns.
    """

    header: Header
    index: int
    position: np.ndarray
    directions: np.ndarray
    pixel_spacing: np.ndarray

    @property
    def normal(self) -> np.ndarray:
        normal = np.cross(*self.directions)
        return normal / np.linalg.norm(normal)

    @property
    def name(self) -> str:
        """The file name and, in a multi-frame file, the frame number."""
        return self.header.path.name + (f" frame {self.index + 1}" if self.header.frame_count > 1 else "")


def list_missing_plane_tags(header: Header) -> list[str]:
    """Return the keywords of the position, orientation and pixel spacing tags that a file lacks."""
    return [keyword for keyword in _PLANE_TAGS if header.find_dataset(keyword) is None]


def is_single_plane(header: Header) -> bool:
    """Return whether a file has one slice, and lacks a tag that it needs to be a volume on its own."""
    is_incomplete = list_missing_plane_tags(header) or not any(map(header.get_number, _THICKNESS_TAGS))
    return header.frame_count == 1 and bool(is_incomplete) and not _is_mosaic(header)


def is_slice_image(header: Header) -> bool:
    """Return whether an image belongs to a volume, unlike a radiograph, photograph or screenshot."""
    missing_tags = list_missing_plane_tags(header)
    return not missing_tags or (header.modality in ("CT", "MR", "PT") and "ImagePositionPatient" not in missing_tags)


def read_frames(header: Header) -> list[Frame]:
    """Return the geometry of every frame of a file.

    Raises:
        InputError: if a geometry tag is missing or invalid, the file is a mosaic, or its frames are not slices.
    """
    if _is_mosaic(header):
        raise InputError(
            f"{header.path}: is a mosaic, which tiles all slices of a volume into one frame. "
            "Convert the series to NIfTI, for example with dcm2niix."
        )
    check_size(header.path, (header.frame_count,), MAX_FRAME_COUNT)
    first = read_frame(header, 0)
    if header.frame_count == 1:
        return [first]
    if header.find_dataset("ImagePositionPatient", 0) is not header.find_dataset("ImagePositionPatient", 1):
        return [first, *(read_frame(header, index) for index in range(1, header.frame_count))]
    normal = first.normal
    return [
        Frame(header, index, first.position + offset * normal, first.directions, first.pixel_spacing)
        for index, offset in enumerate(_get_frame_offsets(first))
    ]


def compute_affine(frames: list[Frame], path: Path) -> np.ndarray:
    """Return the ``(4, 4)`` voxel-to-RAS affine of a stack. It is sheared if the gantry was tilted.

    Args:
        frames: parallel frames at distinct positions, sorted along their normal.
        path: the series, for error messages.
    """
    first = frames[0]
    if len(frames) == 1:
        step = first.normal * _get_slice_thickness(first)
    else:
        positions = np.array([frame.position for frame in frames])
        gaps = np.diff(positions @ first.normal)
        step = (positions[-1] - positions[0]) / len(gaps)
        median_gap = np.sort(gaps)[(len(gaps) - 1) // 2]
        drift = np.linalg.norm(positions - positions[0] - np.arange(len(frames))[:, None] * step, axis=1)
        deviations = abs(gaps - median_gap)
        if max(deviations.max(), drift.max()) > MAX_STEP_DEVIATION * median_gap:
            index = int(deviations.argmax())
            raise InputError(
                f"{path}: {frames[index].name} and {frames[index + 1].name} are {gaps[index]:.4g} mm apart where "
                f"other slices are {median_gap:.4g} mm. A slice is missing or the steps are uneven: export the whole "
                "series at even steps."
            )
    affine = np.eye(4)
    affine[:3] = np.column_stack([*(first.directions * first.pixel_spacing[::-1, None]), step, first.position])
    return LPS_TO_RAS @ affine


def _is_mosaic(header: Header) -> bool:
    """Detect Siemens and United Imaging mosaics by ``ImageType``, or by Siemens' private slice count."""
    has_slice_count = (0x0019, 0x100A) in header.dataset and "SIEMENS" in header.get_text("Manufacturer").upper()
    is_untyped_mosaic = has_slice_count and header.modality == "MR" and len(header.image_type) < 3
    return is_untyped_mosaic or bool({"MOSAIC", "GRID", "VFRAME"} & set(header.image_type))


def read_frame(header: Header, index: int) -> Frame:
    """Return the geometry of the frame ``index`` of a file."""
    values = []
    for keyword, count in _PLANE_TAGS.items():
        if (numbers := header.get_numbers(keyword, count, index)) is None:
            raise InputError(
                f"{header.path}: {keyword} is missing, so the slice geometry is unknown. "
                "Export the series again with this tag."
            )
        values.append(numbers)
    position, directions, pixel_spacing = values[0], values[1].reshape(2, 3), values[2]
    if pixel_spacing.min() <= 0:
        raise InputError(f"{header.path}: PixelSpacing is {pixel_spacing.tolist()}, but must be positive.")
    if abs(directions @ directions.T - np.eye(2)).max() > 0.1:
        raise InputError(
            f"{header.path}: ImageOrientationPatient is {values[1].tolist()}, but must be two perpendicular unit "
            "vectors. Export the series again."
        )
    return Frame(header, index, position, directions / np.linalg.norm(directions, axis=1)[:, None], pixel_spacing)


def _get_frame_offsets(first: Frame) -> np.ndarray:
    """Return each frame's distance along the normal from ``first``, in a file that stores only one position."""
    header, count = first.header, first.header.frame_count
    if (offsets := header.get_numbers("GridFrameOffsetVector", count)) is not None:
        return offsets - offsets[0]
    if (locations := header.get_numbers("SliceLocationVector", count)) is not None:
        # Slice locations may be measured against the normal, which the location of the first frame shows.
        distance = first.position @ first.normal
        is_reversed = abs(locations[0] + distance) < 0.1 < abs(locations[0] - distance)
        return (locations - locations[0]) * (-1 if is_reversed else 1)
    is_time_series = any(header.get_text(keyword) for keyword in ("FrameTime", "FrameTimeVector"))
    is_projection = header.modality == "NM" and len(header.image_type) > 2 and "RECON" not in header.image_type
    spacing = header.get_number("SpacingBetweenSlices")  # negative if the slices run against the normal
    if not spacing or is_time_series or is_projection:
        raise InputError(
            f"{header.path}: its {count} frames have no positions of their own and are not a stack of slices with "
            "SpacingBetweenSlices. Export a reconstructed volume, or a single frame."
        )
    with translate_errors(header.path):
        slice_numbers = np.array(header.dataset.get("SliceVector") or (), float).ravel()
    return spacing * (slice_numbers - slice_numbers[0] if len(slice_numbers) == count else np.arange(count))


def _get_slice_thickness(frame: Frame) -> float:
    for keyword in _THICKNESS_TAGS:
        if thickness := frame.header.get_number(keyword, frame.index):
            return abs(thickness)
    raise InputError(
        f"{frame.header.path}: is a single slice without SliceThickness, so its voxel size is unknown. "
        "Give the directory of the whole series, or set the tag."
    )
