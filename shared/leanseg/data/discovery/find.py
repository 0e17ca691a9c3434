"""Resolve a user's path to a list of cases."""

import re
from collections.abc import Callable
from pathlib import Path

import numpy as np

from ...errors import InputError, logger
from ...io import find_scans, get_case_name, read_image
from ...limits import MAX_CASES
from .cases import SECTIONS, Case, Cases
from .datalist import read_channel_names, read_datalist
from .directories import MASK_DIRECTORIES, group_channels, list_subdirectories, read_directory

_MASK_NAME_PATTERN = re.compile(r"[._ -](seg(mentation)?|mask|label|gt)( ?\(\d+\)| copy)?$", re.IGNORECASE)
_LABEL_DIRECTORY_PATTERN = re.compile(r"(label|mask|fov)(?!l?ed)")  # labeled_scans and masked_scans hold images
_MAX_EDGE_FRACTION = 0.1
_MAX_LABEL_VALUES = 32


def find_cases(path: Path, source: Path | None = None) -> Cases:
    """Return the cases of a dataset.

    Args:
        path: a directory or a datalist.
        source: the directory or datalist of a second domain. By default, the subdirectory ``source`` if it exists.
    """
    if not path.exists():
        raise InputError(f"{path}: no such directory or datalist.")
    if path.is_file() and path.suffix.lower() != ".json":
        raise InputError(f"{path}: a dataset is a directory or a .json datalist.")
    cases = read_datalist(path) if path.is_file() else _read_dataset_directory(path)
    if source is None and (path / "source").is_dir():
        source = path / "source"
    if source is not None:
        source_cases = find_cases(source)
        cases.source, cases.source_classes = source_cases.training + source_cases.validation, source_cases.classes
        cases.errors += source_cases.errors
        if not cases.source:
            raise InputError(f"{source}: a source set needs labeled cases.")
    # Masks that were predicted into an image directory have no label, and are not images to learn from.
    cases.unlabeled = [case for case in cases.unlabeled if not _is_mask_file(case.image[0])]
    cases.test = [case for case in cases.test if case.label or not _is_mask_file(case.image[0])]
    if len(cases) > MAX_CASES:
        raise InputError(f"{path}: {len(cases):,} cases exceed the limit of {MAX_CASES:,}.")
    return cases


def find_inputs(path: Path, channel_count: int = 1, is_output: Callable[[Path], bool] = lambda _: False) -> list[Case]:
    """Return the cases to segment. Masks in a directory are skipped, and the log names them.

    Args:
        path: a file, a DICOM series, a directory of either, or a datalist, whose test cases are returned.
        channel_count: the number of files ``NAME_0000``, ``NAME_0001``, ... that form one image.
        is_output: returns whether a file is a recorded output of an earlier command.
    """
    if path.suffix.lower() == ".json" and path.is_file():
        datalist = read_datalist(path)
        if datalist.errors or not datalist.test:
            raise InputError(*datalist.errors or [f"{path}: lists no 'test' cases."])
        return datalist.test
    if not path.is_dir():
        if not (path.exists() or (path.name.startswith("series=") and path.parent.is_dir())):
            raise InputError(f"{path}: no such file or directory.")
        return [Case((path,))]
    scans = [scan for scan in find_scans(path) if not is_output(scan)]
    subdirectories = list_subdirectories(path)
    if any(name.startswith("image") for name in subdirectories):
        for name, directory in subdirectories.items():
            if _LABEL_DIRECTORY_PATTERN.match(name):
                logger.info(f"Skipped {directory}: it holds the labels of a dataset.")
                scans = [scan for scan in scans if not scan.is_relative_to(directory)]
    if masks := set(filter(_is_mask_file, scans)):
        logger.info(f"Skipped files that are masks by name and content: {', '.join(sorted(map(str, masks)))}")
        scans = [scan for scan in scans if scan not in masks]
    if not scans:
        raise InputError(f"{path}: holds no scans. leanseg reads NIfTI, NRRD, MHA, DICOM and common 2D image formats.")
    return _group_cases([scan.resolve() if scan == path else scan for scan in scans], channel_count, path)


def _is_mask_file(path: Path) -> bool:
    """Return whether a file or its directory is named like a mask, and it has few or piecewise constant values."""
    has_mask_name = _MASK_NAME_PATTERN.search(get_case_name(path)) or path.parent.name.lower() in MASK_DIRECTORIES
    if not ((path.is_file() and has_mask_name) or path.name.endswith(".seg.nrrd")):
        return False
    try:
        data = read_image(path, warn=False).data[0]
    except (InputError, MemoryError):
        return False
    left, right = data[..., :-1], data[..., 1:]
    is_foreground = (left != 0) & (right != 0)
    if np.count_nonzero(is_foreground & (left != right)) <= _MAX_EDGE_FRACTION * np.count_nonzero(is_foreground):
        return bool(data.min() >= 0)
    return len(np.unique(data)) <= _MAX_LABEL_VALUES


def _group_cases(scans: list[Path], channel_count: int, directory: Path) -> list[Case]:
    """Join numbered files into one case if they are exactly the model's channels. Otherwise each file is a case."""
    if channel_count == 1:
        return [Case((scan,)) for scan in scans]
    is_dataset_member = directory.resolve().name.lower().startswith("images")
    names = read_channel_names(directory) or (
        read_channel_names(directory.resolve().parent) if is_dataset_member else ()
    )
    images: list[tuple[Path, ...]] = []
    for group in group_channels(scans):
        is_joined = len(group) == channel_count
        images += [group] if is_joined else [(file,) for file in group]
    return [Case(image, channel_names=names) for image in images]


def _read_dataset_directory(directory: Path) -> Cases:
    """Read a directory whose optional ``dataset.json`` names the classes and may also list the cases."""
    if not (directory / "dataset.json").is_file():
        return read_directory(directory)
    datalist = read_datalist(directory / "dataset.json")
    if not datalist.training:
        cases = read_directory(directory).apply_label_options(**datalist.label_options)
        cases.classes, cases.modality = datalist.classes or cases.classes, datalist.modality or cases.modality
        cases.source, cases.source_classes = datalist.source, datalist.source_classes
        cases.errors += datalist.errors
        return cases
    if {"images", "imagestr"} & set(list_subdirectories(directory)):
        listed_paths = {
            image.resolve() for section in SECTIONS for case in getattr(datalist, section) for image in case.image
        }
        datalist.unlabeled += [
            case for case in read_directory(directory).unlabeled if case.image[0].resolve() not in listed_paths
        ]
    return datalist
