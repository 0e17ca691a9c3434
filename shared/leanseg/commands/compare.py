"""Train a method and its baselines on the same folds, seeds and budget, and report the differences."""

import itertools
import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from ..bundle.catalog import find_bundle, get_shipped_bundles
from ..bundle.config.parsing import Config, Overlay
from ..bundle.config.settings import TrainingSettings
from ..bundle.files import RECORDS, load_predictor
from ..bundle.migration import adopt_comparison_outputs, is_same_comparison_entry
from ..bundle.outputs import FileRecord, OutputDirectory, open_output_directory
from ..bundle.runs.record import get_case_digests, get_recipe
from ..data.discovery.cases import Cases, get_output_names
from ..data.discovery.datalist import read_json
from ..data.discovery.find import find_cases
from ..data.planning.fingerprint import DatasetFingerprint, analyze_dataset
from ..data.planning.folds import Fold, make_folds
from ..engine.evaluation.case_scoring import score_cases
from ..errors import InputError, logger, raise_validation_errors
from ..io import write_text
from ..io.discover import list_visible_entries
from ..report.comparison import Comparison
from ..report.tables import format_text_table, write_csv
from .train import run_workflow

DEFAULT_STEPS = 1000
_RESERVED_SETTINGS = ("dataset_dir", "datalist", "output_dir", "resume", "overwrite", "validation_fraction")
_MANIFEST = "comparison.json"
_RESULT_FILES = ("scores.csv", "summary.csv", "comparison.png", "verdict.txt")


def compare_methods(
    bundle: str | Path,
    data: str | Path,
    out: str | Path,
    *,
    against: str | Sequence[str | Path] = "baseline",
    folds: int | str = 5,
    seeds: int | str = 1,
    labels: int | str | Sequence[int] = (),
    overlay: Overlay | None = None,
    **settings: Any,
) -> Comparison:
    """Compare a method with baselines. A repeated call continues, or adds baselines, seeds or label counts.

    Args:
        bundle: a shipped bundle's name, or a bundle's directory or zip.
        data: a data directory or a datalist.
        out: the directory for the runs, the tables and the plot.
        against: variants of ``bundle`` or other bundles, as a sequence or separated by commas.
        folds: the number of folds; ``"loo"`` to leave out one patient at a time; or ``"test"`` for the test cases.
        seeds: the number of seeds per run, counted up from the setting ``seed``.
        labels: the numbers of labeled patients to train with, as a sequence or separated by commas. By default, all.
        overlay, settings: as for ``train_model``. They apply to every run.
    """
    for name in settings.keys() & set(_RESERVED_SETTINGS):
        raise InputError(f"--{name} is not a setting of a comparison. Repeating the command continues one.")
    fold_kind = str(folds).lower() if str(folds).lower() in ("loo", "test") else str(_parse_count("folds", folds, 2))
    label_counts = sorted({_parse_count("labels", count) for count in _split_list(labels)})
    seed_count, out = _parse_count("seeds", seeds), Path(out).expanduser()
    arms = _read_arm_configs(str(bundle), _split_list(against), [overlay] if overlay else [], settings)
    first_config = next(iter(arms.values()))
    first_settings = first_config.parse_settings(TrainingSettings)
    cases = find_cases(Path(data).expanduser(), first_settings.source_data)
    cases = cases.apply_label_options(first_settings.empty_slices, first_settings.structures)
    dataset = analyze_dataset(cases, first_config.build("planner").instances, test_labels=fold_kind == "test")
    raise_validation_errors(dataset.errors)
    fold_list = list(make_folds(dataset, fold_kind, first_settings.seed))
    max_label_count, patients_known = min(len(fold.labeled) for fold in fold_list), fold_list[0].patients_known
    if max(label_counts, default=1) > max_label_count:
        unit = "patients" if patients_known else "cases or case groups"
        raise InputError(f"--labels {max(label_counts)}: a fold has only {max_label_count} labeled {unit} to train on.")

    seed_values = range(first_settings.seed, first_settings.seed + seed_count)
    runs = list(itertools.product(label_counts or [0], seed_values, enumerate(fold_list, 1), arms.items()))
    with open_output_directory(out) as outputs:
        _update_manifest(out, arms, dataset, fold_kind)
        adopt_comparison_outputs(outputs, _RESULT_FILES)
        outputs.check_replaceable(_RESULT_FILES)
        scores = []
        for run_number, (label_count, seed, (fold_number, fold), (arm, config)) in enumerate(runs, 1):
            directory = out / "runs" / arm / f"labels-{label_count or 'all'}_seed-{seed}_fold-{fold_number}"
            scores_path = directory / RECORDS / "scores.json"
            if not scores_path.is_file():
                logger.info(f"\nRun {run_number} of {len(runs)}: {arm}, {directory.name}")
                overrides = {"output_dir": directory.absolute(), "seed": seed, "resume": True, "validation_fraction": 0}
                run_config = Config(config.entries | overrides, config.root)
                write_text(
                    scores_path,
                    json.dumps(_train_and_score(run_config, fold.get_training_cases(label_count or None), fold)),
                )
            run_columns = {"arm": arm, "labels": label_count or "all", "seed": seed, "fold": fold_number}
            scores += [run_columns | row for row in read_json(scores_path)]
        comparison = Comparison(scores, patients_known)
        _write_results(outputs, comparison)
    return comparison


def _split_list(value: Any) -> list[str]:
    items = value if isinstance(value, list | tuple) else str(value).strip("[]").split(",")
    return [str(item).strip() for item in items if str(item).strip()]


def _parse_count(name: str, value: int | str, minimum: int = 1) -> int:
    if not (str(value).isdecimal() and len(str(value)) < 6 and int(value) >= minimum):
        raise InputError(f"--{name} {value}: needs a whole number from {minimum} to 99999.")
    return int(value)


def _get_bundle_name(bundle: str) -> str:
    return Path(bundle).expanduser().resolve().name.removesuffix(".zip")


def _read_arm_configs(
    bundle: str, against: Sequence[str], overlays: Sequence[Overlay], overrides: Mapping[str, Any]
) -> dict[str, Config]:
    """Return the validated config of each arm by name. The first is that of ``bundle``."""
    first = Config.read(find_bundle(bundle), overlays, overrides)
    settings = first.parse_settings(TrainingSettings)
    variants = ("default", *first.entries.get("variants", {}))
    arms = [(_get_bundle_name(bundle) if settings.variant == "default" else settings.variant, first)]
    for name in against:
        if name not in variants and (name in get_shipped_bundles() or Path(name).expanduser().exists()):
            config = Config.read(find_bundle(name), overlays, {**overrides, "variant": "default"})
            arms.append((_get_bundle_name(name), config))
        else:
            arms.append((name, Config(first.entries | {"variant": name}, first.root)))
    if len({name.casefold() for name, _ in arms}) < len(arms) or len(arms) < 2 or settings.variant in against:
        raise InputError("--against needs variants or bundles that differ in name from each other and from the first.")
    max_steps = settings.max_steps or (None if settings.max_minutes else DEFAULT_STEPS)
    for _, config in arms:
        config.entries |= {"max_steps": max_steps, "max_minutes": settings.max_minutes, "seed": settings.seed}
        config.select_variant(config.parse_settings(TrainingSettings).variant)
    return dict(arms)


def _update_manifest(out: Path, arms: Mapping[str, Config], dataset: DatasetFingerprint, fold_kind: str) -> None:
    """Record the data and the settings, and refuse a directory with the results of others."""
    expected: dict[str, Any] = {"folds": fold_kind, "cases or labels": get_case_digests(dataset.fingerprints)}
    expected["patients"] = [item.case.patient for section in dataset.fingerprints.values() for item in section]
    expected["classes"] = dataset.classes and dataset.classes.model_dump(mode="json")
    for name, config in arms.items():
        settings = config.parse_settings(TrainingSettings)
        initialization = [settings.init_from, settings.pretrained, str(settings.plan)]
        expected["budget"] = [settings.max_steps, settings.max_minutes]
        expected[f"settings for {name}"] = [
            get_recipe(config.select_variant(settings.variant), settings),
            initialization,
        ]
    path = out / _MANIFEST
    if not path.is_file() and list_visible_entries(out):
        raise InputError(f"{out}: is not empty and is not a comparison. Choose a new directory.")
    manifest = read_json(path) if path.is_file() else {}
    for name, value in json.loads(json.dumps(expected)).items():
        if not is_same_comparison_entry(manifest.setdefault(name, value), value):
            raise InputError(f"{out}: holds a comparison with other {name}. Choose a new directory.")
    write_text(path, json.dumps(manifest, indent=1) + "\n")


def _train_and_score(config: Config, cases: Cases, fold: Fold) -> list[dict[str, Any]]:
    """Return a row for each held-out patient, with the mean Dice over cases and classes, or the object-level Dice."""
    result = run_workflow(config, cases)
    patient_indices = [index for index, group in fold.scored.items() for _ in group]
    held_out_cases = [case for group in fold.scored.values() for case in group]
    predictor = load_predictor(result.directory, config.parse_settings(TrainingSettings).device)
    tables = score_cases(predictor, held_out_cases, cases.classes)
    table, column = (tables["object_cases"], "object_dice") if "objects" in tables else (tables["cases"], "dice")
    patient_by_case = dict(zip(get_output_names(held_out_cases), patient_indices, strict=True))
    cost = {"steps": result.steps, "seconds": round(result.seconds, 1)}
    rows = []
    for index, group in fold.scored.items():
        # Dice is undefined only if a class is absent from both masks, which is a correct prediction.
        dice = [1 if math.isnan(row[column]) else row[column] for row in table if patient_by_case[row["case"]] == index]
        if dice:  # a partial label may have nothing to score
            rows.append({"patient": index, "name": group[0].patient or group[0].name, "dice": fmean(dice), **cost})
    return rows


def _write_results(outputs: OutputDirectory, comparison: Comparison) -> None:
    record, conclusions = FileRecord(kind="comparison"), "\n".join(comparison.format_conclusions()) + "\n"
    for name, rows in (("scores.csv", comparison.scores), ("summary.csv", comparison.summarize())):
        with outputs.stage_file(name, record) as path:
            write_csv(path, rows)
    with outputs.stage_file("comparison.png", record) as path:
        comparison.plot_scores(path)
    with outputs.stage_file("verdict.txt", record) as path:
        write_text(path, conclusions)
    outputs.commit()
    logger.info(f"\nWrote {', '.join(_RESULT_FILES)} to {outputs.root}\n")
    logger.info(f"{format_text_table(comparison.summarize())}\n\n{conclusions}")
