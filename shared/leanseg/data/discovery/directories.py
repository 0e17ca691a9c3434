"""Pair the images in a directory with their labels by case name."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from ...errors import InputError, logger
from ...io import find_dicom_labels, find_scans, get_case_name, read_image
from ...io.discover import IMAGE_2D_SUFFIXES, get_format_suffix, has_unsupported_format, list_visible_entries
from .cases import Case, Cases
from .datalist import read_channel_names
from .dicom_pairs import find_adjacent_labels, match_dicom_labels
from .public import read_public_datasets

_LABEL_SUFFIX = re.compile(r"([._ -](seg(mentation)?|masks?|labels?|gt|anno(tation)?|manual\d?|fov|rtstruct))+$")
_IMAGE_SUFFIX = re.compile(r"[._ -](image|img|vol(ume)?)$")
_NUMBERED_NAME = re.compile(r"(.+)_(\d{4})")
# For each name of an image directory: its section, and the possible names of its label directory.
_IMAGE_DIRECTORIES = {
    "images": ("training", ("labels", "label", "masks", "mask")),
    "image": ("training", ("labels", "label", "masks", "mask")),
    "imagestr": ("training", ("labelstr",)),
    "imagesval": ("validation", ("labelsval",)),
    "imagests": ("test", ("labelsts",)),
    "unlabeled": ("unlabeled", ()),
    "unlabelled": ("unlabeled", ()),
}
MASK_DIRECTORIES = ("segmentations", "structures", "masks", "labels")
_SECTION_DIRECTORIES = {
    **dict.fromkeys(("train", "training"), "training"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def list_subdirectories(directory: Path) -> dict[str, Path]:
    """Return the subdirectories of ``directory`` by their lowercase names."""
    return {entry.name.lower(): entry for entry in list_visible_entries(directory) if entry.is_dir()}


def read_directory(root: Path) -> Cases:
    """Return the cases in ``images/`` and ``labels/`` directories, or in a public data set's own layout."""
    scans = [scan for scan in find_scans(root) if scan.relative_to(root).parts[:1] != ("source",)]
    cases = Cases(root, channel_names=read_channel_names(root))
    subdirectories = list_subdirectories(root)
    parents = [(root, "training")]
    parents += [
        (subdirectories[name], section) for name, section in _SECTION_DIRECTORIES.items() if name in subdirectories
    ]
    # Training images come first, because they show how many files make up one case.
    directory_sets = [(list_subdirectories(parent), section) for parent, section in parents]
    for is_training in (True, False):
        for directories, parent_section in directory_sets:
            for name, (section, label_names) in _IMAGE_DIRECTORIES.items():
                section = parent_section if section == "training" else section
                if name in directories and (section == "training") == is_training:
                    label_directory = next(filter(None, map(directories.get, label_names)), None)
                    _add_cases(cases, section, scans, directories[name], label_directory, directories.get("fov"))
    # A few matching file names among a user's own cases do not make a public data set.
    if (public := read_public_datasets(root, scans)) and (cases.errors or len(public) >= len(cases)):
        return public
    if not cases and not cases.errors:
        _add_case_directories(cases, scans)
    if not cases and not cases.errors:  # an export of DICOM series, each with its SEG or RTSTRUCT
        images = _index_scans(scans, root, [])
        if labels := find_adjacent_labels(root, images, cases.errors):
            for key, image in images.items():
                if key in labels or image.is_dir():
                    cases.add_case("training", Case((image,), labels.get(key)))
    if not cases and not cases.errors:
        raise InputError(
            f"{root}: found no cases. Put the scans in a directory 'images' and their labels, under the same names, "
            "in a directory 'labels' beside it; or write a datalist."
        )
    return cases


def _add_case_directories(cases: Cases, scans: list[Path]) -> None:
    """Add each directory with one image and a subdirectory of masks as a case, as in TotalSegmentator's data set."""
    scans_by_directory = defaultdict(list)
    for scan in scans:
        scans_by_directory[scan.parent].append(scan)
    labels = {
        directory.parent: directory for directory in scans_by_directory if directory.name.lower() in MASK_DIRECTORIES
    }
    images = {directory: paths[0] for directory, paths in scans_by_directory.items() if len(paths) == 1}
    image_names = {images[directory].name for directory in labels if directory in images}
    for directory, image in images.items():
        if image.name in image_names:
            cases.add_case("training", Case((image,), labels.get(directory), name=directory.resolve().name))


def group_channels(images: Iterable[Path]) -> list[tuple[Path, ...]]:
    """Group files that can be the channels of one image, as in nnU-Net's ``case_0000``, ``case_0001``, ...

    Numbered files stay separate if their numbers do not count up from 0, or if they hold several channels each.
    """
    groups = _group_by_stem(images)
    result: list[tuple[Path, ...]] = []
    for group in groups:
        is_joined = len(group) > 1 and all(
            get_case_name(path).endswith(f"_{index:04}") for index, path in enumerate(group)
        )
        # Decoding a volume is slow, and several equally numbered groups of volumes are evidence enough.
        if is_joined and (len(groups) == 1 or get_format_suffix(group[0]) in IMAGE_2D_SUFFIXES):
            is_joined = not _has_several_channels(group[0])
        result += [group] if is_joined else [(path,) for path in group]
    return result


def _group_by_stem(images: Iterable[Path]) -> list[tuple[Path, ...]]:
    groups: dict[tuple[Path, str], list[Path]] = defaultdict(list)
    for image in images:
        match = _NUMBERED_NAME.fullmatch(get_case_name(image))
        groups[(image.parent, match[1] if match else image.name)].append(image)
    return [tuple(group) for group in groups.values()]


def _has_several_channels(path: Path) -> bool:
    try:
        return len(read_image(path, warn=False).data) > 1
    except InputError:  # reported when the case is read
        return False


def _get_case_key(path: Path, directory: Path) -> str:
    """Return the normalized case name of ``path``, including its subdirectories within ``directory``."""
    name = (path.relative_to(directory).parent / get_case_name(path)).as_posix()
    return unicodedata.normalize("NFC", name).casefold().strip()


def _skip_unsupported_files(scans: list[Path], image_directory: Path, label_directory: Path | None) -> list[Path]:
    """Remove files without a reader, such as arrays and meshes, with a warning. Those that are part of a case stay.

    Such a file is part of a case if its name has both an image and a label, and it is the only file for one of them.
    """
    files_by_key: list[dict[str, list[Path]]] = [defaultdict(list), defaultdict(list)]
    for index, directory in zip(files_by_key, (image_directory, label_directory), strict=True):
        for scan in scans:
            if directory and scan.is_relative_to(directory):
                key = _LABEL_SUFFIX.sub("", _get_case_key(scan, directory))
                index[re.sub(r"_\d{4}$", "", _IMAGE_SUFFIX.sub("", key))].append(scan)
    skipped: set[Path] = set()
    for index, other_index in (files_by_key, files_by_key[::-1]):
        for key, files in index.items():
            unsupported = list(filter(has_unsupported_format, files))
            if len(unsupported) < len(files) or other_index.keys().isdisjoint({key, key.rpartition("/")[0]}):
                skipped.update(unsupported)
    if skipped:
        logger.warning(f"Skipped files in a format that leanseg does not read: {', '.join(sorted(map(str, skipped)))}")
    return [scan for scan in scans if scan not in skipped]


def _add_cases(
    cases: Cases,
    section: str,
    scans: list[Path],
    image_directory: Path,
    label_directory: Path | None,
    fov_directory: Path | None,
) -> None:
    """Add a case for each image in ``image_directory``, with its label and field-of-view mask."""
    scans = _skip_unsupported_files(scans, image_directory, label_directory)
    images, fov_masks = (
        _index_scans(scans, directory, cases.errors) if directory else {}
        for directory in (image_directory, fov_directory)
    )
    labels = _index_labels(scans, label_directory, images, cases.errors) if label_directory else {}
    by_key = {key: Case((image,)) for key, image in images.items()}
    if _are_channel_files(images, labels, cases):
        by_key = {
            _get_case_key(group[0], image_directory)[:-5]: Case(group, name=get_case_name(group[0])[:-5])
            for group in _group_by_stem(images.values())
        }
    label_paths = _match_labels(labels, by_key, image_directory, cases.errors)
    fov_paths = _match_labels(fov_masks, by_key, image_directory, [])
    if label_directory:
        unlabeled_keys = {key for key in by_key if key not in label_paths}
        cases.errors += _check_unread_labels(label_directory, label_directory, set(labels.values()), unlabeled_keys)
    if section != "unlabeled" and len(label_paths) < len(by_key):
        adjacent = find_adjacent_labels(image_directory, images, [] if label_paths else cases.errors)
        if not label_paths:
            label_paths = adjacent
        elif unused := [path for key, path in adjacent.items() if key not in label_paths]:
            logger.warning(f"{unused[0]}: is not used as a label, because it is not in {label_directory}.")
    for key, case in by_key.items():
        cases.add_case(section, replace(case, label=label_paths.get(key), mask=fov_paths.get(key)))


def _are_channel_files(images: Mapping[str, Path], label_keys: Collection[str], cases: Cases) -> bool:
    """Return whether numbered ``images`` are channels, from the label names or else from the training cases."""
    if not (all(map(_NUMBERED_NAME.fullmatch, images)) and any(key.endswith("_0000") for key in images)):
        return False
    if label_keys:
        return not any(_LABEL_SUFFIX.sub("", key) in images for key in label_keys)
    is_one_file_per_stem = all(key.endswith("_0000") for key in images)
    return is_one_file_per_stem or not cases.training or len(cases.training[0].image) > 1


def _index_scans(scans: list[Path], directory: Path, errors: list[str]) -> dict[str, Path]:
    """Return the ``scans`` under ``directory`` by case key. Duplicate keys are appended to ``errors``."""
    index: dict[str, Path] = {}
    for scan in scans:
        if scan.is_relative_to(directory):
            key = directory.name if scan == directory else _get_case_key(scan, directory)
            if (first := index.setdefault(key, scan)) != scan:
                errors.append(f"{first} and {scan.name} have the same case name. Remove or rename one.")
    return index


def _index_labels(scans: list[Path], directory: Path, images: Mapping[str, Path], errors: list[str]) -> dict[str, Path]:
    """Return the labels under ``directory`` by case key.

    A subdirectory that is named after an image is one label. A SEG or RTSTRUCT with another name gets the key of the
    series that it cites.
    """
    stems = {match[1] for key in images if (match := _NUMBERED_NAME.fullmatch(key))}
    known_keys = {*_get_aliases(images), *_get_aliases(stems)}

    def has_image(path: Path) -> bool:
        return path != directory and not known_keys.isdisjoint(
            {key := _get_case_key(path, directory), _LABEL_SUFFIX.sub("", key)}
        )

    references = {reference.path: reference for reference in find_dicom_labels(directory)}
    paths = [*(scan for scan in scans if scan.is_relative_to(directory)), *references]
    case_directories = {
        path.parent for path in paths if path != directory and not has_image(path) and has_image(path.parent)
    }
    paths = list(dict.fromkeys(path.parent if path.parent in case_directories else path for path in paths))
    cited_keys = match_dicom_labels(
        [references[path] for path in paths if path in references and not has_image(path)], images, errors
    )
    labels = _index_scans([path for path in paths if path not in cited_keys], directory, errors)
    for key, path in labels.items():  # a single file with a generic name is a label map, and not one structure
        files = [scan for scan in scans if scan.parent == path] if path in case_directories else []
        if len(files) == 1 and _LABEL_SUFFIX.fullmatch("_" + get_case_name(files[0]).lower()):
            labels[key] = files[0]
    for path, key in cited_keys.items():
        if labels.setdefault(key, path) != path:
            errors.append(
                f"{labels[key]} and {path.name} both label one image. Remove one, or move both into a "
                "directory with the image's name."
            )
    return labels


def _get_aliases(image_keys: Iterable[str]) -> dict[str, str]:
    """Return the image key for each name that identifies one image: the key, its stem, or its directory."""
    aliases = {key: key for key in image_keys}
    by_stem: dict[str, set[str]] = defaultdict(set)
    for key in aliases:
        for stem in (_IMAGE_SUFFIX.sub("", key), key.rpartition("/")[0]):
            by_stem[stem].add(key)
    return {stem: min(keys) for stem, keys in by_stem.items() if stem and len(keys) == 1} | aliases


def _match_labels(
    labels: Mapping[str, Path], image_keys: Iterable[str], image_directory: Path, errors: list[str]
) -> dict[str, Path]:
    """Return the label of each image key: the one with the same name, optionally with a suffix such as ``_seg``."""
    aliases = _get_aliases(image_keys)
    matched: dict[str, Path] = {}
    for name, label in labels.items():
        image_key = aliases.get(name) or aliases.get(_LABEL_SUFFIX.sub("", name))
        if image_key is None:
            errors.append(f"{label}: {image_directory} has no image of this name.")
        elif matched.setdefault(image_key, label) != label:
            errors.append(f"{matched[image_key]} and {label.name} both label one image. Remove one.")
    return matched


def _check_unread_labels(directory: Path, root: Path, labels: set[Path], unlabeled_keys: set[str]) -> list[str]:
    """Report files under ``directory`` that are named after an unlabeled image, but are not among ``labels``."""
    if directory in labels or not unlabeled_keys:
        return []
    label_keys = {_get_case_key(label, root) for label in labels if label.parent == directory}
    errors = []
    for entry in list_visible_entries(directory):
        if entry.is_dir():
            errors += [] if entry.is_symlink() else _check_unread_labels(entry, root, labels, unlabeled_keys)
        elif _get_case_key(entry, root) in label_keys or entry in labels:
            continue
        elif _LABEL_SUFFIX.sub("", _get_case_key(entry.with_suffix(""), root)) in unlabeled_keys:
            errors.append(f"{entry}: is named after an image, but is not a label format. Convert it or remove it.")
    return errors
