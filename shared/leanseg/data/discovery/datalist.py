"""Parse datalists: the Decathlon's ``dataset.json`` with additional keys, and nnU-Net's ``dataset.json``."""

import difflib
import json
import os
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...errors import InputError, logger, make_unknown_name_error
from ...io.discover import get_format_suffix
from ...limits import MAX_CASES, MAX_JSON_BYTES
from ..labels.schema import BACKGROUND, IGNORE, LabelSchema, normalize_name
from .cases import SECTIONS, Case, Cases, parse_empty_slices, parse_names

_KEY_ALIASES = {
    "train": "training",
    "val": "validation",
    "valid": "validation",
    "testing": "test",
    "unlabelled": "unlabeled",
    "colors": "colours",
    "labelled_classes": "labeled_classes",
    "patient_id": "patient",
    "subject": "patient",
    "subject_id": "patient",
}
_DATASET_KEYS = (
    *SECTIONS,
    "labels",
    "source_labels",
    "instances",
    "modality",
    "channel_names",
    "colours",
    "empty_slices",
    "structures",
    "labeled_classes",
)
_CASE_KEYS = ("image", "label", "mask", "patient", "labeled_classes", "empty_slices")
_LABEL_LIKE_KEY = re.compile(r"(\w+_)?(seg(mentation)?|annotation|contour|gt|truth|rtstruct)s?(_path|_file)?")


def read_json(path: Path) -> Any:
    """Parse a JSON file. A key with two different values is an error, because one value would be lost."""
    if path.stat().st_size > MAX_JSON_BYTES:
        raise InputError(f"{path}: exceeds the limit of {MAX_JSON_BYTES >> 20} MiB for a JSON file.")

    def build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        result: dict[str, Any] = {}
        for key, value in pairs:
            if result.setdefault(key, value) != value:
                raise ValueError(f"'{key}' is given twice")
        return result

    try:
        return json.loads(path.read_bytes(), object_pairs_hook=build_object)
    except (ValueError, RecursionError) as error:
        advice = " Write / or \\\\ in paths." if "escape" in str(error) else ""
        raise InputError(f"{path}: not valid JSON: {error}.{advice}") from error


def read_datalist(path: Path) -> Cases:
    """Return the cases and classes of the datalist file ``path``. Relative paths start at its directory."""
    return parse_datalist(read_json(path), path)


def read_channel_names(directory: Path) -> tuple[str, ...]:
    """Return the channel names in the ``dataset.json`` of ``directory``, or an empty tuple."""
    path = directory / "dataset.json"
    content = read_json(path) if path.is_file() else None
    if not isinstance(content, Mapping):
        return ()
    return _parse_modality({_normalize_key(key): value for key, value in content.items()})[1]


def parse_datalist(content: Any, path: Path) -> Cases:
    """Return the cases and classes of parsed JSON ``content``, as if it had been read from ``path``."""
    try:
        fields = _normalize_keys({"training": content} if isinstance(content, list) else content, _DATASET_KEYS)
        modality, channel_names = _parse_modality(fields)
        cases = Cases(path, modality=modality, channel_names=channel_names)
        defaults: dict[str, Any] = {key: fields[key] for key in ("empty_slices", "labeled_classes") if key in fields}
        parse_empty_slices(defaults.get("empty_slices"))
        for section in SECTIONS:
            entries = fields.get(section) or []
            if not isinstance(entries, list) or len(cases) + len(entries) > MAX_CASES:
                raise InputError(f"'{section}' must be a list, and there may be {MAX_CASES:,} cases in all.")
            for number, entry in enumerate(entries, 1):
                try:
                    cases.add_case(section, _parse_case(entry, section, path.parent, defaults))
                except InputError as error:
                    cases.errors.append(f"{path}: {section} case {number}: {error}")
        instances = _parse_instances(fields.get("instances", False))
        colors = _parse_colors(fields.get("colours") or {})
        table = fields.get("labels") or (
            {1: "object"} if instances else {code: f"class {code}" for code in colors.values() if code}
        )
        if table:
            cases.classes = _parse_labels(table, instances, colors)
        if fields.get("source_labels"):
            cases.source_classes = _parse_labels(fields["source_labels"], instances, {})
        cases = cases.apply_label_options(structures=fields.get("structures"))
        cases.label_options = defaults | {"structures": fields.get("structures")}
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    if labeled := [case for case in cases.unlabeled if case.label]:
        logger.warning(
            f"{path}: the labels of entries under 'unlabeled' are not used ({len(labeled)}, the first being "
            f"{labeled[0].label}). Move an entry to 'training' to use its label."
        )
        cases.unlabeled = [replace(case, label=None) for case in cases.unlabeled]
    return cases


def _normalize_key(key: str) -> str:
    name = key.strip().lower().replace(" ", "_").replace("-", "_")
    return _KEY_ALIASES.get(name, name)


def _normalize_keys(fields: Any, known_keys: Collection[str]) -> dict[str, Any]:
    """Return ``fields`` with keys in their documented spelling. Unknown keys are allowed unless they are typos."""
    if not isinstance(fields, Mapping):
        raise InputError(f"expected an object with keys such as {', '.join(list(known_keys)[:3])}.")
    result: dict[str, Any] = {}
    for key, value in fields.items():
        name = _normalize_key(key)
        is_unknown = name not in known_keys and not name.startswith("num")
        if is_unknown and difflib.get_close_matches(name, known_keys, 1, 0.8):
            raise make_unknown_name_error("key", key, known_keys)
        if result.setdefault(name, value) != value:
            raise InputError(f"'{name}' is given twice, once as '{key}'.")
    return result


def _parse_case(entry: Any, section: str, directory: Path, defaults: Mapping[str, Any]) -> Case:
    entry = {"image": entry} if isinstance(entry, str | list) else entry
    fields = {**defaults, **_normalize_keys(entry, _CASE_KEYS)}
    if not fields.get("image"):
        raise InputError("has no 'image'.")
    images = fields["image"] if isinstance(fields["image"], list) else [fields["image"]]
    label, mask = (_parse_path(fields[key], directory) if fields.get(key) else None for key in ("label", "mask"))
    if label is None and section != "unlabeled":
        for key, value in entry.items():
            if _may_be_label(_normalize_key(key), value, directory):
                raise InputError(f"has no 'label', but has the unknown key '{key}'. Rename it to 'label' or remove it.")
        if mask and section != "test" and "label" not in fields:
            raise InputError(
                "has no 'label', but has a 'mask', which means a field of view. Rename it to 'label', or move the case "
                "to 'unlabeled'."
            )
        if section in ("validation", "source"):
            raise InputError("has no 'label'.")
    patient = str(fields["patient"]).strip().casefold() if fields.get("patient") is not None else ""
    names = fields.get("labeled_classes")
    return Case(
        tuple(_parse_path(image, directory) for image in images),
        label,
        mask,
        patient or None,
        labeled_classes=None if names is None else parse_names(names, "labeled_classes"),
        empty_slices=parse_empty_slices(fields.get("empty_slices")),
    )


def _may_be_label(key: str, value: Any, directory: Path) -> bool:
    """Return whether ``key`` is unknown and its ``value`` may be the path of a label, or hold such paths."""
    if key in _CASE_KEYS or not value:
        return False
    if isinstance(value, Mapping | list):
        items = value.values() if isinstance(value, Mapping) else value
        return any(_may_be_label(key, item, directory) for item in items)
    if not isinstance(value, str):
        return False
    is_directory = "/" in value.replace("\\", "/") and os.path.isdir(directory / value.replace("\\", "/"))
    return bool(_LABEL_LIKE_KEY.fullmatch(key) or get_format_suffix(Path(value.strip())) or is_directory)


def _parse_path(text: Any, directory: Path) -> Path:
    if not isinstance(text, str):
        raise InputError(f"{text!r} is not a path.")
    if any(character < " " for character in text.strip()):
        raise InputError(f"the path {text!r} holds a control character. Write / or \\\\ in paths.")
    path = directory / os.path.expanduser(text.strip().replace("\\", "/"))
    return Path(os.path.realpath(path.parent)) / path.name


def _parse_labels(labels: Any, instances: bool, colors: Mapping[str, int]) -> LabelSchema:
    """Parse a mapping from code to name, nnU-Net's mapping from name to one or several codes, or a list of names."""
    if isinstance(labels, list):
        labels = dict(enumerate(labels))
    if not isinstance(labels, Mapping):
        raise InputError("'labels' must map codes to names.")
    has_regions = any(
        isinstance(value, list) and len(value) > 1 and normalize_name(str(key)) not in (BACKGROUND, IGNORE)
        for key, value in labels.items()
    )
    table: dict[int, str] = {}
    regions: dict[str, set[int]] = {}
    for key, value in labels.items():
        is_code_first = str(key).strip().isdecimal()
        name, codes = (value, [key]) if is_code_first else (key, value if isinstance(value, list) else [value])
        if not (
            codes and all(str(code).strip().isdecimal() for code in codes) and isinstance(name, str) and name.strip()
        ):
            raise InputError(
                f"in 'labels', {key!r}: {value!r} is not a name with a whole-number code or a list of them."
            )
        if normalize_name(name) in (BACKGROUND, IGNORE) or codes in ([0], ["0"]) or not has_regions:
            table |= dict.fromkeys(map(int, codes), name)
        else:
            regions.setdefault(" ".join(name.split()), set()).update(map(int, codes))
    if regions and instances:
        raise InputError("instance labels have one class, so 'labels' cannot declare regions.")
    return (
        LabelSchema.from_regions(regions, table, colors)
        if regions
        else LabelSchema.from_table(table, instances, colors)
    )


def _parse_colors(colors: Any) -> dict[str, int]:
    try:
        return {f"#{int(color.strip().lstrip('#'), 16):06x}": int(code) for color, code in colors.items()}
    except (ValueError, TypeError, AttributeError):
        raise InputError("'colours' must map colors such as #ff0000 to label codes.") from None


def _parse_instances(value: Any) -> bool:
    text = str(value).strip().lower()
    if text not in ("true", "1", "yes", "false", "0", "no", "none"):
        raise InputError(f"'instances' must be true or false, not {value!r}.")
    return text in ("true", "1", "yes")


def _parse_modality(fields: Mapping[str, Any]) -> tuple[str | None, tuple[str, ...]]:
    """Return the modality and, if there are several, the channel names. Either key can supply both."""
    modalities, names = (_parse_name_list(fields.get(key)) for key in ("modality", "channel_names"))
    modalities, names = modalities or names, names or modalities
    return (modalities[0] or None) if modalities else None, names if len(names) > 1 else ()


def _parse_name_list(value: Any) -> tuple[str, ...]:
    """Return names in channel order, given one name, a list, or a mapping between channel index and name."""
    if isinstance(value, Mapping):
        if all(isinstance(index, int) for index in value.values()):
            value = {index: name for name, index in value.items()}
        has_indices = all(str(key).strip().isdecimal() for key in value)
        value = [value[key] for key in (sorted(value, key=int) if has_indices else value)]
    return tuple(str(name or "").strip() for name in (value if isinstance(value, list) else [value] if value else []))
