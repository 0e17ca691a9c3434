"""After the last step: calibrate the plan, score the validation cases and write the model card."""

from collections.abc import Mapping, Sequence
from typing import Any

from ...data.planning.plan import Plan
from ...data.sampling.cache import CachedCase
from ...engine import Predictor, Trainer
from ...engine.evaluation.case_scoring import HEADLINE_TABLES, score_cases
from ...engine.evaluation.validation import calibrate_plan
from ...engine.training.checkpoints import CheckpointHandler
from ...errors import logger
from ...report.curves import plot_learning_curve
from ...report.tables import format_text_table, write_csv
from ..files import LEARNING_CURVE, create_network
from .directory import VALIDATION_TABLE, RunDirectory
from .model_card import write_model_card
from .preparation import TrainingSetup


def finalize_training(
    directory: RunDirectory,
    trainer: Trainer,
    setup: TrainingSetup,
    record: Mapping[str, Any],
    checkpoint_handler: CheckpointHandler,
    calibration_cases: tuple[Sequence[CachedCase], Sequence[CachedCase]],
) -> Plan:
    """Write the final files of a run, and return its plan.

    The plan's ``reference`` marks a run as finished, so it is written last, and not for an interrupted run.

    Args:
        calibration_cases: the training cases, and the validation cases, which may be empty.
    """
    training_cases, validation_cases = calibration_cases
    weights = checkpoint_handler.get_best_state_dict(trainer)
    directory.write_weights(weights)
    network = create_network(setup.plan)
    network.load_state_dict(weights)
    predictor = Predictor(setup.plan, network, trainer.device)
    plan = calibrate_plan(predictor, setup.split.training, training_cases, validation_cases or training_cases)
    plot_learning_curve(checkpoint_handler.stats_handler.history, directory.root / LEARNING_CURVE)
    scores = {}
    if trainer.interrupted:
        plan = plan.model_copy(update={"reference": None})
    elif setup.split.validation:
        cases = [fingerprint.case for fingerprint in setup.split.validation]
        scores = score_cases(Predictor(plan, network, trainer.device), cases)
        write_csv(directory.root / VALIDATION_TABLE, scores["cases"])
        tables = [format_text_table(scores[name]) for name in HEADLINE_TABLES if name in scores]
        logger.info("Validation:\n" + "\n\n".join(tables))
    write_model_card(directory, trainer, setup, record, scores, is_finished=not trainer.interrupted)
    directory.write_plan(plan)
    return plan
