"""Train a served bundle on the studies that MONAI Label lists, and serve the result in its place."""

import copy
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ...commands.train import run_training
from ...data.discovery.cases import Case, Cases
from ...data.discovery.datalist import parse_datalist, read_json
from ...data.labels.schema import LabelSchema
from ...data.planning.fingerprint import analyze_dataset
from ...data.planning.plan import Plan
from ...engine.training.trainer import STEPS_PER_EPOCH
from ...errors import InputError, logger, raise_validation_errors
from ...io.discover import IMAGE_2D_SUFFIXES, get_format_suffix
from ..annotation import AnnotationTask, create_classes
from ..config.parsing import Config
from ..config.settings import TrainingSettings
from ..files import METADATA, PLAN, RECORDS, WEIGHTS, load_plan
from ..runs.preparation import plan_run
from ..served import recover_served_model, replace_served_model
from .monai_label.datastore import read_studies
from .monai_label.training_cases import ConvertedStudy, LabelConverter, add_ignore_code, infer_classes_from_segments

_MIN_CASES_FOR_VALIDATION = 5
_MIN_STEPS_FOR_SELF_TRAINING = 500


def retrain_bundle(config: Config) -> None:
    """Train in a directory inside the served bundle, then replace its model.

    Args:
        config: the bundle's training config with MONAI Label's overrides.
    """
    root, entries = config.root, copy.deepcopy(config.entries)
    recover_served_model(root)
    plan = load_plan(root) if (root / WEIGHTS).is_file() else None
    # MONAI Label names the initial weights in a non-strict CheckpointLoader. init_from loads them strictly instead.
    loaders = [handler for handler in entries["train"]["handlers"] if handler.get("_target_") == "CheckpointLoader"]
    entries["train"]["handlers"] = [handler for handler in entries["train"]["handlers"] if handler not in loaders]
    run_directory = root / RECORDS / "retraining"
    entries |= {"output_dir": run_directory, "overwrite": True, "validation_fraction": 0, "max_minutes": None}
    if plan:
        entries |= {"init_from": loaders[0]["load_path"] if loaders else root, "plan": root / PLAN}
    from_scratch = AnnotationTask.load(root).from_scratch
    with tempfile.TemporaryDirectory(prefix="leanseg-labels-") as temporary_directory:
        cases = build_training_cases(config, plan, Path(temporary_directory))
        if plan and from_scratch:
            entries |= _measure_new_plan(Config(entries, root), cases, plan, Path(temporary_directory) / "plan.json")
        _train_with_suitable_unlabeled_cases(Config(entries, root), cases, from_scratch)
    replace_served_model(root, run_directory, keep_released=not from_scratch)
    logger.info(f"The new weights are now served from {root / WEIGHTS}.")


def _measure_new_plan(config: Config, cases: Cases, served_plan: Plan, path: Path) -> dict[str, Path | None]:
    """Plan from all current labels, and return the settings that use this plan instead of ``served_plan``."""
    settings = config.parse_settings(TrainingSettings).model_copy(update={"plan": None})
    config = config.select_variant(settings.variant)
    dataset = analyze_dataset(replace(cases, unlabeled=[]), config.build("planner").instances)
    raise_validation_errors(dataset.errors)
    plan = plan_run(config, settings, dataset).plan
    if (plan.in_channels, plan.network) != (served_plan.in_channels, served_plan.network):
        return {"plan": None, "init_from": None}
    path.write_text(plan.to_json(), "utf-8")
    return {"plan": path}


def _train_with_suitable_unlabeled_cases(config: Config, cases: Cases, from_scratch: bool) -> None:
    """Self-train if the model is new or a label is partial, and the run is long enough to benefit."""
    settings = config.parse_settings(TrainingSettings)
    step_count = (config.build("train#trainer#max_epochs") or 0) * STEPS_PER_EPOCH or settings.max_steps
    is_partial = bool(cases.classes and cases.classes.ignore) or any(
        case.labeled_classes or case.empty_slices == "ignore" for case in cases.training
    )
    is_long_enough = step_count is None or step_count >= _MIN_STEPS_FOR_SELF_TRAINING
    self_training = settings.self_training and is_long_enough and (from_scratch or is_partial)
    config = Config(config.entries | {"self_training": self_training}, config.root)
    method = config.select_variant(settings.variant).build("method")
    uses_unlabeled = "unlabeled" in getattr(method, "func", method).uses
    if self_training and not uses_unlabeled and _list_other_plans(config.root):  # they may be another model's studies
        cases = replace(cases, unlabeled=[])
    while True:
        try:
            run_training(config, cases)
            return
        except InputError as error:
            usable = [case for case in cases.unlabeled if not any(str(case.image[0]) in text for text in error.errors)]
            if len(usable) == len(cases.unlabeled):
                raise
            logger.warning(f"Training restarts without these unlabeled studies: {error}")
            cases = replace(cases, unlabeled=usable)


def build_training_cases(config: Config, plan: Plan | None, label_directory: Path) -> Cases:
    """Return the labeled and unlabeled studies that suit the served model.

    Args:
        config: the bundle's training config with MONAI Label's overrides.
        plan: the served plan, or ``None`` for a bundle without weights.
        label_directory: where the labels are written after their conversion to the model's label codes.
    """
    sections = {"training": "train", "validation": "validate"}
    datalist = {section: config.entries[key]["dataset"]["data"] or [] for section, key in sections.items()}
    listed = parse_datalist(datalist, Path("MONAI Label's studies"))
    raise_validation_errors(listed.errors)
    studies, unlabeled = read_studies(listed.training + listed.validation)
    is_2d = plan.pictures if plan else _infer_is_2d(config.root, [study.case for study in studies])
    selected = {index: study for index, study in enumerate(studies) if _is_2d(study.case) == is_2d}
    if not selected:
        raise InputError(f"No {'2D' if is_2d else '3D'} study has a label yet. Submit one, then train.")

    other_models = [Plan.load(path).classes for path in _list_other_plans(config.root)]
    task = AnnotationTask.load(config.root)
    if structures := task.structures:
        classes: LabelSchema | None = plan.classes if plan else create_classes(structures)
    else:
        classes = plan.classes if plan else infer_classes_from_segments(list(selected.values()), other_models)
    converter = LabelConverter(classes, plan, other_models, label_directory, bool(structures))
    results = zip(selected, converter.convert_studies(list(selected.values())), strict=True)
    converted = {index: study for index, study in results if study}
    if classes and task.from_scratch:
        converted = _suppress_classes_without_labels(converted, classes)
    whole = [index for index, study in converted.items() if not study.is_partial]
    validation = [index for index in whole if index >= len(listed.training)]
    if len(whole) < _MIN_CASES_FOR_VALIDATION or validation == whole:
        validation = []
    if classes and any(study.has_unlabeled_voxels for study in converted.values()):
        classes = add_ignore_code(classes)
    return Cases(
        listed.origin,
        training=[study.case for index, study in converted.items() if index not in validation],
        validation=[converted[index].case for index in validation],
        unlabeled=[case for case in unlabeled if _is_2d(case) == is_2d],
        classes=classes,
        modality=plan.modality if plan else None,
    )


def _suppress_classes_without_labels(
    studies: dict[int, ConvertedStudy], classes: LabelSchema
) -> dict[int, ConvertedStudy]:
    """Treat a class that no label covers yet as absent. Otherwise no loss term separates it from the background."""
    covered = {name for study in studies.values() for name in study.case.labeled_classes or classes.names}
    missing = tuple(name for name in classes.names[1:] if name not in covered)
    return {
        index: replace(study, case=replace(study.case, labeled_classes=study.case.labeled_classes + missing))
        if study.case.labeled_classes
        else study
        for index, study in studies.items()
    }


def _list_other_plans(root: Path) -> list[Path]:
    paths = sorted(root.absolute().parent.glob(f"*/{PLAN}"))
    return [path for path in paths if not path.parents[1].samefile(root)]


def _is_2d(case: Case) -> bool:
    return get_format_suffix(case.image[0]) in IMAGE_2D_SUFFIXES


def _infer_is_2d(root: Path, cases: Sequence[Case]) -> bool:
    """Return whether a bundle without weights trains on 2D images. Its metadata decides if both kinds have labels."""
    if len(kinds := set(map(_is_2d, cases))) == 1:
        return kinds.pop()
    return read_json(root / METADATA)["network_data_format"]["inputs"]["image"]["modality"] not in ("CT", "MR")
