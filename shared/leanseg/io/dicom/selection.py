"""Select the frames of one volume: one series, without its localizers, reformats and repeated slices."""

import re
from collections import Counter
from pathlib import Path

import numpy as np

from ...errors import InputError, logger
from .geometry import MAX_STEP_DEVIATION, Frame, is_single_plane, is_slice_image, list_missing_plane_tags, read_frames
from .header import Header
from .pixels import read_pixel_values

SERIES_PREFIX = "series="
_MAX_LOCALIZER_COUNT = 3
_POSITION_TOLERANCE = 0.02  # as a fraction of the pixel spacing


def select_series(headers: list[Header], path: Path, series: str | None) -> list[Header]:
    """Return the headers of the only series, or of the one whose number or UID is ``series``.

    Raises:
        InputError: listing the series, if there is not exactly one match.
    """
    groups: dict[str, list[Header]] = {}
    for header in headers:
        groups.setdefault(header.series_key, []).append(header)
    if series is None:
        # 2D images beside a volume are scans of their own, which find_scans lists separately.
        groups = {key: group for key, group in groups.items() if _has_slices(group)} or groups
        if _has_series_uid_per_slice(list(groups.values())):
            return [group[0] for group in groups.values()]
    numbers = {key: group[0].get_text("SeriesNumber") for key, group in groups.items()}
    number_counts = Counter(numbers.values())
    names = {key: number if number_counts[number] == 1 and number.isdigit() else key for key, number in numbers.items()}
    matches = [key for key in groups if series in (None, key, names[key])]
    if len(matches) == 1:
        return groups[matches[0]]
    directory = path.parent if series else path
    descriptions = "; ".join(
        f"{SERIES_PREFIX}{names[key]} ({group[0].modality or '?'} '{group[0].get_decoded_text('SeriesDescription')}', "
        f"{len(group)} files)"
        for key, group in groups.items()
    )
    example = directory / f"{SERIES_PREFIX}{names[max(groups, key=lambda key: len(groups[key]))]}"
    raise InputError(
        f"{directory}: holds {len(groups)} DICOM series: {descriptions}. Choose one by a path such as {example}"
    )


def select_frames(headers: list[Header], path: Path) -> list[Frame]:
    """Return the frames of the volume in one series, sorted along their normal.

    Raises:
        InputError: if the series has several stacks, phases or echoes, or a slice has no valid geometry.
    """
    candidates = [header for header in headers if "LOCALIZER" not in header.image_type] or headers
    # An image without geometry is a screenshot, unless it has the type and size of the slices: then it is an error.
    slice_formats = {_get_image_format(header) for header in candidates if not list_missing_plane_tags(header)}
    candidates = [header for header in candidates if not slice_formats or _get_image_format(header) in slice_formats]
    frames = _select_stack([frame for header in candidates for frame in read_frames(header)], path)
    frames = _remove_repeated_frames(_remove_derived_outliers(frames), path)
    used_headers = {frame.header for frame in frames}
    if ignored_names := [header.path.name for header in headers if header not in used_headers]:
        logger.info(
            f"{path}: ignored {len(ignored_names)} localizer, reformatted or repeated image(s), "
            f"such as {ignored_names[0]}."
        )
    return frames


def _has_slices(series: list[Header]) -> bool:
    is_radiograph = len(series) == 1 and series[0].is_projection and is_single_plane(series[0])
    return any(map(is_slice_image, series)) and not is_radiograph


def _has_series_uid_per_slice(groups: list[list[Header]]) -> bool:
    """Return whether an anonymizer gave each single-frame slice of one series a different ``SeriesInstanceUID``."""
    if len(groups) < 3 or any(len(group) > 1 or list_missing_plane_tags(group[0]) for group in groups):
        return False
    keywords = ("PatientID", "SeriesNumber", "SeriesDescription", "ImageOrientationPatient", "PixelSpacing")
    tag_values = {tuple(map(group[0].get_text, keywords)) for group in groups}
    return len(tag_values) == 1 and all(group[0].frame_count == 1 for group in groups)


def _get_image_format(header: Header) -> tuple[object, ...]:
    return header.sop_class_uid, _is_derived(header), header.dataset.Rows, header.dataset.Columns


def _is_derived(header: Header) -> bool:
    return "DERIVED" in header.image_type


def _has_same_grid(frame: Frame, other: Frame) -> bool:
    return bool(
        abs(frame.directions - other.directions).max() < 1e-3
        and abs(frame.pixel_spacing / other.pixel_spacing - 1).max() < 1e-3
        and _get_image_format(frame.header)[2:] == _get_image_format(other.header)[2:]
    )


def _select_stack(frames: list[Frame], path: Path) -> list[Frame]:
    """Group frames by orientation, pixel spacing and size, and return the main group sorted along its normal."""
    stacks: list[list[Frame]] = []
    for frame in frames:
        if (stack := next((stack for stack in stacks if _has_same_grid(frame, stack[0])), None)) is None:
            stacks.append([frame])
        else:
            stack.append(frame)
    stacks.sort(key=len, reverse=True)
    volumes = [stack for stack in stacks if len(stack) > _MAX_LOCALIZER_COUNT or len(stack) == len(stacks[0])]
    main = next((stack for stack in volumes if not _is_derived(stack[0].header)), volumes[0])
    normal = main[0].normal
    main.sort(key=lambda frame: frame.position @ normal)

    # Reformats of an original stack are ignored whatever their number. Other images must be a small minority.
    competitors = [
        stack
        for stack in stacks
        if stack is not main and (_is_derived(main[0].header) or not _is_derived(stack[0].header))
    ]
    conflicts = [stack[0] for stack in competitors if len(stack) > max(_MAX_LOCALIZER_COUNT, len(main) / 4)]
    if sum(map(len, competitors)) >= len(main):
        conflicts.append(competitors[0][0])
    conflicts += [frame for stack in competitors for frame in stack if _extends_stack(frame, main)]
    if conflicts:
        raise InputError(
            f"{path}: {conflicts[0].name} and {main[0].name} differ in orientation, pixel spacing or size. "
            "Put each stack of slices in its own directory."
        )
    return main


def _extends_stack(frame: Frame, stack: list[Frame]) -> bool:
    """Return whether ``frame`` is the next slice at an end of ``stack``, so that ignoring it would crop the volume."""
    normal = stack[0].normal
    if len(stack) < 2 or abs(frame.normal @ normal) < 0.95:
        return False
    start, end, distance = (item.position @ normal for item in (stack[0], stack[-1], frame))
    step = (end - start) / (len(stack) - 1)
    return bool(min(abs(start - step - distance), abs(end + step - distance)) < MAX_STEP_DEVIATION * step)


def _remove_derived_outliers(frames: list[Frame]) -> list[Frame]:
    """Remove a few derived images, such as projections, unless they are slices that the original images lack."""
    distances = np.array([frame.position for frame in frames]) @ frames[0].normal
    is_derived = np.array([_is_derived(frame.header) for frame in frames])
    original_distances, derived_count = np.unique(distances[~is_derived]), is_derived.sum()
    if not 0 < derived_count <= min(_MAX_LOCALIZER_COUNT, len(original_distances) - 1):
        return frames
    step_counts = abs(distances[:, None] - original_distances).min(1) / np.median(np.diff(original_distances))
    is_on_grid = abs(step_counts - step_counts.round().clip(1, derived_count)) < MAX_STEP_DEVIATION
    return [frame for frame, keep in zip(frames, ~is_derived | is_on_grid, strict=True) if keep]


def _remove_repeated_frames(frames: list[Frame], path: Path) -> list[Frame]:
    """Keep one frame at each position. The others must have the same pixels."""
    distances = np.array([frame.position for frame in frames]) @ frames[0].normal
    tolerance = _POSITION_TOLERANCE * frames[0].pixel_spacing.min()
    groups = np.split(np.arange(len(frames)), np.flatnonzero(np.diff(distances) > tolerance) + 1)
    if len(groups) == len(frames):
        return frames
    # Of two copies, keep the one that is named like the other files: label images are paired by file name.
    patterns = {frame: re.sub(r"\d+", "0", frame.header.path.name) for frame in frames}
    pattern_counts = Counter(patterns.values())
    selected = []
    for indices in groups:
        first, *repeats = sorted(
            (frames[index] for index in indices), key=lambda frame: -pattern_counts[patterns[frame]]
        )
        for repeat in repeats:
            is_same_position = abs(first.position - repeat.position).max() < 2 * tolerance
            pair = [(frame.header, frame.index) for frame in (first, repeat)]
            if not (is_same_position and np.array_equal(*read_pixel_values(pair))):
                raise InputError(
                    f"{path}: {first.name} and {repeat.name} are different images at the same position, so the series "
                    "holds several phases or echoes. Put each in its own directory."
                )
        selected.append(first)
    return selected
