"""Infer the label schema of a dataset that does not declare one."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from ...errors import InputError
from ...io import read_label
from ...limits import MAX_CLASSES
from ...parallel import map_collecting_errors
from ..discovery.cases import Case
from ..labels.decoding import decode_label_map, make_background_error, make_void_error
from ..labels.label_map import WHITE_VALUES, find_border_mode
from ..labels.schema import LabelSchema, normalize_name
from .region_inference import collect_mask_stats, create_schema, infer_regions

_MAX_2D_CLASSES = 32


@dataclass(frozen=True)
class _LabelContents:
    """The result of reading one label.

    Attributes:
        codes: the nonzero codes.
        palette_codes: the nonzero palette indices, if a gray palette has a white background at index 0.
        names: the file's own name for each code.
        background_error: the message to report if code 0 is absent from this label and from all others.
    """

    codes: set[int]
    palette_codes: set[int] | None
    names: dict[int, str]
    background_error: str | None


def infer_classes(
    cases: Sequence[Case], instances: bool, errors: list[str], declared: LabelSchema | None = None
) -> LabelSchema | None:
    """Return a schema with one class for each code or structure in the labels, or ``None`` if there is no valid one.

    Args:
        cases: cases with labels. Named segments keep their names.
        instances: the labels hold one id per object.
        errors: a list that receives the message for each label that cannot be used.
        declared: the datalist's schema. Only the nesting of named masks is then inferred.
    """
    error_count, selected = len(errors), cases[0].structures if cases else ()
    mask_stats = collect_mask_stats(cases, declared, errors)
    if declared:
        return infer_regions(mask_stats, declared) if mask_stats else declared
    if not mask_stats:
        classes = _infer_from_label_maps(cases, instances, errors) if len(errors) == error_count else None
        return classes and classes.select_regions(selected)
    classes = create_schema(mask_stats, selected)
    paths = {stats.path for stats in mask_stats}
    if len(errors) == error_count and (others := [case for case in cases if case.label not in paths]):
        labels = map_collecting_errors(partial(_read_label_contents, instances=instances), others, errors)
        codes = set().union(*(label.codes for label in labels))
        if codes and not instances and (len(classes) > 2 or len(codes) > 1):
            raise InputError(
                f"{others[0].label}: is a label map, whereas {mask_stats[0].path} has named structures. Declare which "
                "code is which structure under 'labels' in dataset.json."
            )
        classes = LabelSchema.from_table({min(codes): classes.names[1]}) if codes else classes
    return LabelSchema.from_table({1: "object"}, instances=True) if instances else infer_regions(mask_stats, classes)


def _infer_from_label_maps(cases: Sequence[Case], instances: bool, errors: list[str]) -> LabelSchema | None:
    labels = map_collecting_errors(partial(_read_label_contents, instances=instances), cases, errors)
    if not labels:
        return None
    if all(label.background_error for label in labels) and not instances:
        errors.append(str(labels[0].background_error))
        return None

    names: dict[int, str] = {}
    for code, name in (segment for label in labels for segment in label.names.items()):
        if normalize_name(name) not in map(normalize_name, names.values()):
            names[max(names) + 1 if code in names else code] = name
    use_palette = all(label.palette_codes is not None or not label.codes & WHITE_VALUES for label in labels)
    code_sets = [
        label.palette_codes if use_palette and label.palette_codes is not None else label.codes
        for label in labels
        if not label.names
    ]
    codes = set().union(*code_sets) - set(names)
    if not (codes or names):
        errors.append(f"{cases[0].label}: this label is empty, and so are all the others.")
        return None
    if instances:
        return LabelSchema.from_table({1: "object"}, instances=True)
    if len(codes) > 1 and codes <= {1, *WHITE_VALUES} and all(len(code_set) <= 1 for code_set in code_sets):
        codes = {1 if 1 in codes else 255}  # different encodings of one foreground class
    try:
        if names:
            return LabelSchema.from_table(names | {code: f"class {code}" for code in codes})
        return LabelSchema.from_codes(codes)
    except InputError as error:
        raise InputError(f"{cases[0].label} and the other labels: {error}") from error


def _read_label_contents(case: Case, instances: bool) -> _LabelContents:
    assert case.label is not None
    scan, _ = case.read(warn=False)
    label_map = decode_label_map(read_label(case.label, scan))
    if label_map.has_stray_values:
        codes = {label_map.values[-1]}
    else:
        codes = {255} if label_map.is_noisy_binary else set(label_map.values) - {0}
    has_background = label_map.values[0] == 0 or label_map.is_noisy_binary or label_map.indexed is not None

    if not instances:
        if label_map.has_void_code and not (label_map.names or label_map.indexed):
            raise make_void_error(label_map)
        if len(codes) > (_MAX_2D_CLASSES if scan.is_2d else MAX_CLASSES):
            raise InputError(
                f"{case.label}: holds {len(codes)} different values. If they are classes or objects, declare them in "
                "a datalist with 'labels' or 'instances'; otherwise save the mask without smoothing or compression."
            )
        # A 2D tile may contain no background, but a volume with one code on its whole border does.
        if not (has_background or scan.is_2d) and find_border_mode(label_map.array)[1] > 0.95:
            raise make_background_error(label_map)
    return _LabelContents(
        codes,
        None if label_map.indexed is None else set(label_map.indexed.values) - {0},
        label_map.names,
        None if has_background or label_map.names else str(make_background_error(label_map)),
    )
