"""Convert cases to the content of a datalist."""

import os
from pathlib import Path
from typing import Any

from ..labels.schema import BACKGROUND, IGNORE, LabelSchema
from .cases import SECTIONS, Case, Cases


def format_datalist(cases: Cases, directory: Path) -> dict[str, Any]:
    """Return JSON content from which ``parse_datalist`` reads ``cases``, with paths relative to ``directory``."""
    classes = cases.classes
    content = {
        "modality": cases.modality,
        "channel_names": cases.channel_names,
        "labels": classes and _format_labels(classes),
        "instances": classes and classes.instances,
        "colours": classes and classes.colours,
        "source_labels": cases.source_classes and _format_labels(cases.source_classes),
        "structures": next((case.structures for case in cases.training + cases.test if case.structures), None),
        **{section: [_format_case(case, directory) for case in getattr(cases, section)] for section in SECTIONS},
    }
    return {key: value for key, value in content.items() if value}


def _format_labels(classes: LabelSchema) -> dict[str, Any]:
    if not classes.regions:
        names = {str(code): classes.names[index] for code, index in classes.code_to_index.items()}
        return names | {str(code): IGNORE for code in classes.ignore}
    regions = {
        name: [code for index in indices for code in classes.codes[index]] for name, indices in classes.regions.items()
    }
    return {BACKGROUND: classes.codes[0], **regions, **({IGNORE: classes.ignore} if classes.ignore else {})}


def _format_case(case: Case, directory: Path) -> dict[str, Any]:
    images = [_format_path(path, directory) for path in case.image]
    entry = {
        "image": images if len(images) > 1 else images[0],
        "label": case.label and _format_path(case.label, directory),
        "mask": case.mask and _format_path(case.mask, directory),
        "patient": case.patient,
        "labeled_classes": case.labeled_classes,
        "empty_slices": case.empty_slices,
    }
    return {key: value for key, value in entry.items() if value is not None}


def _format_path(path: Path, directory: Path) -> str:
    path, directory = path.parent.resolve() / path.name, directory.resolve()
    return (Path(os.path.relpath(path, directory)) if path.anchor == directory.anchor else path).as_posix()
