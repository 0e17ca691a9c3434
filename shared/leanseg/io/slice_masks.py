"""Pair a directory of 2D mask images with the slices of a DICOM series."""

import re
from collections.abc import Sequence
from pathlib import Path

from ..errors import InputError
from .discover import IMAGE_2D_SUFFIXES, get_case_name, get_format_suffix, get_natural_sort_key, list_visible_entries
from .scan import Scan


def match_slice_masks(directory: Path, image: Scan) -> list[Path]:
    """Return the mask file in ``directory`` for each slice of ``image``, in the order of ``k``.

    Masks are paired by file name, then by a number that they share with the DICOM file's name or ``InstanceNumber``,
    and last by name order, if the DICOM files' name order is also their slice order.

    Raises:
        InputError: the counts differ, or none of these rules applies.
    """
    mask_paths = [path for path in list_visible_entries(directory) if get_format_suffix(path) in IMAGE_2D_SUFFIXES]
    slice_paths = list(image.slice_files)
    has_file_per_slice = len(set(slice_paths)) == image.shape[0]
    if has_file_per_slice and (matches := _match_by_name(slice_paths, mask_paths)):
        return matches
    if not has_file_per_slice or len(mask_paths) != len(slice_paths):
        raise InputError(
            f"{directory}: a directory of masks needs one image for each file of a DICOM series, but it holds "
            f"{len(mask_paths)} and {image.path} has {len(set(slice_paths))}."
        )

    mask_numbers, instance_numbers = _parse_file_numbers(mask_paths), _read_instance_numbers(slice_paths)
    if mask_numbers and not _is_counter(mask_numbers):
        mask_by_number = dict(zip(mask_numbers, mask_paths, strict=True))
        for slice_numbers in (_parse_file_numbers(slice_paths), instance_numbers):
            if set(slice_numbers) == set(mask_numbers):
                return [mask_by_number[number] for number in slice_numbers]

    name_order = sorted(slice_paths, key=get_natural_sort_key)
    for step in (1, -1):
        if slice_paths[::step] == name_order and instance_numbers[::step] == sorted(instance_numbers):
            return mask_paths[::step]
    raise InputError(
        f"{directory}: the masks cannot be paired with the slices of {image.path}: their names match no DICOM file, "
        "and the files' name order differs from their slice order. Name each mask after its DICOM file, such as "
        f"'{get_case_name(slice_paths[0])}.png', or save the label as one NIfTI file."
    )


def _match_by_name(slice_paths: Sequence[Path], mask_paths: Sequence[Path]) -> list[Path]:
    """Return for each slice the one mask whose name contains its name, or an empty list."""
    mask_names = {get_case_name(path).casefold(): path for path in mask_paths}
    matches = []
    for slice_path in slice_paths:
        name = get_case_name(slice_path).casefold()
        # A bare number inside a longer name may be an unrelated counter.
        pattern = rf"^{name}(\.dcm)?$" if name.isdecimal() else rf"(?<!\d){re.escape(name)}(?!\d)"
        candidates = [path for other, path in mask_names.items() if name in other and re.search(pattern, other)]
        if len(candidates) != 1:
            return []
        matches += candidates
    return matches if len(set(matches)) == len(matches) else []


def _parse_file_numbers(paths: Sequence[Path]) -> list[int]:
    """Return the last numeric field of the file names that is distinct for every file, or an empty list."""
    fields = zip(*(map(int, re.findall(r"\d+", get_case_name(path))[::-1]) for path in paths), strict=False)
    return next((list(numbers) for numbers in fields if len(set(numbers)) == len(paths)), [])


def _is_counter(numbers: Sequence[int]) -> bool:
    """Return whether distinct ``numbers`` count up from 0 or 1, which they would in any export order."""
    return min(numbers) <= 1 and max(numbers) - min(numbers) == len(numbers) - 1


def _read_instance_numbers(paths: Sequence[Path]) -> list[int]:
    """Return each file's ``InstanceNumber``, or 0 where it is absent or malformed."""
    from pydicom import dcmread

    elements = (
        dcmread(path, stop_before_pixels=True, force=True, specific_tags=["InstanceNumber"]).get_item("InstanceNumber")
        for path in paths
    )
    texts = [bytes(element.value or b"").strip(b" \0") if element else b"" for element in elements]
    return [int(text) if text.isdigit() else 0 for text in texts]
