"""Refuse the config entries that a command would otherwise ignore."""

from collections.abc import Collection, Iterable

from ...errors import InputError, make_unknown_name_error
from .entries import Entries, find_reachable_ids, get_entry, iterate_components, split_id
from .settings import Settings, TrainingSettings

WORKFLOW_STEPS = ("initialize", "run", "finalize")
_RUNNER_ENTRIES = ("bundle_root", "imports", *WORKFLOW_STEPS, "training", "evaluation", "inference", "_desc_")
_SECTION_KEYS = {
    "train": ("dataset", "handlers", "inferer", "trainer", "transforms"),
    "train#dataset": ("data",),
    "validate": ("dataset", "handlers"),
    "validate#dataset": ("data",),
}


def find_used_ids(entries: Entries, settings_type: type[Settings]) -> set[str]:
    """Return the top-level ids that the command with this ``settings_type`` reads, directly or by reference."""
    return find_reachable_ids(entries, (*_RUNNER_ENTRIES, *settings_type.model_fields, *settings_type.consumed_entries))


def check_unused_entries(
    entries: Entries, unused_ids: Iterable[str], defaults: Collection[Entries], setting_names: Iterable[str]
) -> None:
    """Refuse ``unused_ids``, except those that still have the value of one of the bundle's own configs.

    Args:
        entries: the merged config.
        unused_ids: the top-level ids that the command does not read.
        defaults: the bundle's ``train.yaml``, with and without its ``paper.yaml``.
        setting_names: the names to suggest for a misspelled id.
    """
    for name in sorted(unused_ids):
        values = [default[name] for default in defaults if name in find_used_ids(default, TrainingSettings)]
        if entries[name] in values:
            continue
        if values:
            raise InputError(f"Setting '{name}' has no effect: no entry that this command uses refers to @{name}.")
        components = [(key, node) for key, node in iterate_components(entries) if "#" not in key]
        nested_ids = [f"{key}#{name}" for key, node in components if name in node and key != name]
        raise make_unknown_name_error("setting", name, nested_ids or setting_names)


def check_training_sections(entries: Entries) -> None:
    """Refuse the entries of ``train`` and ``validate`` that training does not read."""
    for section_id, keys in _SECTION_KEYS.items():
        section = get_entry(entries, split_id(section_id)) or {}
        if not isinstance(section, dict):
            raise InputError(f"Setting {section_id}: must be a mapping with the keys {', '.join(keys)}.")
        for key in sorted(section.keys() - set(keys)):
            raise InputError(
                f"Setting '{section_id}#{key}' is not supported. '{section_id}' takes only {', '.join(keys)}: the plan "
                "determines preprocessing and validation. Add patch transforms under train#transforms."
            )
    inferer = get_entry(entries, ["train", "inferer"]) or {"_target_": "SimpleInferer"}
    if inferer not in ({"_target_": f"{module}SimpleInferer"} for module in ("", "monai.inferers.")):
        raise InputError(
            "Setting train#inferer must stay SimpleInferer: each method calls the network on whole patches. "
            "Use planner#patch and planner#overlap for sliding-window prediction."
        )
