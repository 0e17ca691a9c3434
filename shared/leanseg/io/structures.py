"""Read labels that consist of named, possibly overlapping masks."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache, partial, reduce
from pathlib import Path

import numpy as np

from ..errors import InputError
from .align import align_to_image
from .dicom import is_dicom
from .dicom.header import read_header, translate_errors
from .dicom.rtstruct_reader import list_rois
from .dicom.seg_reader import list_segments
from .discover import IMAGE_2D_SUFFIXES, get_case_name, get_format_suffix, list_dicom_files, list_non_dicom_scans
from .itk_formats import Segment, read_nrrd, read_segment_table
from .read import convert_read_errors, read_label
from .scan import Scan
from .signatures import detect_format

MaskReader = Callable[[], np.ndarray]
_LUMINANCE_WEIGHTS = (0.299, 0.587, 0.114)
_MIN_GRAY_LEVEL_COUNT = 9
_MIN_SATURATED_FRACTION = 0.9
_MIN_WHITE_LEVEL = 240
_MIN_WHITE_BORDER_FRACTION = 0.75
_MAX_GRAY_SPREAD = 32


class Structures(Mapping[str, np.ndarray]):
    """Maps each structure's name to its boolean ``(k, j, i)`` mask, which is decoded on every access.

    Access raises ``InputError`` if the mask is damaged or does not lie on the image.

    Attributes:
        path: the label's file or directory.
        label_values: the label value of each segment of a ``.seg.nrrd`` file, otherwise empty. Segments in different
            layers may share a value.
    """

    def __init__(
        self, path: Path, readers: Iterable[tuple[str, MaskReader]], label_values: Mapping[str, int] | None = None
    ) -> None:
        self.path, self.label_values = path, dict(label_values or {})
        self._readers: dict[str, list[MaskReader]] = {}
        for name, reader in readers:
            self._readers.setdefault(name, []).append(reader)

    def __getitem__(self, name: str) -> np.ndarray:
        readers = self._readers[name]
        with convert_read_errors(self.path):
            return reduce(np.logical_or, (read_mask() for read_mask in readers))

    def __contains__(self, name: object) -> bool:
        return name in self._readers

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)


def has_structures(path: Path, image: Scan | None = None) -> bool:
    """Return whether ``path`` is a DICOM SEG, an RTSTRUCT, a ``.seg.nrrd`` file or a directory of named masks.

    Args:
        path: a label file or directory. The result is false if it cannot be read, so that ``read_label`` reports it.
        image: the label's image. The 2D files of a directory are structures of a 2D image, and slices of a volume.
            Without ``image``, they are taken for slices if every file name has a number.
    """
    with suppress(InputError), convert_read_errors(path):
        if path.is_dir():
            return bool(_list_structure_files(path, image))
        if detect_format(path) == "nrrd":
            return bool(read_segment_table(path))
        return _is_dicom_label(path)
    return False


def read_structures(path: Path, image: Scan) -> Structures:
    """Read the structure names of a label for which :func:`has_structures` is true.

    Structures of one file that have the same name are united. An ROI without a closed contour is omitted, and an
    empty segment or mask file is kept.

    Args:
        path: the label file or directory.
        image: the image, on whose grid the masks are returned.

    Raises:
        InputError: if the label is damaged, belongs to another patient, or has one name in two files.
    """
    with convert_read_errors(path):
        if not path.is_dir():
            return _read_structure_file(path, image)
        parts = [_read_structure_file(file, image) for file in _list_structure_files(path, image)]
    sources: dict[str, Structures] = {}
    for part in parts:
        for name in part:
            if sources.setdefault(name, part) is not part:
                raise InputError(
                    f"{path}: {sources[name].path.name} and {part.path.name} both hold the structure '{name}'. "
                    "Remove one of them."
                )
    readers = [(name, partial(part.__getitem__, name)) for name, part in sources.items()]
    return Structures(path, readers, parts[0].label_values if len(parts) == 1 else None)


def _is_dicom_label(path: Path) -> bool:
    return is_dicom(path, require_preamble=bool(get_format_suffix(path))) and bool(read_header(path).label_type)


def _list_structure_files(directory: Path, image: Scan | None) -> list[Path]:
    """Return the label files of a directory, or an empty list for a DICOM series or a stack of slice masks."""
    dicom_labels = []
    for file in list_dicom_files(directory):
        header = read_header(file)
        if header.is_image:
            return []
        dicom_labels += [file] * bool(header.label_type)
    files = [file for file in list_non_dicom_scans(directory) if not (image and file.resolve() == image.path.resolve())]
    volumes = dicom_labels + [file for file in files if get_format_suffix(file) not in IMAGE_2D_SUFFIXES]
    if image is None:
        are_slices = len(files) > 1 and all(re.search(r"\d", get_case_name(file)) for file in files)
    else:
        are_slices = image.shape[0] > 1
    if volumes and not (image and image.is_2d):
        return volumes  # 2D images beside them are previews
    return [] if are_slices else dicom_labels + files


def _read_structure_file(path: Path, image: Scan) -> Structures:
    with convert_read_errors(path):
        if detect_format(path) == "nrrd" and (segments := read_segment_table(path)):
            return _read_slicer_segments(path, segments, image)
        if _is_dicom_label(path):
            header = read_header(path)
            with translate_errors(path):
                list_readers = list_segments if header.label_type == "DICOM SEG" else list_rois
                return Structures(path, list_readers(header, image))
    return Structures(path, [(get_case_name(path), partial(_read_binary_mask, path, image))])


def _read_slicer_segments(path: Path, segments: list[Segment], image: Scan) -> Structures:
    @cache
    def read_layers() -> np.ndarray | None:
        layers = read_nrrd(path, keep_layers=True)
        is_placeholder = layers.shape == (1, 1, 1) and not layers.data.any()  # Slicer's file if all segments are empty
        return None if is_placeholder else align_to_image(layers, image)

    def read_mask(segment: Segment) -> np.ndarray:
        layers = read_layers()
        return np.zeros(image.shape, bool) if layers is None else layers[segment.layer] == segment.label_value

    readers = [(segment.name, partial(read_mask, segment)) for segment in segments]
    return Structures(path, readers, {segment.name: segment.label_value for segment in segments})


def _has_white_background(label: Scan) -> bool:
    """Return whether a 2D mask is drawn on white, in a color or with white as palette index 0.

    Raises:
        InputError: if the mask is black on white, so that either color may be the structure.
    """
    if not label.is_2d or label.data.dtype != np.uint8 or get_case_name(label.path).lower() == "background":
        return False
    pixels = label.data[:, 0]
    is_white = pixels.min(0) >= _MIN_WHITE_LEVEL
    border = np.concatenate([is_white[0], is_white[-1], is_white[:, 0], is_white[:, -1]])
    if border.mean() < _MIN_WHITE_BORDER_FRACTION or is_white.mean() < 0.5:
        return False
    is_indexed = label.palette_indices is not None and not label.palette_indices[0][is_white].any()
    if is_indexed or np.ptp(pixels, axis=0).max() > _MAX_GRAY_SPREAD:
        return True
    raise InputError(
        f"{label.path}: the mask is white along its border, so the structure may be the black or the white part. If it "
        "is the black part, invert the mask. Otherwise save it with the values 0 and 1."
    )


def _read_binary_mask(path: Path, image: Scan) -> np.ndarray:
    """Read a file with one nonzero value, or threshold a probability map or a blurred 8-bit mask at one half."""
    label = read_label(path, image)
    data = 255 - label.data if _has_white_background(label) else label.data
    array = data[0]
    if len(data) > 1:  # Luminance keeps different colors distinct.
        luminance = np.tensordot(_LUMINANCE_WEIGHTS, data, 1)
        array = np.rint(luminance * (255 / (luminance.max() or 1))).astype(np.uint8)
    mask = array != 0
    values = array[mask]
    if not values.size or values.min() == values.max() > 0:
        return mask
    maximum = values.max()
    if array.dtype.kind == "f" and -0.01 < values.min() < maximum < 1.01:
        return array >= 0.5
    level_count = len(np.unique(values))
    is_saturated = (array < maximum / 4) | (array > maximum * 0.75)
    if 200 <= maximum <= 255 and level_count >= _MIN_GRAY_LEVEL_COUNT and is_saturated.mean() > _MIN_SATURATED_FRACTION:
        return array > maximum / 2
    raise InputError(
        f"{path}: the mask of one structure needs 0 and one positive value, but has {level_count} nonzero values from "
        f"{values.min():g} to {maximum:g}. Move it out of the directory, or give the file itself as the label."
    )
