"""Write a run's model card, and keep the text that the user added to it."""

from collections.abc import Mapping
from typing import Any

from ...data.discovery.datalist import read_json
from ...data.planning.split import are_patients_known, describe_patient_count
from ...engine import Trainer
from ...engine.evaluation.scores import Table
from ...io import write_text
from ..card import build_model_card
from ..files import CARD, METADATA
from ..migration import infer_generated_card
from .card_updates import merge_model_card
from .directory import GENERATED_CARD, RunDirectory
from .preparation import TrainingSetup


def write_model_card(
    directory: RunDirectory,
    trainer: Trainer,
    setup: TrainingSetup,
    record: Mapping[str, Any],
    scores: Mapping[str, Table] = {},
    is_finished: bool = False,
) -> None:
    """Write ``docs/README.md``.

    Args:
        directory: the run directory.
        trainer: provides the step count, the elapsed time and the device.
        setup: the split and the plan.
        record: the content of ``run.json``.
        scores: the validation tables, if there are any.
        is_finished: whether training is complete. Otherwise the card is marked as unfinished.
    """
    split = setup.split
    duration = f"{trainer.step} steps in {trainer.elapsed / 60:.1f} minutes on {trainer.device.type}"
    patients = f", of {describe_patient_count(split.training)}" if are_patients_known(split.training) else ""
    training_summary = {
        "Training cases": f"{len(split.training)}{patients}",
        "Validation cases": len(split.validation),
        "Unlabeled cases": len(split.unlabeled),
        "Source cases": len(split.source),
        "Start": record["start"],
        "Variant": record["recipe"]["variant"],
        "Length": duration if is_finished else "UNFINISHED",
        "Seed": record["recipe"]["seed"],
        "Plan": setup.plan.describe(),
    }
    metadata = read_json(directory.root / METADATA)
    generated = card = build_model_card(metadata, setup.plan, training_summary, trainer.method.messages, scores)
    card_path, generated_path = directory.root / CARD, directory.root / GENERATED_CARD
    if card_path.is_file():
        current = card_path.read_text("utf-8", "replace")
        previous = generated_path.read_text("utf-8") if generated_path.is_file() else None
        card = merge_model_card(current, previous or infer_generated_card(current, generated), generated)
    write_text(card_path, card)
    write_text(generated_path, generated)
