"""The files that make up a data set, before any of them is opened."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, get_args

import numpy as np

from ...errors import InputError
from ...io import Scan, get_case_name, read_image, read_label, read_structures
from ...io.discover import get_format_suffix
from ..labels.decoding import convert_to_fov_mask, convert_to_indices, decode_label_map
from ..labels.drafts import get_record_path, restrict_draft
from ..labels.label import Label
from ..labels.named_masks import combine_masks, has_named_masks
from ..labels.regions import restrict_to_outlined
from ..labels.schema import LabelSchema
from ..labels.sparse_slices import EmptySlices, find_empty_slices
from .channels import have_same_names

SECTIONS = ("training", "validation", "test", "unlabeled", "source")


@dataclass(frozen=True)
class Case:
    """The paths of one image and its annotations.

    Attributes:
        image: one path, or one path per channel.
        label: the label map, DICOM SEG, RTSTRUCT or directory of masks, if the case has one.
        mask: the field-of-view mask, if the case has one.
        patient: the patient that a datalist or a public layout declares.
        name: the case name. The default is the image's file name without its suffix.
        channel_names: the channel names that the datalist declares, in the order of ``image``.
        is_independent: whether a public layout shows that a similar path does not indicate the same patient.
        labeled_classes: the names of the only regions that were outlined, or ``None`` for all.
        empty_slices: the meaning of a slice without an outline. If ``None``, sparse labels are refused.
        structures: if not empty, the names of the only masks that are read from a label with named masks.
    """

    image: tuple[Path, ...]
    label: Path | None = None
    mask: Path | None = None
    patient: str | None = None
    name: str = ""
    channel_names: tuple[str, ...] = ()
    is_independent: bool = False
    labeled_classes: tuple[str, ...] | None = None
    empty_slices: EmptySlices | None = None
    structures: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not self.name:
            name = get_case_name(self.image[0])
            object.__setattr__(self, "name", name.removesuffix("_0000") if len(self.image) > 1 else name)

    def read(self, warn: bool = True) -> tuple[Scan, np.ndarray | None]:
        """Return the image, and the boolean ``(k, j, i)`` field of view from ``mask`` if the case has one.

        ``channel_names`` replace the names in the file, unless the file has the same names and so knows their order.
        """
        scan = read_image(self.image, warn)
        if len(self.channel_names) == len(scan.data) and not have_same_names(self.channel_names, scan.channel_names):
            scan = replace(scan, channel_names=self.channel_names)
        return scan, None if self.mask is None else convert_to_fov_mask(read_label(self.mask, scan))

    def has_named_masks(self, scan: Scan, classes: LabelSchema) -> bool:
        """Return whether the label of the image ``scan`` is read as named masks instead of as a label map."""
        return self.label is not None and has_named_masks(self.label, scan, bool(self.structures or classes.regions))

    def read_label(self, scan: Scan, classes: LabelSchema, warn: bool = False) -> Label:
        """Return the label on the ``(k, j, i)`` grid of ``scan``. It is unknown outside the field of view.

        With ``warn``, the slices of a draft that are not used are logged.
        """
        assert self.label is not None
        is_draft = get_record_path(self.label).is_file()
        if self.has_named_masks(scan, classes):
            label = combine_masks(read_structures(self.label, scan), scan, classes, self.structures)
            is_drawn = label.get_foreground()
        else:
            stored = restrict_draft(read_label(self.label, scan), warn) if is_draft else read_label(self.label, scan)
            label_map = decode_label_map(stored, None if is_draft and not stored.is_color else classes.colours)
            label = Label(convert_to_indices(label_map, classes), legend=label_map.legend)
            is_drawn = label.values
        if self.empty_slices == "ignore" and not (scan.is_2d or is_draft):
            label = label.mark_unknown(find_empty_slices(label.get_foreground(), is_drawn, scan))
        if self.labeled_classes is not None:
            try:
                label = restrict_to_outlined(label, self.labeled_classes, classes, allow_unknown=bool(self.structures))
            except InputError as error:
                raise InputError(f"{self.label}: in 'labeled_classes': {error}") from error
        fov_mask = None if self.mask is None else convert_to_fov_mask(read_label(self.mask, scan))
        return label.apply_fov_mask(fov_mask).apply_fov_mask(scan.fov_mask)


@dataclass
class Cases:
    """A data set: its cases by section, and its metadata.

    Attributes:
        origin: the directory or datalist.
        classes: ``None`` if the classes must be inferred from the labels.
        channel_names: the channel names that the datalist declares, or empty.
        errors: the errors from listing the cases, which are reported together with those from reading them.
        label_options: the datalist's own arguments for :meth:`apply_label_options`, for cases that it does not list.
    """

    origin: Path
    training: list[Case] = field(default_factory=list)
    validation: list[Case] = field(default_factory=list)
    test: list[Case] = field(default_factory=list)
    unlabeled: list[Case] = field(default_factory=list)
    source: list[Case] = field(default_factory=list)
    classes: LabelSchema | None = None
    source_classes: LabelSchema | None = None
    modality: str | None = None
    channel_names: tuple[str, ...] = ()
    errors: list[str] = field(default_factory=list)
    label_options: dict[str, Any] = field(default_factory=dict)

    def __len__(self) -> int:
        return sum(len(getattr(self, section)) for section in SECTIONS)

    def add_case(self, section: str, case: Case) -> None:
        """Append ``case`` to ``section``, or to ``unlabeled`` if it has no label and is not a test case."""
        if self.channel_names and section != "source":
            case = replace(case, channel_names=self.channel_names)
        getattr(self, section if case.label or section == "test" else "unlabeled").append(case)

    def apply_label_options(
        self,
        empty_slices: str | None = None,
        structures: str | Sequence[str] | None = None,
        labeled_classes: Sequence[str] | None = None,
    ) -> "Cases":
        """Return a copy in which the options that are given replace those of the datalist.

        Args:
            empty_slices: ``ignore`` or ``background``, for a slice without an outline in any labeled case.
            structures: the names of the structures to use, as a sequence or separated by commas. The source set keeps
                its own.
            labeled_classes: the names of the only regions that were outlined in any labeled case.
        """
        result, names = replace(self), parse_names(structures, "structures")
        options: dict[str, Any] = {"empty_slices": parse_empty_slices(empty_slices)} if empty_slices else {}
        if labeled_classes is not None:
            options["labeled_classes"] = parse_names(labeled_classes, "labeled_classes")
        for section in SECTIONS:
            changes = options | ({"structures": names} if names and section != "source" else {})
            setattr(result, section, [replace(case, **changes) for case in getattr(self, section)])
        return result

    def select_classes(self) -> LabelSchema | None:
        """Return the declared classes, reduced to the structures that the cases select."""
        names = next((case.structures for case in self.training + self.validation + self.test), ())
        return self.classes and self.classes.select_regions(names)

    def describe_counts(self) -> str:
        """Return the number of cases in each section, such as ``3 training, 7 unlabeled``."""
        counts = {section: len(getattr(self, section)) for section in SECTIONS}
        return ", ".join(f"{count} {section}" for section, count in counts.items() if count) or "none"


def parse_empty_slices(value: object) -> EmptySlices | None:
    """Validate a value of ``empty_slices``."""
    for choice in get_args(EmptySlices):
        if str(value).strip().lower() == choice:
            return choice
    if value is not None:
        raise InputError(f"empty_slices must be 'ignore' or 'background', not {value!r}.")
    return None


def parse_names(value: object, key: str) -> tuple[str, ...]:
    """Return the names in ``value``, which is a list or a comma-separated string. ``key`` names it in errors."""
    names = (
        value
        if isinstance(value, list | tuple)
        else ()
        if value is None
        else value.split(",")
        if isinstance(value, str)
        else [value]
    )
    if not all(isinstance(name, str | int) and not isinstance(name, bool) for name in names):
        raise InputError(f"{key} must be a list of names, not {value!r}.")
    return tuple(text for name in names if (text := str(name).strip()))


def get_output_names(cases: Sequence[Case]) -> list[str]:
    """Return a unique output name for each case. Duplicates get their directory, then their format, then a number."""
    names = [case.name for case in cases]

    def find_duplicates() -> list[int]:
        counts = Counter(name.casefold() for name in names)
        return [index for index, name in enumerate(names) if counts[name.casefold()] > 1]

    if indices := find_duplicates():
        directories = [Path(os.path.abspath(cases[index].image[0])).parent for index in indices]
        common_directory = os.path.commonpath(directories)
        for index, directory in zip(indices, directories, strict=True):
            names[index] = (directory.relative_to(common_directory) / names[index]).as_posix()
    for index in find_duplicates():
        names[index] += get_format_suffix(cases[index].image[0]).replace(".", "_")
    while indices := find_duplicates():
        for number, index in enumerate(indices, 1):
            names[index] += f"_{number}"
    return names
