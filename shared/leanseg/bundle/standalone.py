"""Write the files that let a bundle run where leanseg is not installed."""

import shutil
from pathlib import Path

import yaml

from ..io import copy_file, write_text
from ..networks.imagenet import is_local_file
from .catalog import PACKAGE
from .config.capture import CAPTURE_REFERENCE, CAPTURE_YAML
from .config.entries import Entries, read_yaml, retarget_config
from .config.parsing import Config
from .config.settings import LABEL_SETTINGS, PATH_SETTINGS, TrainingSettings
from .config.usage import find_used_ids
from .files import CARD, METADATA, PLAN, WEIGHTS
from .inference_json import INFERENCE_JSON, build_inference_json

VENDORED = "scripts.leanseg"
_EXTEND_SYS_PATH = "$sys.path.append(@bundle_root or '.')"
_RESET_SETTINGS = {
    **dict.fromkeys(PATH_SETTINGS + LABEL_SETTINGS),
    "resume": False,
    "overwrite": False,
    "device": "auto",
}


def write_standalone(config: Config, root: Path) -> None:
    """Write the configs, the license, the requirements and a copy of the package to the directory ``root``.

    ``train.yaml`` gets the entries of ``config``, without the budget and the settings that describe the data.
    """
    source = config.root
    write_vendored_config(_get_reusable_entries(config), root / "configs" / "train.yaml")
    for name in ("configs/evaluate.yaml", "configs/inference.yaml", "configs/paper.yaml"):
        if (source / name).is_file():
            write_vendored_config(Config(read_yaml(source / name), source).entries, root / name)
    write_text(root / INFERENCE_JSON, build_inference_json(is_vendored=True))
    for name in (METADATA, "configs/logging.conf", "LICENSE"):
        copy_file(source / name, root / name)
    copy_file(PACKAGE / "requirements.txt", root / "requirements.txt")
    package_copy = root / "scripts" / "leanseg"
    if package_copy.resolve() != PACKAGE:
        ignore = shutil.ignore_patterns("__pycache__", "_bundles", ".*")
        shutil.copytree(PACKAGE, package_copy, ignore=ignore, copy_function=shutil.copyfile, dirs_exist_ok=True)
    (root / "scripts" / "__init__.py").touch()


def write_vendored_config(entries: Entries, path: Path) -> None:
    """Write ``entries`` as YAML without paths, with ``_target_`` entries that name the bundle's own package copy."""
    entries = retarget_config(entries, VENDORED)
    entries |= {name: value for name, value in _RESET_SETTINGS.items() if name in entries}
    if is_local_file(str(entries.get("pretrained"))):
        entries["pretrained"] = None
    if "run" in entries:  # MONAI adds the bundle to sys.path for ``run``, but not for its other commands
        entries["imports"] = list(dict.fromkeys(["$import sys", *entries.get("imports", [])]))
        for node in (entries.get("network_def"), entries.get("evaluator"), entries.get("train", {}).get("trainer")):
            if isinstance(node, dict):
                node["_requires_"] = _EXTEND_SYS_PATH
    text = yaml.safe_dump(entries, sort_keys=False, default_flow_style=None, width=120)
    write_text(path, text + CAPTURE_YAML * (CAPTURE_REFERENCE in text))


def copy_bundle(source: Path, root: Path, trained: bool = True) -> None:
    """Write a standalone copy of a bundle, without its training records and its handlers, which can contain paths.

    Args:
        source: the bundle's directory.
        root: the directory of the copy.
        trained: also copy the weights, the plan and the model card.
    """
    config = Config.read(source)
    for section in ("train", "validate"):
        config.entries.get(section, {}).pop("handlers", None)
    write_standalone(config, root)
    for name in (PLAN, WEIGHTS, CARD):
        if trained and (source / name).is_file():
            copy_file(source / name, root / name)


def _get_reusable_entries(config: Config) -> Entries:
    """Return the entries of ``config`` that also apply to a later run on other data."""
    entries = retarget_config(config.entries, VENDORED)
    entries |= {"max_minutes": None, "max_steps": None}  # an inherited limit would end the next run early
    train = entries["train"]
    for section in (train, entries.setdefault("validate", {})):
        section["dataset"] = {"data": None}
    train["trainer"]["max_epochs"] = None
    handlers = train.get("handlers") or []
    if isinstance(handlers, list):  # --tracking adds this handler again
        train["handlers"] = [
            node for node in handlers if not ("MLFlowHandler" in str(node) and "@is_not_rank0" in str(node))
        ]
    used_ids = find_used_ids(entries, TrainingSettings)
    return {name: value for name, value in entries.items() if name in used_ids}
