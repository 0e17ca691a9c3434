"""The content of ``run.json``: what a run was started with, so that it can be resumed only with the same."""

from collections.abc import Mapping, Sequence
from typing import Any

from ...data.planning.fingerprint import CaseFingerprint
from ...engine.training.trainer import STEPS_PER_EPOCH
from ...errors import InputError
from ..config.entries import find_reachable_ids, get_entry, retarget_config
from ..config.parsing import Config
from ..config.settings import LABEL_SETTINGS, PATH_SETTINGS, TrainingSettings
from ..migration import RECORD_FORMAT
from .preparation import TrainingSetup

DEFAULT_MINUTES = 10
_RECIPE_COMPONENTS = ("planner", "augment", "network", "method", "optimizer", "patch_transforms")
_SESSION_SETTINGS = (
    *PATH_SETTINGS,
    *LABEL_SETTINGS,  # their effect is in the digests of the labels
    *("device", "cuda_graphs", "resume", "overwrite", "max_minutes", "max_steps", "pretrained"),
)


def get_recipe(config: Config, settings: TrainingSettings) -> dict[str, Any]:
    """Return the entries that determine the trained weights, apart from the data and the budget."""
    entries = config.entries | settings.model_dump(mode="json")
    entries["patch_transforms"] = get_entry(entries, ["train", "transforms"]) or None
    names = find_reachable_ids(entries, (*_RECIPE_COMPONENTS, *TrainingSettings.model_fields)) - set(_SESSION_SETTINGS)
    return retarget_config({name: value for name, value in entries.items() if name in names}, "leanseg")


def get_case_digests(sections: Mapping[str, Sequence[CaseFingerprint]]) -> dict[str, list[str]]:
    """Return a digest of the image and label of each case, by section."""
    return {
        section: [case.digest + (case.label.digest if case.label else "") for case in fingerprints]
        for section, fingerprints in sections.items()
    }


def build_run_record(
    config: Config, settings: TrainingSettings, setup: TrainingSetup, saved_run: Mapping[str, Any] | None
) -> dict[str, Any]:
    """Return the record of a run.

    Args:
        config: the config with its variant applied.
        saved_run: the record of the run to resume. Its recipe and cases must match, and its plan is kept. Its budget
            applies unless ``settings`` has one.
    """
    recipe, cases = get_recipe(config, settings), get_case_digests(vars(setup.split))
    budget = {"max_steps": settings.max_steps, "max_minutes": settings.max_minutes}
    if get_entry(config.entries, ["train", "trainer", "max_epochs"]):
        budget["max_steps"] = config.build("train#trainer#max_epochs") * STEPS_PER_EPOCH
    if not any(budget.values()):
        budget = saved_run["budget"] if saved_run else {"max_steps": None, "max_minutes": DEFAULT_MINUTES}
    record = {"format_version": RECORD_FORMAT, "budget": budget, "recipe": recipe, "cases": cases}
    if saved_run is None:
        return record | {"plan": setup.plan.model_dump(mode="json") | {"reference": None}}
    for name, saved_value in saved_run["recipe"].items():
        if recipe.get(name, saved_value) != saved_value:
            raise InputError(
                f"{settings.output_dir}: was started with {name}={saved_value}. Resume with the same settings, or "
                "name that directory as the bundle to train from."
            )
    if cases != saved_run["cases"]:
        raise InputError(
            f"{settings.output_dir}: was started on other cases or labels. Use --init_from and a new directory."
        )
    kept = {name: saved_run[name] for name in ("format_version", "start")}
    return record | kept | {"plan": saved_run["plan"] | {"reference": None}}
