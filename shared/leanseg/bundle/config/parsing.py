"""A bundle's merged config: validation of its entries, and construction of its components."""

import copy
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import yaml
from monai.bundle import ConfigParser, ConfigWorkflow
from monai.bundle.utils import DEFAULT_EXP_MGMT_SETTINGS

from ...errors import InputError, make_unknown_name_error
from ..migration import migrate_config
from .capture import CAPTURE_KEYS
from .components import defer_stock_components, get_locator, validate_arguments
from .entries import PACKAGE_NAME, Entries, iterate_components, merge_entries, read_yaml, retarget_config
from .settings import Settings, TrainingSettings
from .usage import check_training_sections, check_unused_entries, find_used_ids
from .variants import apply_variant, check_variant_conflicts

SettingsT = TypeVar("SettingsT", bound=Settings)
Overlay = str | Path | Mapping[str, Any]
"""``"paper"`` for the bundle's ``paper.yaml``, the path of a config file, or the entries themselves."""


def parse_overrides(flags: Mapping[str, str]) -> Entries:
    """Parse the lists and mappings among command-line values as YAML. Other values are converted on validation."""
    try:
        return {name: yaml.safe_load(text) if text.startswith(("[", "{")) else text for name, text in flags.items()}
    except yaml.YAMLError as error:
        raise InputError(f"A setting is not a valid list or mapping: {' '.join(str(error).split())}") from error


class Config:
    """A config with its overlays and overrides merged.

    Args:
        entries: the unevaluated entries, which are copied.
        root: the directory of the bundle that the config belongs to.
    """

    def __init__(self, entries: Mapping[str, Any], root: Path) -> None:
        entries = {name: value for name, value in entries.items() if name not in ("_meta_", *CAPTURE_KEYS)}
        self.entries: Entries = retarget_config(entries, PACKAGE_NAME)
        self.root = root
        self._parser: ConfigParser | None = None
        migrate_config(self.entries)
        defer_stock_components(self.entries)

    @classmethod
    def read(cls, root: Path, overlays: Sequence[Overlay] = (), overrides: Mapping[str, Any] = {}) -> "Config":
        """Merge a bundle's ``train.yaml``, ``overlays`` and ``overrides`` as MONAI's runner does.

        ``a.b`` and ``a#b`` both name a nested entry. The override ``tracking`` is the runner's ``--tracking``.
        """
        entries: Entries = {}
        for layer in (root / "configs" / "train.yaml", *overlays):
            if not isinstance(layer, Mapping):
                layer = read_yaml(root / "configs" / "paper.yaml" if layer == "paper" else Path(layer).expanduser())
            merge_entries(entries, layer)
        merge_entries(entries, overrides)
        if tracking := entries.pop("tracking", None):
            if tracking not in DEFAULT_EXP_MGMT_SETTINGS and not Path(tracking).is_file():
                raise make_unknown_name_error("tracking backend", tracking, DEFAULT_EXP_MGMT_SETTINGS)
            settings = copy.deepcopy(DEFAULT_EXP_MGMT_SETTINGS.get(tracking)) or read_yaml(Path(tracking))
            entries["save_execute_config"] = False  # the run saves its own config
            ConfigWorkflow.patch_bundle_tracking(ConfigParser(entries), settings)
        return cls(entries, root)

    def parse_settings(self, settings_type: type[SettingsT]) -> SettingsT:
        """Refuse unused entries and invalid values, then return the typed settings."""
        used_ids = find_used_ids(self.entries, settings_type)
        self._check_unused_entries(used_ids, settings_type)
        if issubclass(settings_type, TrainingSettings):
            check_training_sections(self.entries)
        self._validate_components(used_ids)
        values = {name: self.entries[name] for name in settings_type.model_fields if name in self.entries}
        return settings_type.parse(
            {name: self.build(name) if str(value).startswith(("@", "$")) else value for name, value in values.items()}
        )

    def check_overrides_take_effect(self) -> None:
        """Refuse a changed entry that only other variants use, or that the selected variant replaces."""
        variant = self.parse_settings(TrainingSettings).variant
        variants = {variant: self.entries.get("variants", {}).get(variant)}
        self._check_unused_entries(
            find_used_ids(self.entries | {"variants": variants}, TrainingSettings), TrainingSettings
        )
        if variant != "default":
            check_variant_conflicts(self.entries, variant, self._defaults)

    def select_variant(self, name: str) -> "Config":
        """Return the config with the overrides of the variant ``name``, whose keys are ids like ``method.fusion``."""
        config = Config(apply_variant(self.entries, name), self.root)
        config._validate_components(find_used_ids(config.entries | {"variants": {}}, TrainingSettings))
        return config

    def build(self, entry_id: str, objects: Mapping[str, Any] = {}) -> Any:
        """Evaluate an entry.

        Args:
            entry_id: such as ``planner`` or ``train#handlers``.
            objects: existing objects by id, which references to those ids evaluate to.
        """
        parser = self._create_parser(objects) if objects or self._parser is None else self._parser
        if not objects:
            self._parser = parser
        try:
            return parser.get_parsed_content(entry_id)
        except Exception as error:
            cause: BaseException = error  # MONAI wraps the original error several times
            while cause.__cause__ and not isinstance(cause, InputError):
                cause = cause.__cause__
            raise InputError(
                f"Config entry '{entry_id}': {(str(cause).strip() or repr(cause)).splitlines()[0]}"
            ) from error

    def _create_parser(self, objects: Mapping[str, Any]) -> ConfigParser:
        parser = ConfigParser(copy.deepcopy(self.entries) | {"bundle_root": str(self.root), "merged_config": None})
        parser.locator = get_locator()
        parser.update(dict(objects))
        return parser

    @cached_property
    def _defaults(self) -> list[Entries]:
        """The entries of the bundle's own ``train.yaml``, without and with its ``paper.yaml``."""
        files = [self.root / "configs" / name for name in ("train.yaml", "paper.yaml")]
        return [Config.read(self.root, files[1 : index + 1]).entries for index in (0, 1) if files[index].is_file()]

    def _check_unused_entries(self, used_ids: set[str], settings_type: type[Settings]) -> None:
        if unused_ids := self.entries.keys() - used_ids:
            check_unused_entries(self.entries, unused_ids, self._defaults, {*used_ids, *settings_type.model_fields})

    def _validate_components(self, used_ids: set[str]) -> None:
        for name in [name for name in self.entries if name in used_ids and name != "variants"]:
            for component_id, node in iterate_components(self.entries[name], name):
                validate_arguments(self.entries, component_id, node)
