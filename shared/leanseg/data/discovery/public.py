"""Recognize the public data sets that :mod:`.layouts` describes."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from ...errors import InputError, logger
from ...io import get_case_name
from ..labels.schema import LabelSchema
from .cases import Case, Cases
from .layouts import LAYOUTS, Layout


def read_public_datasets(root: Path, scans: list[Path]) -> Cases:
    """Return the cases of every public data set among ``scans``. Data sets in one ``root`` must have equal classes."""
    prefix = "/".join(root.resolve().parts[-3:])  # root may be a subdirectory of the layout
    texts = {scan.parent: f"{prefix}/{scan.parent.relative_to(root).as_posix()}" for scan in scans if scan != root}
    texts |= {scan: f"{prefix}/{(scan.relative_to(root).parent / get_case_name(scan)).as_posix()}" for scan in scans}
    cases = Cases(root)
    layouts = [layout for layout in LAYOUTS if _add_layout_cases(cases, layout, scans, texts)]
    names = ", ".join(layout.name for layout in layouts)
    if any(layout.classes != layouts[0].classes for layout in layouts):
        raise InputError(f"{root}: holds data sets with different classes ({names}). Give the directory of one.")
    if layouts:
        logger.info(f"{root} has file names of {names}.")
        cases.classes = LabelSchema.from_table(layouts[0].classes, layouts[0].instances)
        cases.modality = layouts[0].modality
    return cases


def _add_layout_cases(cases: Cases, layout: Layout, scans: list[Path], texts: dict[Path, str]) -> bool:
    """Add the cases of ``layout`` and return whether there are any. Patterns are matched against ``texts``."""

    def match_paths(pattern: str | None, paths: Iterable[Path]) -> dict[Path, re.Match[str]]:
        compiled = re.compile(f"/(?:{pattern})$", re.IGNORECASE)
        return {path: match for path in paths if pattern and (match := compiled.search(texts[path]))}

    label_paths = match_paths(layout.label, texts)
    labels = {match["id"].lower(): path for path, match in label_paths.items()}
    masks = {match["id"].lower(): path for path, match in match_paths(layout.mask, scans).items()}
    images = match_paths(layout.image, [scan for scan in scans if scan not in label_paths])
    keys = {match["id"].lower() for match in images.values()}
    if not keys & set(labels):
        return False
    for path, match in label_paths.items():
        if match["id"].lower() not in keys:
            cases.errors.append(f"{path}: found no image for this label.")
        elif (other := labels[match["id"].lower()]) != path:
            cases.errors.append(f"{path} and {other} both label one image. Remove one.")

    channels: dict[object, list[Path]] = defaultdict(list)
    for path, match in images.items():
        channels[match["id"] if "channel" in match.groupdict() else path].append(path)
    patterns = {"test": layout.test, "validation": layout.validation}
    for paths in channels.values():
        match, text = images[paths[0]], texts[paths[0]]
        section = next((name for name, pattern in patterns.items() if pattern and re.search(pattern, text)), "training")
        name = match[0][1:].replace("/", "_") if paths[0].is_dir() else match["id"] if len(paths) > 1 else ""
        key, patient = match["id"].lower(), match.groupdict().get("patient")
        case = Case(tuple(paths), labels.get(key), masks.get(key), patient, name, layout.channels, is_independent=True)
        cases.add_case(section, case)
    return True
