"""Validate a dataset as training would, and draw its labels."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
from PIL import Image

from ..bundle.auto import choose_bundle
from ..bundle.catalog import AUTO, find_bundle
from ..bundle.config.parsing import Config
from ..bundle.config.settings import TrainingSettings
from ..bundle.outputs import FileRecord, OutputDirectory, open_output_directory
from ..bundle.runs.preparation import plan_run
from ..data.discovery.cases import Case, Cases
from ..data.discovery.find import find_cases
from ..data.labels.schema import LabelSchema
from ..data.planning.fingerprint import DatasetFingerprint, analyze_dataset
from ..data.planning.plan import Plan
from ..errors import InputError, logger, raise_validation_errors
from ..parallel import thread_map
from ..report.overlays import render_tile, write_contact_sheet

_CASES_PER_PAGE = 120
_LABELED_SPLITS = ("training", "validation", "test")
_LOCK_TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class CheckResult:
    """The result of :func:`check_dataset` for a dataset without errors.

    Attributes:
        cases: the cases by split.
        bundle: the given or suggested bundle.
        plan: the plan that training ``bundle`` would use.
        sheets: the pages of the contact sheet.
    """

    cases: Cases
    bundle: str | Path
    plan: Plan
    sheets: list[Path]


def check_dataset(
    data: str | Path,
    *,
    bundle: str | Path | None = None,
    sheet: str | Path | None = None,
    empty_slices: str | None = None,
    structures: str | Sequence[str] | None = None,
) -> CheckResult:
    """List every error in a dataset, draw its labels, and show the plan that training would use.

    Args:
        data: a directory or a datalist.
        bundle: the bundle whose plan is shown. By default, or with ``auto``, one that suits the data.
        sheet: the PNG file for the contact sheet. By default, NAME_check.png in the current directory.
        empty_slices: 'ignore' if slices without an outline were not labeled, or 'background' if they are empty.
        structures: the names of the structures to use, separated by commas. By default, all.
    """
    data = Path(data).expanduser()
    cases = find_cases(data).apply_label_options(empty_slices, structures)
    logger.info(f"Cases: {cases.describe_counts()}.")
    labeled_count = sum(bool(case.label) for split in _LABELED_SPLITS for case in getattr(cases, split))
    sheet_path = _choose_sheet_path(data, sheet, labeled_count)
    bundle = None if bundle == AUTO else bundle
    config = Config.read(find_bundle(bundle)) if bundle else None
    dataset = analyze_dataset(cases, bool(config and config.build("planner").instances), test_labels=True)
    for line in describe_partial_labels(dataset):
        logger.info(line)
    labeled = [item.case for split in _LABELED_SPLITS for item in dataset.fingerprints[split] if item.label]
    sheets = _write_sheets(labeled, dataset.classes, sheet_path) if dataset.classes and labeled else []
    if not (dataset.classes and dataset.fingerprints["training"]):
        raise InputError(*dataset.errors)
    is_2d = dataset.fingerprints["training"][0].is_2d
    bundle = bundle or choose_bundle(is_2d, len(dataset.classes) - 1, dataset.classes.instances, bool(cases.source))
    config = config or Config.read(find_bundle(bundle))
    try:
        setup = plan_run(config, config.parse_settings(TrainingSettings), dataset)
    except InputError as error:
        raise InputError(*dataset.errors, *error.errors) from error
    logger.info(f"The plan for {bundle}, with {len(setup.split.validation)} validation cases:\n{setup.plan.to_json()}")
    raise_validation_errors(dataset.errors)
    logger.info("No errors found.")
    return CheckResult(cases, bundle, setup.plan, sheets)


def describe_partial_labels(dataset: DatasetFingerprint) -> list[str]:
    """Return a line for each split with partial labels, and a line for nested regions."""
    classes, lines = dataset.classes, []
    if classes is None:
        return []
    for split in _LABELED_SPLITS:
        labels = [item.label for item in dataset.fingerprints[split] if item.label]
        if partial_labels := [label for label in labels if not label.is_whole.all()]:
            unlabeled = np.mean([label.unlabeled_fraction for label in partial_labels])
            whole_counts = np.isfinite([label.region_sizes for label in labels]).sum(0)
            counts = ", ".join(
                f"{name} {count}" for name, count in zip(classes.get_regions(), whole_counts, strict=True)
            )
            lines.append(
                f"Partial labels: {len(partial_labels)} of {len(labels)} {split} cases"
                f"{f', in which {unlabeled:.1%} of the voxels are unlabeled' * bool(unlabeled)}. "
                f"Cases with a whole outline: {counts}."
            )
    for name, indices in classes.regions.items():
        if inner_names := [classes.names[index] for index in indices if classes.names[index] != name]:
            lines.append(f"The region {name} includes {', '.join(inner_names)}.")
    return lines


def _list_page_names(path: Path, case_count: int) -> list[str]:
    page_count = -(-case_count // _CASES_PER_PAGE)
    return [path.name, *(f"{path.stem}_{page}{path.suffix}" for page in range(2, page_count + 1))]


def _choose_sheet_path(data: Path, sheet: str | Path | None, case_count: int) -> Path:
    """Refuse a given path that holds another file. The default name gets a number instead."""
    if sheet:
        path = Path(sheet).expanduser()
        OutputDirectory(path.parent).check_replaceable(_list_page_names(path, case_count), path.name)
        return path
    outputs = OutputDirectory(Path())
    paths = (Path(f"{data.resolve().stem}_check{number if number > 1 else ''}.png") for number in count(1))
    return next(path for path in paths if not outputs.find_conflicts(_list_page_names(path, case_count), path.name))


def _render_case(case: Case, classes: LabelSchema) -> Image.Image:
    scan, _ = case.read(warn=False)
    return render_tile(case.name, scan, case.read_label(scan, classes))


def _write_sheets(cases: list[Case], classes: LabelSchema, path: Path) -> list[Path]:
    names, record = _list_page_names(path, len(cases)), FileRecord(kind="sheet", source=path.name)
    with open_output_directory(path.parent, _LOCK_TIMEOUT_SECONDS) as outputs:
        for name, start in zip(names, range(0, len(cases), _CASES_PER_PAGE), strict=True):
            tiles = list(thread_map(partial(_render_case, classes=classes), cases[start : start + _CASES_PER_PAGE]))
            with outputs.stage_file(name, record) as staged_path:
                write_contact_sheet(tiles, staged_path)
        outputs.commit(name for name in outputs.list_names("sheet") if outputs.records[name].source == path.name)
    paths = [path.with_name(name) for name in names]
    logger.info(f"Drew the labels on their images in {', '.join(map(str, paths))}. Look for any that are misplaced.")
    return paths
