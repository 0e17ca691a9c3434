"""Recognize DICOM files and read their tags, including malformed values that have only one interpretation."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import InputError

DICOM_SUFFIXES = (".dcm", ".dicom", ".ima")
SIGNATURE_END = 132

# The first element of a file without a preamble: a tag in group 2 or 8, then a VR or a short length.
_FIRST_ELEMENT = re.compile(
    rb"[\x02\x08]\x00[\x00-\x20]\x00(?:UL|OB|UI|CS|DA|[\x02-\x7f]\x00{3})|\x00\x08\x00.(?:UL|CS)"
)
_STORAGE_CLASS_ROOT = "1.2.840.10008.5.1.4.1.1."
_LABEL_TYPES = {"66.4": "SEG", "66.7": "SEG", "481.3": "RTSTRUCT"}
# The functional group in which an enhanced multi-frame object stores each attribute.
_FUNCTIONAL_GROUPS = {
    "ImagePositionPatient": "PlanePositionSequence",
    "ImageOrientationPatient": "PlaneOrientationSequence",
    **dict.fromkeys(("PixelSpacing", "SliceThickness", "SpacingBetweenSlices"), "PixelMeasuresSequence"),
    **dict.fromkeys(("RescaleSlope", "RescaleIntercept", "ModalityLUTSequence"), "PixelValueTransformationSequence"),
}


def is_dicom(path: Path, require_preamble: bool = False) -> bool:
    """Return whether a file has a DICOM suffix or the DICOM signature.

    Args:
        path: the file.
        require_preamble: if false, also accept a file that starts directly with a DICOM element. Raw voxel data
            can resemble one.
    """
    if path.suffix.lower() in DICOM_SUFFIXES:
        return True
    with path.open("rb") as stream:
        prefix = stream.read(SIGNATURE_END)
    return prefix[128:] == b"DICM" or bool(not require_preamble and _FIRST_ELEMENT.match(prefix))


@contextmanager
def translate_errors(path: Path) -> Iterator[None]:
    """Convert the exceptions that pydicom raises for a damaged file, often lazily, to an ``InputError``."""
    try:
        yield
    except (InputError, ImportError, MemoryError):
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.strerror:
            raise InputError(f"{path}: cannot be read ({error.strerror}).") from error
        raise InputError(f"{path}: damaged DICOM file ({error}). Export it again.") from error


@dataclass(eq=False)
class Header:
    """The tags of one DICOM file.

    Attributes:
        path: the file.
        dataset: its ``pydicom.Dataset``, without pixel data.
    """

    path: Path
    dataset: Any

    @cached_property
    def sop_class_uid(self) -> str:
        return self.get_text("SOPClassUID") or get_raw_text(self.dataset.file_meta, "MediaStorageSOPClassUID")

    @cached_property
    def modality(self) -> str:
        """The ``Modality`` code. If an anonymizer removed it, CT is still recognized by its SOP class."""
        is_ct = self.sop_class_uid.removeprefix(_STORAGE_CLASS_ROOT) in ("2", "2.1", "2.2")
        return self.get_text("Modality").upper() or ("CT" if is_ct else "")

    @cached_property
    def image_type(self) -> list[str]:
        return re.findall(r"\w+", self.get_text("ImageType").upper())

    @cached_property
    def series_key(self) -> str:
        """The value that the files of one series share."""
        return self.get_text("SeriesInstanceUID") or self.get_text("SeriesNumber")

    @cached_property
    def frame_count(self) -> int:
        return int(self.get_number("NumberOfFrames") or 1)

    @property
    def label_type(self) -> str | None:
        """``"DICOM SEG"`` or ``"DICOM RTSTRUCT"`` for these objects, otherwise ``None``."""
        name = _LABEL_TYPES.get(self.sop_class_uid.removeprefix(_STORAGE_CLASS_ROOT))
        if name is None and not self.sop_class_uid.startswith(_STORAGE_CLASS_ROOT):
            name = self.modality if self.modality in _LABEL_TYPES.values() else None
        return f"DICOM {name}" if name else None

    @property
    def is_projection(self) -> bool:
        """Whether the SOP class is that of a radiograph, mammogram, angiogram or fluoroscopy image."""
        return bool(re.fullmatch(r"1(\.[123](\.1)?)?|12\.[12]", self.sop_class_uid.removeprefix(_STORAGE_CLASS_ROOT)))

    @property
    def has_pixels(self) -> bool:
        return "Rows" in self.dataset and "Columns" in self.dataset

    @property
    def is_image(self) -> bool:
        """Whether the object is an image, unlike a report, plan, segmentation, dose grid or spectrum."""
        is_dose_or_spectrum = self.sop_class_uid.removeprefix(_STORAGE_CLASS_ROOT) in ("481.2", "4.2")
        return self.has_pixels and not is_dose_or_spectrum and self.label_type is None

    def get_text(self, keyword: str) -> str:
        """Return an ASCII tag, such as a UID or code, without validation; an empty string if it is absent."""
        return get_raw_text(self.dataset, keyword)

    def get_decoded_text(self, keyword: str) -> str:
        """Return a free-text tag, decoded with the file's character set; an empty string if it is absent."""
        with translate_errors(self.path):
            return _join_values(self.dataset.get(keyword))

    def find_dataset(self, keyword: str, frame_index: int = 0) -> Any:
        """Return the dataset or sequence item whose value of ``keyword`` applies to a frame, or ``None``.

        The search order is per-frame functional groups, shared functional groups, the top level, and the detector
        sequence of nuclear medicine objects.
        """
        candidates = []
        with translate_errors(self.path):
            if group := _FUNCTIONAL_GROUPS.get(keyword):
                for scope, index in (("PerFrame", frame_index), ("Shared", 0)):
                    for item in _get_items(self.dataset, f"{scope}FunctionalGroupsSequence", index):
                        candidates += _get_items(item, group)
                        candidates += _get_items(item, f"Unassigned{scope}ConvertedAttributesSequence")
            candidates += [self.dataset, *_get_items(self.dataset, "DetectorInformationSequence")]
            has_value = _get_items if keyword.endswith("Sequence") else get_raw_text
            return next((candidate for candidate in candidates if has_value(candidate, keyword)), None)

    def get_numbers(self, keyword: str, count: int, frame_index: int = 0) -> np.ndarray | None:
        """Return the ``(count,)`` values of a decimal or integer string tag, or ``None`` if it is absent or empty.

        Raises:
            InputError: if the value is not ``count`` finite numbers.
        """
        dataset = self.find_dataset(keyword, frame_index)
        if dataset is None:
            return None
        text = get_raw_text(dataset, keyword)
        numbers = parse_numbers(text, count)
        # The comma in an intercept of "-1,024" may be a thousands separator.
        if numbers is None or (keyword == "RescaleIntercept" and re.fullmatch(r"-?[1-9]\d?,\d{3}", text)):
            raise InputError(
                f"{self.path}: {keyword} is {text[:80]!r}, but must be {count} number(s) with a decimal point. "
                "Correct the tag or export the file again."
            )
        return numbers

    def get_number(self, keyword: str, frame_index: int = 0) -> float | None:
        """Return the value of a single-valued numeric tag, or ``None`` if it is absent or empty."""
        numbers = self.get_numbers(keyword, 1, frame_index)
        return None if numbers is None else float(numbers[0])


def read_header(path: Path) -> Header:
    """Read the tags of any DICOM object.

    Raises:
        InputError: if the file cannot be parsed, or should hold an image and has none.
    """
    import pydicom

    with translate_errors(path):
        header = Header(path, pydicom.dcmread(path, stop_before_pixels=True, force=True))
        if not header.has_pixels and header.label_type is None:
            class_name = pydicom.uid.UID_dictionary.get(header.sop_class_uid, [""])[0]
            is_truncated_uid = not class_name and "1.2.840.10008.".startswith(header.sop_class_uid[:14])
            if "Image Storage" in class_name or is_truncated_uid:
                raise InputError(f"{path}: damaged DICOM file: it holds no image. Export it again.")
        return header


def parse_numbers(text: str, count: int) -> np.ndarray | None:
    """Parse ``count`` finite numbers, allowing decimal commas and nonstandard separators; ``None`` on failure."""
    tokens = re.findall(r"[^\\/;\s\x00]+", text)
    if len(tokens) != count and ("." in text or count > 2):  # the commas separate values
        tokens = re.findall(r"[^\\/;,\s\x00]+", text) if "\\" not in text else tokens
    try:
        numbers = np.array([float(token.replace(",", ".")) for token in tokens])
    except ValueError:
        return None
    return numbers if len(numbers) == count and np.isfinite(numbers).all() else None


def _get_items(dataset: Any, keyword: str, index: int = 0) -> list[Any]:
    """Return a list with the item ``index`` of a sequence, or an empty list if there is no such item."""
    sequence = (dataset.get(keyword) if keyword in dataset else None) or ()
    return [sequence[index]] if index < len(sequence) else []


def get_raw_text(dataset: Any, keyword: str) -> str:
    """Return a string element without pydicom's conversion, which raises or warns for malformed values."""
    return _join_values(dataset.get_item(keyword).value) if keyword in dataset else ""


def _join_values(value: Any) -> str:
    from pydicom.multival import MultiValue

    if isinstance(value, bytes):
        value = value.decode("latin-1")
    values = value if isinstance(value, MultiValue | list) else [] if value is None else [value]
    return "\\".join(map(str, values)).strip("\\ \0")
