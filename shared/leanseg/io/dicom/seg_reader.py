"""Place the frames of a binary, fractional or label map DICOM SEG on an image."""

from collections import Counter
from collections.abc import Callable
from functools import cached_property, partial
from itertools import product
from typing import Any

import numpy as np

from ...errors import InputError
from ...limits import MAX_VOXELS, check_size
from ..scan import LPS_TO_RAS, Scan
from .decoding import decode_pixels, read_packed_bits
from .geometry import MAX_FRAME_COUNT, MAX_STEP_DEVIATION, read_frame
from .header import Header, get_raw_text, read_header
from .references import check_identity, list_items, make_mismatch_error


def list_segments(header: Header, image: Scan) -> list[tuple[str, Callable[[], np.ndarray]]]:
    """Return the name of each segment, and a function that returns its ``(k, j, i)`` mask."""
    reader = _SegReader(header, image)
    return [(name, partial(reader.read_mask, number)) for number, name in reader.names.items()]


class _SegReader:
    """Decodes the segments of one file on demand."""

    def __init__(self, header: Header, image: Scan) -> None:
        self.header, self.image, dataset = header, image, header.dataset
        self.shape = (dataset.Rows, dataset.Columns)
        check_size(header.path, (header.frame_count,), MAX_FRAME_COUNT)
        check_size(header.path, (*self.shape[::-1], header.frame_count), MAX_VOXELS * 32 // dataset.BitsAllocated)
        check_size(header.path, self.shape[::-1])
        check_identity(header, image)
        self.segmentation_type = header.get_text("SegmentationType").upper()
        self.is_label_map = self.segmentation_type == "LABELMAP"
        self.background_values = {0, dataset.get("PixelPaddingValue") or 0} if self.is_label_map else set()
        self.names: dict[int, str] = {}
        for segment in dataset.SegmentSequence:
            number = int(segment.SegmentNumber)
            labels = [Header(header.path, segment).get_decoded_text("SegmentLabel")]
            labels += [code.get("CodeMeaning") for code in list_items([segment], "SegmentedPropertyTypeCodeSequence")]
            name = next(filter(None, labels), f"Segment {number}")
            if number not in self.background_values and self.names.setdefault(number, name) != name:
                raise InputError(f"{header.path}: two segments have the SegmentNumber {number}. Export it again.")

    def read_mask(self, number: int) -> np.ndarray:
        """Return the boolean ``(k, j, i)`` mask of a segment. Slices without a frame are empty."""
        mask = np.zeros(self.image.shape, bool)
        for index, transform in enumerate(self._transforms):
            if self.is_label_map:
                is_inside = _paste_frame(mask, self._pixels[index] == number, transform)
            else:
                is_inside = self._segment_numbers[index] != number or _paste_frame(
                    mask, self._read_binary_frame(index), transform
                )
            if not is_inside:
                raise self._make_grid_error(index, "has labeled pixels outside the image")
        return mask

    def _read_binary_frame(self, index: int) -> np.ndarray:
        if self._packed_bits is None:
            return self._pixels[index] >= self._threshold
        data, frame_stride = self._packed_bits
        start, bit_count = index * frame_stride, self.shape[0] * self.shape[1]
        bits = np.unpackbits(data[start // 8 : (start + bit_count + 7) // 8], bitorder="little")
        return bits[start % 8 :][:bit_count].reshape(self.shape).view(bool)

    @cached_property
    def _packed_bits(self) -> tuple[np.ndarray, int] | None:
        return read_packed_bits(self.header)

    @cached_property
    def _pixels(self) -> np.ndarray:
        check_size(self.header.path, (*self.shape[::-1], self.header.frame_count), 4 * MAX_VOXELS)
        pixels = decode_pixels(self.header)
        if self.is_label_map:
            values = {value for frame in pixels for value in np.flatnonzero(np.bincount(frame.ravel())).tolist()}
            self._check_described(values - self.background_values)
        return pixels

    @cached_property
    def _threshold(self) -> float:
        """Half of the maximum fractional value. Some writers store 0 and 1 whatever maximum they declare."""
        is_fractional = self.segmentation_type == "FRACTIONAL" and self._pixels.max() > 1
        return (self.header.dataset.get("MaximumFractionalValue") or 255) / 2 if is_fractional else 1

    @cached_property
    def _segment_numbers(self) -> list[int]:
        """The segment number of each frame."""
        numbers = []
        for index in range(self.header.frame_count):
            items = self._list_groups(index, "SegmentIdentificationSequence")
            if not items and len(self.names) != 1:
                raise InputError(f"{self.header.path}: frame {index + 1} does not name its segment. Export it again.")
            numbers.append(int(items[0].ReferencedSegmentNumber) if items else next(iter(self.names)))
        self._check_described(set(numbers))
        return numbers

    def _list_groups(self, index: int, *keywords: str) -> list[Any]:
        """Return the items of a functional group of one frame, followed by the shared ones."""
        per_frame_groups = self.header.dataset.get("PerFrameFunctionalGroupsSequence") or ()
        groups = [per_frame_groups[index]] if index < len(per_frame_groups) else []
        return list_items(groups + list_items([self.header.dataset], "SharedFunctionalGroupsSequence"), *keywords)

    def _check_described(self, numbers: set[int]) -> None:
        if unknown_numbers := numbers - self.names.keys():
            raise InputError(
                f"{self.header.path}: uses the segment number {min(unknown_numbers)}, which its SegmentSequence does "
                "not describe. Export it again."
            )

    @cached_property
    def _transforms(self) -> list[np.ndarray]:
        """For each frame, the ``(3, 3)`` integer matrix that maps ``(row, column, 1)`` to ``(k, j, i)``."""
        header, image = self.header, self.image
        if image.affine is None:
            if self.shape != image.shape[1:] or image.shape[0] > 1 or len(set(self._list_positions())) > 1:
                raise self._make_grid_error(0, "has another size, or is one of several slices")
            return [np.eye(3, k=-1, dtype=int)] * header.frame_count
        transforms = [
            self._locate_by_position(index) if position else self._locate_by_reference(index)
            for index, position in enumerate(self._list_positions())
        ]
        self._check_slice_spacing(transforms)
        return transforms

    def _list_positions(self) -> list[str]:
        """Return the text of each frame's position, or an empty string if the frame's geometry is incomplete."""
        positions = []
        for index in range(self.header.frame_count):
            keywords = ("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing")
            items = [self.header.find_dataset(keyword, index) for keyword in keywords]
            positions.append(get_raw_text(items[0], keywords[0]) if all(items) else "")
        return positions

    def _locate_by_position(self, index: int) -> np.ndarray:
        assert self.image.affine is not None
        frame = read_frame(self.header, index)
        to_patient = np.array([[0, 0, 1.0]] * 4)
        to_patient[:3] = np.column_stack([*(frame.directions[::-1] * frame.pixel_spacing[:, None]), frame.position])
        exact = np.linalg.solve(self.image.affine, LPS_TO_RAS @ to_patient)[2::-1]
        transform = np.rint(exact).astype(int)
        corners = np.array(list(product((0, self.shape[0] - 1), (0, self.shape[1] - 1), (1,)))).T
        is_permutation = np.array_equal(transform[:, :2].T @ transform[:, :2], np.eye(2))
        if not is_permutation or abs((exact - transform) @ corners).max() > MAX_STEP_DEVIATION:
            raise self._make_grid_error(index, "has other pixel centers")
        return transform

    def _locate_by_reference(self, index: int) -> np.ndarray:
        for source in self._list_groups(index, "DerivationImageSequence", "SourceImageSequence"):
            key = (get_raw_text(source, "ReferencedSOPInstanceUID"), int(source.get("ReferencedFrameNumber") or 1) - 1)
            is_preserved = get_raw_text(source, "SpatialLocationsPreserved") in ("", "YES")
            if key in self._slice_indices and is_preserved and self.shape == self.image.shape[1:]:
                return np.array([[0, 0, self._slice_indices[key]], [1, 0, 0], [0, 1, 0]])
        raise self._make_grid_error(index, "has neither a position nor a reference to a slice of the same size")

    @cached_property
    def _slice_indices(self) -> dict[tuple[str, int], int]:
        """The slice index for each unique pair of ``SOPInstanceUID`` and frame index in the image."""
        uids = {file: read_header(file).get_text("SOPInstanceUID") for file in set(self.image.slice_files)}
        keys = list(zip(map(uids.__getitem__, self.image.slice_files), self.image.slice_frames, strict=True))
        key_counts = Counter(keys)
        return {key: index for index, key in enumerate(keys) if key[0] and key_counts[key] == 1}

    def _check_slice_spacing(self, transforms: list[np.ndarray]) -> None:
        """Refuse frames from a grid with thicker slices, which would leave the slices between them empty."""
        axis = int(abs(transforms[0][:, :2]).sum(1).argmin())
        gaps = np.diff(np.unique([transform[axis, 2] for transform in transforms]))
        extents = [abs(self.header.get_number(keyword) or 0) for keyword in ("SliceThickness", "SpacingBetweenSlices")]
        slice_count = round(min(filter(None, extents), default=0) / self.image.spacing[axis])
        if len(gaps) and slice_count > 1 and not (gaps % slice_count).any() and gaps.min() == slice_count:
            raise self._make_grid_error(0, f"is {slice_count} slices thick")

    def _make_grid_error(self, index: int, cause: str) -> InputError:
        geometry = f"{self.shape[1]} x {self.shape[0]} pixels"
        if self._list_positions()[index]:
            frame = read_frame(self.header, index)
            origin = ", ".join(f"{value:.1f}" for value in LPS_TO_RAS[:3, :3] @ frame.position)
            geometry += f" of {frame.pixel_spacing[1]:.4g} x {frame.pixel_spacing[0]:.4g} mm, origin ({origin})"
        return make_mismatch_error(self.header.path, f"frame {index + 1} ({geometry}) {cause}", self.image)


def _paste_frame(mask: np.ndarray, frame: np.ndarray, transform: np.ndarray) -> bool:
    """Add a boolean frame to ``mask``. Return ``False`` if one of its set pixels lies outside."""
    rows, columns = np.flatnonzero(frame.any(1)), np.flatnonzero(frame.any(0))
    if not len(rows):
        return True
    corners = transform @ [rows[[0, -1]], columns[[0, -1]], [1, 1]]
    starts, ends = corners.min(1), corners.max(1) + 1
    if (starts < 0).any() or (ends > mask.shape).any():
        return False
    row_step, column_step = transform[:, :2].sum(0)
    block = frame[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1][::row_step, ::column_step]
    row_axis, column_axis = abs(transform[:, :2]).argmax(0)
    mask[tuple(map(slice, starts, ends))] |= (block if row_axis < column_axis else block.T).reshape(ends - starts)
    return True
