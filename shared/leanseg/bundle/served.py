"""The copy of a bundle that a MONAI Label app serves and retrains."""

import json
import shutil
from pathlib import Path

from ..data.discovery.datalist import read_json
from ..io import copy_file, write_text
from .card import build_network_data_format
from .config.parsing import Config
from .files import CARD, METADATA, PLAN, RECORDS, RELEASED, WEIGHTS, load_plan
from .runs.card_updates import merge_model_card, split_sections
from .standalone import write_standalone

_MODELS = "models"
_NEW_MODELS = ".models-new"
_OLD_MODELS = ".models-old"
_UNEDITED_CARD = f"{RECORDS}/served_card.md"  # lets a later retraining identify the lines that the user added
_RUN_HEADINGS = ("## Training", "## Scores")
_TERMS_HEADING = "## Training data and terms"


def update_served_bundle(root: Path) -> None:
    """Give a served copy this release's code and output description. Its weights, settings and model card are kept."""
    recover_served_model(root)
    write_standalone(Config.read(root), root)
    if (root / CARD).is_file() and not (root / _UNEDITED_CARD).exists():
        copy_file(root / CARD, root / _UNEDITED_CARD)
    if (root / WEIGHTS).is_file():
        metadata = read_json(root / METADATA) | {"network_data_format": build_network_data_format(load_plan(root))}
        write_text(root / METADATA, json.dumps(metadata, indent=2) + "\n")


def replace_served_model(root: Path, run_directory: Path, keep_released: bool = True) -> None:
    """Serve the model that was trained in ``run_directory``.

    The ``models`` directory is replaced as a whole, so the plan and the weights always belong to the same training run.
    With ``keep_released``, the first model of ``root`` is kept as ``released.pt``.
    """
    models, new_models = root / _MODELS, root / _NEW_MODELS
    models.mkdir(exist_ok=True)
    shutil.copytree(models, new_models)
    is_first_retraining = keep_released and (root / WEIGHTS).is_file() and not (root / RELEASED).exists()
    for name, suffix in ((WEIGHTS, ".pt"), (PLAN, ".json"), (CARD, ".md")):
        if is_first_retraining and (root / name).is_file():
            copy_file(root / name, new_models / Path(RELEASED).with_suffix(suffix).name)
    for name in (PLAN, WEIGHTS):
        copy_file(run_directory / name, new_models / Path(name).name)
    models.rename(root / _OLD_MODELS)
    new_models.rename(models)
    copy_file(run_directory / METADATA, root / METADATA)
    _update_card(root, (run_directory / CARD).read_text("utf-8"), is_first_retraining)
    recover_served_model(root)


def recover_served_model(root: Path) -> None:
    """Undo a :func:`replace_served_model` that was killed between its two renames, and remove its temporary files."""
    if (root / _OLD_MODELS).is_dir() and not (root / _MODELS).exists():
        (root / _OLD_MODELS).rename(root / _MODELS)
    for name in (_NEW_MODELS, _OLD_MODELS):
        shutil.rmtree(root / name, ignore_errors=True)


def _update_card(root: Path, new_card: str, is_first_retraining: bool) -> None:
    """Replace the generated text in the sections that describe the training run, and keep all other text.

    The first retraining also adds the new card's terms above those of the initial weights.
    """
    card = new_card
    if (root / CARD).is_file():
        current = (root / CARD).read_text("utf-8")
        unedited = (root / _UNEDITED_CARD).read_text("utf-8") if (root / _UNEDITED_CARD).is_file() else current
        previous_sections = dict(split_sections(new_card))
        previous_sections |= {heading: text for heading, text in split_sections(unedited) if heading in _RUN_HEADINGS}
        if is_first_retraining:
            previous_sections.pop(_TERMS_HEADING, None)
        card = merge_model_card(current, "".join(previous_sections.values()), new_card)
    write_text(root / CARD, card)
    write_text(root / _UNEDITED_CARD, new_card)
