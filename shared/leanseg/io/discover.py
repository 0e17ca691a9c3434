"""Find the scans in a directory tree, and derive their case names."""

import os
import re
import zipfile
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ..errors import InputError, logger
from ..limits import MAX_CASES
from .dicom import SERIES_PREFIX
from .dicom.geometry import is_single_plane, is_slice_image
from .dicom.header import DICOM_SUFFIXES, SIGNATURE_END, Header, is_dicom, read_header
from .signatures import detect_format

NIFTI_SUFFIXES = (".nii.gz", ".nii", ".hdr", ".hdr.gz", ".img", ".img.gz")
ITK_SUFFIXES = (".seg.nrrd", ".nrrd", ".nhdr", ".mha", ".mhd")
IMAGE_2D_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".gif", ".webp"),
    *(".ppm", ".pgm", ".ppm.gz", ".pgm.gz"),
)
_NON_DICOM_SUFFIXES = (*NIFTI_SUFFIXES, *ITK_SUFFIXES, *IMAGE_2D_SUFFIXES)
_READABLE_SUFFIXES = (*_NON_DICOM_SUFFIXES, *DICOM_SUFFIXES)
_ARRAY_SUFFIXES = (".npy", ".npz", ".h5", ".hdf5", ".hdf", ".mat", ".b2nd")
_TEXT_SUFFIXES = (".txt", ".csv", ".tsv", ".md", ".log")
# Scan formats without a reader. Such files are listed as scans, so that reading them reports them.
_UNSUPPORTED_SUFFIXES = (
    *(".mgz", ".mgh", ".mnc", ".mnc2", ".par", ".rec", ".head", ".brik", ".mif", ".gipl", ".vtk", ".vti", ".ecat"),
    *(".mrc", ".aim", ".isq", ".vff", ".mrb", ".raw", ".zraw", ".e2e", ".fda", ".vol", ".oct"),
    *(".svs", ".ndpi", ".mrxs", ".scn", ".vsi", ".bif", ".isyntax", ".qptiff", ".btf"),
    *(".czi", ".nd2", ".lsm", ".lif", ".oib", ".oir", ".ims", ".zvi", ".dm3", ".dm4", ".pic"),
    *(".jp2", ".j2k", ".jpx", ".jxl", ".jls", ".heic", ".heif", ".avif", ".dng", ".cr2", ".nef", ".psd", ".exr"),
    *(".tga", ".pcx", ".avi", ".mp4", ".mov", ".mkv", ".mpg", ".mpeg", ".wmv", ".webm"),
    *_ARRAY_SUFFIXES,
)
_SCAN_SUFFIX = re.compile(
    rf"({'|'.join(map(re.escape, _READABLE_SUFFIXES + _UNSUPPORTED_SUFFIXES))})(\.(zip|gz|bz2|xz|zst|7z|rar))?$",
    re.IGNORECASE,
)
# The header suffixes for each suffix of a data file. A data file with a header is not a scan of its own.
_HEADER_SUFFIXES = {
    ".img": (".hdr",),
    ".rec": (".par",),
    ".brik": (".head",),
    **dict.fromkeys(_ARRAY_SUFFIXES, _READABLE_SUFFIXES),  # a cached copy, annotations, or the affine of an SPM volume
}
_DETACHED_DATA_SUFFIXES = (".raw", ".zraw", ".img")  # a .mhd or .nhdr header can refer to any file name
_PLANE_KEYWORDS = ("ImageOrientationPatient", "ImagePositionPatient")
_SYSTEM_NAMES = ("__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin")


def get_format_suffix(path: Path) -> str:
    """Return the complete suffix of a readable format in lower case, or an empty string."""
    name = path.name.lower()
    return next((suffix for suffix in _READABLE_SUFFIXES if name.endswith(suffix)), "")


def get_case_name(path: Path) -> str:
    """Return the name of a scan without its format suffix. Other dots are kept."""
    if path.name.startswith(SERIES_PREFIX):
        return f"{path.parent.name}_{path.name.replace('=', '')}"
    return _split_scan_suffix(path)[0]


def has_unsupported_format(scan: Path) -> bool:
    """Return whether a result of :func:`find_scans` is a file in a format that has no reader."""
    if _split_scan_suffix(scan)[1] not in _UNSUPPORTED_SUFFIXES and scan.suffix.lower() != ".zip":
        return False
    with suppress(OSError, EOFError):
        return scan.is_file() and detect_format(scan) is None and not is_dicom(scan, require_preamble=True)
    return False


def get_natural_sort_key(path: Path) -> list[tuple[int, str]]:
    """Return a sort key by which ``scan2`` comes before ``scan10``."""
    return [(int(part), "") if part.isdecimal() else (-1, part) for part in re.split(r"(\d+)", path.as_posix())]


def list_visible_entries(directory: Path) -> list[Path]:
    """Return the entries of a directory in natural order, without hidden and operating system files."""
    entries = [
        path for path in directory.iterdir() if not path.name.startswith(".") and path.name.lower() not in _SYSTEM_NAMES
    ]
    return sorted(entries, key=get_natural_sort_key)


def list_dicom_files(directory: Path) -> list[Path]:
    """Return the DICOM files directly in a directory, including those that are truncated or cannot be opened."""
    return _filter_dicom_files([path for path in list_visible_entries(directory) if os.path.isfile(path)])


def list_non_dicom_scans(directory: Path) -> list[Path]:
    """Return the scan files directly in a directory that are not DICOM, in natural order."""
    files = {path for path in list_visible_entries(directory) if not os.path.isdir(path)}
    return sorted(_filter_scan_files(files - set(list_dicom_files(directory))), key=get_natural_sort_key)


def find_scans(root: Path) -> list[Path]:
    """Return every scan under ``root`` in natural order.

    A DICOM series is listed as its directory, and a header with a data file as the header. Damaged files, scans in
    unsupported formats and unreadable directories are included, so that reading them raises an ``InputError``.
    """
    scans: list[Path] = []
    for directory, files in walk_directories(root):
        if files is None:
            scans.append(directory)
            continue
        dicom_files = _filter_dicom_files([file for file in files if os.path.isfile(file)])
        scans += _list_dicom_scans(directory, dicom_files) + _filter_scan_files(set(files) - set(dicom_files))
        if len(scans) > 4 * MAX_CASES:
            raise InputError(f"{root}: holds more files than the limit of {MAX_CASES:,} cases allows.")
    return sorted(scans, key=get_natural_sort_key)


def walk_directories(root: Path) -> Iterator[tuple[Path, list[Path] | None]]:
    """Yield each directory once, following symbolic links, with its files, or ``None`` if it cannot be listed."""
    pending, visited = [root], set()
    while pending:
        directory = pending.pop()
        if (real_path := os.path.realpath(directory)) in visited:
            continue
        visited.add(real_path)
        try:
            is_directory = {entry: os.path.isdir(entry) for entry in list_visible_entries(directory)}
        except PermissionError:
            if directory == root:
                raise
            yield directory, None
            continue
        pending += [entry for entry in reversed(is_directory) if is_directory[entry]]
        yield directory, [entry for entry in is_directory if not is_directory[entry]]


def _split_scan_suffix(path: Path) -> tuple[str, str]:
    """Return the case name, and the lower-case format suffix without a compression suffix (empty if unknown)."""
    match = _SCAN_SUFFIX.search(path.name)
    return (path.name[: match.start()], match[1].lower().removesuffix(".gz")) if match else (path.name, "")


def _filter_dicom_files(files: list[Path]) -> list[Path]:
    dicom_files, unidentified_files = set(), set()
    for file in files:
        with suppress(OSError):
            if is_dicom(file, require_preamble=bool(_SCAN_SUFFIX.search(file.name))):
                dicom_files.add(file)
            if file.stat().st_size >= SIGNATURE_END:
                continue
        # A numbered file among slices that is unreadable or too short for a signature is a failed copy.
        if file.name[-1].isdigit() and not _SCAN_SUFFIX.search(file.name):
            unidentified_files.add(file)
    patterns = set(map(_get_name_pattern, dicom_files)) if unidentified_files else set()
    dicom_files |= {file for file in unidentified_files if _get_name_pattern(file) in patterns}
    return [file for file in files if file in dicom_files]


def _get_name_pattern(path: Path) -> str:
    """Return the file name without its numbers, UIDs and hexadecimal digits, which the slices of a series share."""
    return re.sub(r"[\da-f.-]+", "", path.name.lower().removesuffix(get_format_suffix(path)))


def _list_dicom_scans(directory: Path, files: list[Path]) -> list[Path]:
    """Return ``directory`` if it has slices, and each 2D image that is not part of their series."""
    slice_series, images_2d, damaged_files = set(), {}, []
    projections: list[Header] = []
    for file in files:
        try:
            header = read_header(file)
            if header.is_image and header.is_projection and is_slice_image(header) and is_single_plane(header):
                projections.append(header)
            elif header.is_image and is_slice_image(header):
                slice_series.add((header.series_key, header.modality))
            elif header.is_image:
                images_2d[file] = (header.series_key, header.modality)
        except InputError:
            damaged_files.append(file)
    # A radiograph may have a position. Parallel images at several positions of one series are reconstructed slices.
    planes = {(header.series_key, *map(header.get_text, _PLANE_KEYWORDS)) for header in projections}
    position_counts = Counter(plane[:-1] for plane in planes)
    for header in projections:
        images_2d[header.path] = (header.series_key, header.modality)
        if position_counts[header.series_key, header.get_text(_PLANE_KEYWORDS[0])] > 1:
            slice_series.add(images_2d[header.path])
    scans = [file for file, series in images_2d.items() if series not in slice_series]
    return scans + ([directory] if slice_series else damaged_files)  # reading a series reports its damaged files


def _filter_scan_files(files: set[Path]) -> list[Path]:
    """Return the non-DICOM files of one directory that are scans, by their suffix or else by their content."""
    names = {file: _split_scan_suffix(file) for file in files}
    existing_names = set(names.values())
    has_detached_header = any(suffix in (".mhd", ".nhdr") for _, suffix in existing_names)
    scans = []
    for file, (case_name, suffix) in names.items():
        is_data_file = (has_detached_header and suffix in _DETACHED_DATA_SUFFIXES) or any(
            (case_name, header_suffix) in existing_names for header_suffix in _HEADER_SUFFIXES.get(suffix, ())
        )
        if not is_data_file and (suffix or _has_scan_content(file)):
            scans.append(file)
        elif suffix in _ARRAY_SUFFIXES:
            logger.info(f"Skipped {file}: it is an array file beside a scan of the same name.")
    return scans


def _has_scan_content(path: Path) -> bool:
    """Return whether a file has the signature of a readable format, or is a zip archive of volumes or DICOM files."""
    with suppress(Exception):  # a file that has no scan suffix and cannot be parsed is not a scan
        if path.suffix.lower() == ".zip" and path.is_file():
            with zipfile.ZipFile(path) as archive:
                suffixes = (*NIFTI_SUFFIXES, *ITK_SUFFIXES, *DICOM_SUFFIXES, "dicomdir")
                return any(name.lower().endswith(suffixes) for name in archive.namelist())
        return path.suffix.lower() not in _TEXT_SUFFIXES and path.is_file() and detect_format(path) is not None
    return False
