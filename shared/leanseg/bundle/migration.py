"""Read the formats of leanseg 0.3.0 and earlier."""

import copy
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ..data.planning.plan import Plan
from ..data.planning.split import Split
from ..errors import InputError
from .config.capture import CAPTURE_REFERENCE, CAPTURE_YAML
from .config.entries import PACKAGE_NAME, Entries, follow_reference, get_entry, merge_entries, retarget_config
from .outputs import FileRecord, OutputDirectory
from .runs.card_updates import split_sections

RECORD_FORMAT = 2
_PAIRED_NETWORKS = ("C2FCN", "C2FCNPlus", "SiamFCN", "ABDOCS")
_GENERATED_CARD_LINE = re.compile(r"\||There is no validation score\. Run|On the validation cases, which also")
_RUNNER_OPTIONS = ("run_id", "init_id", "final_id", "meta_file", "config_file", "logging_file")


def migrate_config(entries: Entries) -> None:
    """Upgrade a config in place. A config is old if its entry point has no ``config`` argument."""
    for node in (entries.get("network_def"), entries.get("inferer")):  # these find their bundle by its metadata
        if isinstance(node, dict) and str(node.get("_target_")).endswith((".bundle.load_network", ".PlanInferer")):
            node.setdefault("metadata", "@_meta_")
    for keys in (["evaluator"], ["train", "trainer"]):
        node = get_entry(entries, keys)
        if not (isinstance(node, dict) and "leanseg.bundle." in str(node.get("_target_")) and "config" not in node):
            continue
        node["config"] = CAPTURE_REFERENCE
        if keys[0] == "train":
            for overrides in entries.get("variants", {}).values():
                variant_entries = copy.deepcopy(entries)
                with suppress(InputError):  # an overlay may have removed an entry that the variant overrides
                    merge_entries(variant_entries, overrides)
                    overrides.update(_get_method_overrides(variant_entries))
            _migrate_method(entries)


def _get_class_name(entries: Entries, entry_id: str) -> str:
    node = follow_reference(entries, entries.get(entry_id))
    target = str(node.get("_target_")) if isinstance(node, dict) else ""
    return target.rpartition(".")[2] if "leanseg." in target else ""


def _get_method_overrides(entries: Entries) -> Entries:
    """Old methods omitted the paper's loss if the network could not use it. The config must now say so."""
    method_name, network_name = _get_class_name(entries, "method"), _get_class_name(entries, "network")
    method = entries.get("method", {})
    if not network_name:
        return {}
    if method_name == "Pairwise" and not method.get("fusion") and network_name not in _PAIRED_NETWORKS:
        return {"method.proxy_loss": None}
    if method_name == "JointLoss" and network_name != "TwoHeads":
        return {"method.segment_loss": None}
    if method_name == "Capsules" and network_name != "ConvCaps":
        arguments = {name: method[name] for name in ("_mode_", "loss", "foreground") if name in method}
        target = method["_target_"].replace("Capsules", "Supervised")
        return {"method": {"_target_": target, "batch_size": method.get("batch_size", 4), **arguments}}
    return {}


def _migrate_method(entries: Entries) -> None:
    merge_entries(entries, _get_method_overrides(entries))
    if entries.get("planner", {}).get("keep_largest") is True:
        entries["planner"]["keep_largest"] = "auto"  # true let the data decide
    if _get_class_name(entries, "network") == "ConvCaps":
        entries["optimizer"].pop("encoder_rate", None)  # it had no effect on this network


def read_config_without_capture(command_line: Mapping[str, Any]) -> dict[str, Any]:
    """Merge the config files and overrides of MONAI's command line, for an entry point that has no ``config``."""
    if "config_file" not in command_line:
        raise InputError(
            f'This config is from leanseg 0.3.0 or earlier. Add config: "{CAPTURE_REFERENCE}" to its train#trainer or '
            f"evaluator, and append these lines to the file:\n{CAPTURE_YAML}"
        )
    from monai.bundle import ConfigParser  # prediction imports this module, and must not import MONAI

    parser = ConfigParser(ConfigParser.load_config_files(command_line["config_file"]))
    parser.update({name: value for name, value in command_line.items() if name not in _RUNNER_OPTIONS})
    return parser.get()


def migrate_run_record(record: dict[str, Any]) -> dict[str, Any]:
    """Return the content of ``run.json`` with the keys and the recipe of the current format."""
    if "format_version" in record:
        return record
    return {"format_version": 1, "start": "not recorded"} | record | {"recipe": _migrate_recipe(record["recipe"])}


def _migrate_recipe(recipe: Entries) -> Entries:
    recipe = retarget_config(recipe, PACKAGE_NAME)
    _migrate_method(recipe)
    return retarget_config(recipe, "leanseg") | {"patch_transforms": None}


def restore_split(split: Split, record: Mapping[str, Any]) -> Split:
    """Return the split that an old run was started with, because cases are now grouped into patients differently."""
    cases = {case.digest + case.label.digest: case for case in split.training + split.validation if case.label}
    sections = {name: record["cases"][name] for name in ("training", "validation")}
    if record["format_version"] > 1 or cases.keys() != {*sections["training"], *sections["validation"]}:
        return split
    return replace(split, **{name: [cases[digest] for digest in digests] for name, digests in sections.items()})


def has_inherited_reference(plan: Plan, record: Mapping[str, Any]) -> bool:
    """Return whether ``plan.reference`` is the one that the run started with. Old runs copied it from ``init_from``."""
    return plan.model_dump(mode="json")["reference"] == record["plan"].get("reference")


def infer_generated_card(current: str, new_generated: str) -> str:
    """Return the generated part of the card ``current`` of an old run, which kept no copy of it.

    Only the tables and sentences that describe the run's progress count as generated, so all other text is kept.
    """
    old_sections = dict(split_sections(current))
    sections = dict(split_sections(new_generated))
    for heading in ("## Training", "## Scores"):
        lines = old_sections.get(heading, "").splitlines()
        sections[heading] = "\n".join([heading, *filter(_GENERATED_CARD_LINE.match, lines)]) + "\n"
    return "".join(sections.values())


def adopt_comparison_outputs(outputs: OutputDirectory, names: Iterable[str]) -> None:
    """Record the result files of a finished comparison from before output directories had a manifest."""
    if not outputs.records and (outputs.root / "verdict.txt").is_file() and (outputs.root / "runs").is_dir():
        for name in names:
            if (outputs.root / name).is_file():
                outputs.record_file(name, FileRecord(kind="comparison"))


def is_same_comparison_entry(saved: Any, expected: Any) -> bool:
    """Compare two values of ``comparison.json``. Old recipes had no ``patch_transforms``, and had unused entries."""
    if isinstance(saved, list) and saved and isinstance(saved[0], dict) and "patch_transforms" not in saved[0]:
        saved = [{name: _migrate_recipe(saved[0]).get(name) for name in expected[0]}, *saved[1:]]
    return saved == expected
