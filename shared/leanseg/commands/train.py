"""Train a bundle's method, and write a new bundle."""

import logging
import math
import time
from collections.abc import Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from ..bundle.auto import choose_bundle_for_dataset
from ..bundle.catalog import AUTO, find_bundle
from ..bundle.config.entries import get_entry
from ..bundle.config.parsing import Config, Overlay
from ..bundle.config.settings import TrainingSettings
from ..bundle.config.usage import WORKFLOW_STEPS
from ..bundle.files import create_network, load_plan_and_network
from ..bundle.migration import restore_split
from ..bundle.runs.directory import TENSORBOARD, RunDirectory, open_run_directory
from ..bundle.runs.finalization import finalize_training
from ..bundle.runs.handlers import DeferredEvents, ValidationEvaluator, attach_handlers, build_patch_transform
from ..bundle.runs.model_card import write_model_card
from ..bundle.runs.preparation import TrainingSetup, initialize_network, prepare_training
from ..bundle.runs.record import build_run_record
from ..data.discovery.cases import Cases
from ..data.discovery.datalist import parse_datalist
from ..data.discovery.find import find_cases
from ..data.planning.fingerprint import CaseFingerprint
from ..data.planning.plan import Plan
from ..data.planning.split import describe_patient_count
from ..data.sampling.cache import DatasetCache
from ..data.sampling.training_data import TrainingData
from ..engine import Budget, Predictor, Trainer
from ..engine.devices import choose_device
from ..engine.evaluation.validation import compute_validation_score
from ..engine.training import distributed
from ..engine.training.checkpoints import CheckpointHandler
from ..engine.training.self_training import PseudoLabeler
from ..engine.training.stats import TrainingStatsHandler
from ..errors import InputError, TrainingInterrupted, logger

_TRAINING_EXPRESSIONS = ("$@train#trainer.run()", "$@train::trainer.run()")
_FINALIZATION_SECONDS = 8
_SCORED_VOXELS_PER_SECOND = 4e6
_MAX_VALIDATION_VOXELS = 2**24
_MIN_VALIDATION_CASES = 5


@dataclass(frozen=True)
class TrainingResult:
    """A finished training run.

    Attributes:
        directory: the trained bundle.
        plan: its plan.
        steps: the number of training steps, including those before a resume.
        seconds: the time that those steps took.
        history: ``(step, value)`` points of each loss term, and of the score ``validation`` if there is one.
        trainer: the engine, with its method in the state after the last step.
    """

    directory: Path
    plan: Plan
    steps: int
    seconds: float
    history: dict[str, list[tuple[int, float]]]
    trainer: Trainer


def train_model(
    bundle: str | Path, data: str | Path, run: str | Path, *, overlay: Overlay | None = None, **settings: Any
) -> TrainingResult:
    """Train a bundle's method on a data set, and write a new bundle.

    Args:
        bundle: ``auto`` to choose the method from the data, a shipped bundle's name, or a bundle's directory or zip.
        data: a data directory or a datalist.
        run: the directory of the new bundle.
        overlay: ``"paper"``, the path of a config file, or a mapping of config entries.
        settings: overrides of config entries, such as ``max_steps=100`` or ``**{"planner.patch": 96}``.

    Raises:
        InputError: a file or setting cannot be used.
        TrainingInterrupted: SIGINT or SIGTERM stopped the run after it had saved a checkpoint.
    """
    overrides = {"dataset_dir": Path(data), "output_dir": Path(run)} | settings
    cases = None
    if bundle == AUTO:
        cases = _find_dataset(TrainingSettings.parse(overrides))
        bundle = choose_bundle_for_dataset(cases)
    config = Config.read(find_bundle(bundle), [overlay] if overlay else [], overrides)
    config.check_overrides_take_effect()
    may_change_data = overlay or any(name.startswith(("train", "validate")) for name in settings)
    return run_workflow(config, None if may_change_data else cases)


def run_workflow(config: Config, cases: Cases | None = None) -> TrainingResult:
    """Evaluate the entries ``initialize``, ``run`` and ``finalize`` in order, as MONAI's runner does."""
    steps: dict[str, Any] = {}
    for name in WORKFLOW_STEPS:
        entry = config.entries.get(name, [])
        steps |= {f"{name}#{i}": step for i, step in enumerate(entry)} if isinstance(entry, list) else {name: entry}
    if sum(step in _TRAINING_EXPRESSIONS for step in steps.values()) != 1:
        raise InputError(f"Config entry 'run' must contain '{_TRAINING_EXPRESSIONS[0]}' exactly once.")
    events, result = DeferredEvents(), None
    for step_id, step in steps.items():
        if step in _TRAINING_EXPRESSIONS:
            result = run_training(config, cases, [events])
        else:
            config.build(step_id, {"train#trainer": result.trainer if result else events})
    assert result is not None
    return result


def run_training(config: Config, cases: Cases | None = None, handlers: Sequence[Any] = ()) -> TrainingResult:
    """Run the training that ``config`` describes.

    Args:
        config: the merged config, before its variant is applied.
        cases: the data set. By default it is read from the config's settings.
        handlers: objects with ``attach(trainer)``, in addition to those of the config.
    """
    start_time = time.monotonic()
    settings = config.parse_settings(TrainingSettings)
    device = choose_device(settings.device)
    config.select_variant(settings.variant)  # refuses an unknown variant before the data is searched
    cases = _load_cases(config, settings) if cases is None else cases
    cases = cases.apply_label_options(settings.empty_slices, settings.structures)
    root = settings.get_single_path("output_dir")
    with distributed.init_process_group(device):
        rank = distributed.get_rank()
        if rank:
            logger.setLevel(logging.ERROR)
        with (
            nullcontext(RunDirectory(root))
            if rank
            else open_run_directory(root, config.root, settings.resume, settings.overwrite)
        ) as directory:
            result = _train_network(config, settings, cases, handlers, directory, device, start_time)
            if result.trainer.interrupted:
                message = f"Stopped at step {result.steps}. To continue, repeat the command with --resume."
                logger.warning(message + " Leave out --overwrite." * settings.overwrite)
                raise TrainingInterrupted(message)
    logger.info(f"Wrote the bundle {root} after {result.steps} steps.")
    return replace(result, directory=root)


def _find_dataset(settings: TrainingSettings) -> Cases:
    cases = find_cases(settings.get_single_path("dataset_dir", "datalist"), settings.source_data)
    return cases.apply_label_options(settings.empty_slices, settings.structures)


def _load_cases(config: Config, settings: TrainingSettings) -> Cases:
    lists = {
        section: config.build(f"{key}#dataset#data")
        for section, key in (("training", "train"), ("validation", "validate"))
        if get_entry(config.entries, [key, "dataset", "data"])
    }
    if not lists:
        return _find_dataset(settings)
    if "training" not in lists or settings.source_data:
        raise InputError("validate#dataset#data needs train#dataset#data, and neither works with --source_data.")
    return parse_datalist(lists, (settings.dataset_dir or Path()) / "train#dataset#data")


def _train_network(
    config: Config,
    settings: TrainingSettings,
    cases: Cases,
    handlers: Sequence[Any],
    directory: RunDirectory,
    device: torch.device,
    start_time: float,
) -> TrainingResult:
    is_first_rank = distributed.get_rank() == 0
    saved_run = distributed.broadcast_object(directory.load_saved_run() if settings.resume and is_first_rank else None)
    variant_config = config.select_variant(settings.variant)
    pretrained_model = load_plan_and_network(settings.init_from) if settings.init_from and not saved_run else None
    setup = prepare_training(variant_config, settings, cases, pretrained_model[0] if pretrained_model else None)
    if saved_run:
        setup = replace(setup, split=restore_split(setup.split, saved_run))
    record = build_run_record(variant_config, settings, setup, saved_run)
    setup = replace(setup, plan=Plan.model_validate(record["plan"]))

    torch.manual_seed(settings.seed)
    if saved_run:
        network = create_network(setup.plan)
    else:
        network, record["start"] = initialize_network(setup.plan, settings, pretrained_model)
    cache = DatasetCache(
        device, next(path for path in (directory.root, *directory.root.absolute().parents) if path.is_dir())
    )
    data = TrainingData(
        setup.split,
        setup.plan,
        setup.planner,
        variant_config.build("augment"),
        cache,
        setup.source_classes,
        patch_transform=build_patch_transform(variant_config),
        cuda_graphs=settings.cuda_graphs,
    )
    method = variant_config.build("method")(network, data)
    validation_cases = cache.load_cases(_subsample_validation_cases(setup.split.validation), setup.plan)
    unlabeled = data.unlabeled if settings.self_training else None
    pseudo_labeler = None
    if unlabeled or (settings.self_training and any(case.is_incomplete for case in method.labeled.cases)):
        pseudo_labeler = PseudoLabeler(method, list(unlabeled.cases) if unlabeled else [], settings.seed)
    budget = _compute_budget(record, setup, time.monotonic() - start_time)
    optimizer_config = variant_config.build("optimizer")
    trainer = Trainer(method, optimizer_config, budget, device, settings.seed, settings.amp, pseudo_labeler)
    if saved_run:
        trainer.load_checkpoint_state(saved_run["checkpoint"])
        logger.info(f"Resuming {directory.root} at step {trainer.step}.")
    _log_training_setup(trainer, setup)
    if not is_first_rank:
        trainer.run()
        return TrainingResult(directory.root, setup.plan, trainer.step, trainer.elapsed, {}, trainer)

    def compute_score() -> float:
        return compute_validation_score(Predictor(setup.plan, network, device), validation_cases)

    evaluator = ValidationEvaluator(trainer, compute_score) if validation_cases else None
    stats_handler = TrainingStatsHandler(directory.root / TENSORBOARD)
    checkpoint_handler = CheckpointHandler(
        directory.checkpoint_path, directory.write_weights, evaluator.validate if evaluator else None, stats_handler
    )
    stats_handler.attach(trainer)
    checkpoint_handler.attach(trainer)
    for handler in handlers:
        handler.attach(trainer)
    if saved_run:
        checkpoint_handler.load_checkpoint_state(saved_run["checkpoint"])
        directory.write_record(record)
    else:
        directory.create(config, record, setup.split.build_record())
    attach_handlers(variant_config, trainer, evaluator)  # after create(), because handlers may write into the run
    directory.write_plan(setup.plan)
    write_model_card(directory, trainer, setup, record)
    with closing(stats_handler):
        trainer.run()
    calibration_cases = data.labeled.cases, validation_cases
    plan = finalize_training(directory, trainer, setup, record, checkpoint_handler, calibration_cases)
    return TrainingResult(directory.root, plan, trainer.step, trainer.elapsed, stats_handler.history, trainer)


def _count_voxels(cases: Sequence[CaseFingerprint]) -> int:
    return sum(math.prod(case.orientations["axial"].shape) for case in cases)


def _subsample_validation_cases(cases: list[CaseFingerprint]) -> list[CaseFingerprint]:
    """Return the subset that selects the best weights, which limits validation time. All are scored at the end."""
    stride = min(len(cases) // _MIN_VALIDATION_CASES, round(_count_voxels(cases) / _MAX_VALIDATION_VOXELS))
    return cases[:: max(1, stride)]


def _compute_budget(record: dict[str, Any], setup: TrainingSetup, setup_seconds: float) -> Budget:
    """``max_minutes`` includes reading the data and finalizing the bundle, but at least half of it is for training."""
    steps, minutes = record["budget"]["max_steps"], record["budget"]["max_minutes"]
    cases = setup.split.validation
    overhead = (
        setup_seconds + _FINALIZATION_SECONDS + 0.3 * len(cases) + _count_voxels(cases) / _SCORED_VOXELS_PER_SECOND
    )
    return Budget(steps, minutes and distributed.broadcast_object(max(60 * minutes - overhead, 30 * minutes)))


def _log_training_setup(trainer: Trainer, setup: TrainingSetup) -> None:
    training, validation = setup.split.training, setup.split.validation
    if validation:
        held_out = "of other patients" if setup.split.patients_known else "other cases"
        logger.info(f"Training on {len(training)} cases and validating on {len(validation)} {held_out}.")
    else:
        logger.info(
            f"Training on all labeled data ({describe_patient_count(training)}), so there is no validation score."
        )
    for message in trainer.method.messages:
        logger.info(message)
    logger.info(f"Plan: {setup.plan.describe()}")
    logger.info(f"Device: {trainer.device}, {str(trainer.precision).removeprefix('torch.')}.")
