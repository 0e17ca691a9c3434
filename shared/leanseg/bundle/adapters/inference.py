"""The entry points of the inference and evaluation configs."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from monai.transforms import Compose
from torch import nn

from ...commands.evaluate import run_evaluation
from ...commands.predict import run_prediction
from ...engine.devices import choose_device
from ...engine.weights import load_state_dict_strictly, load_tensors
from ...errors import InputError, exit_on_error, make_unknown_name_error
from ..config.capture import MergedConfig
from ..config.entries import find_reachable_ids, read_yaml
from ..config.location import get_bundle_directory
from ..config.parsing import Config, SettingsT
from ..config.settings import InferenceSettings, LabelSettings
from ..files import WEIGHTS, load_plan, load_plan_and_network
from ..inference_json import FORWARDED_ENTRIES, INFERENCE_YAML
from .entry_point import EntryPoint, parse_runner_command_line
from .pipeline import Pipeline, PipelinePredictor, Transform, list_transforms
from .serving import LoadScand, PlanInferer, find_bundle_directory, load_network

_RUN_ENTRIES = {*InferenceSettings.model_fields, "bundle_root", "evaluator", "run", "inference"}
_DATASETS: list[dict[str, Any]] = [
    {"_target_": name, "data": [], "transform": "@preprocessing"} for name in ("Dataset", "monai.data.Dataset")
]
_OWN_ARGUMENTS = {"bundle_root": "@bundle_root", "metadata": "@_meta_"}


class Infer(EntryPoint):
    """Segment ``input`` with the config's network, preprocessing, inferer and postprocessing.

    Args:
        config: ``"@merged_config"``.
        is_json: set by ``inference.json``. JSON cannot express ``merged_config``, so the command line is read instead.
    """

    def __init__(self, config: MergedConfig | None = None, is_json: bool = False, **arguments: Any) -> None:
        super().__init__(config)
        self._is_json = is_json

    def run(self) -> None:
        with exit_on_error():
            if self._is_json and not parse_runner_command_line():
                raise InputError(f"inference.json runs only from the command line. From Python, run {INFERENCE_YAML}.")
        super().run()

    def execute(self, config: Config) -> None:
        if self._is_json:
            config = _merge_with_inference_yaml(config)
        settings = _validate_config(config, InferenceSettings)
        source, out = (
            settings.get_single_path("input", "dataset_dir", "datalist"),
            settings.get_single_path("output_dir"),
        )
        predictor, customization = _build_predictor(config, settings.device)
        run_prediction(predictor, config.root, source, out, customization=customization, rtstruct=settings.rtstruct)


class Evaluate(EntryPoint):
    """Score the pipeline of the bundle's ``inference.yaml``. This config's own entries replace those of that file."""

    def execute(self, config: Config) -> None:
        config = _merge_with_inference_yaml(config)
        settings = _validate_config(config, LabelSettings)
        data, out = settings.get_single_path("dataset_dir", "datalist"), settings.get_single_path("output_dir")
        predictor, customization = _build_predictor(config, settings.device)
        run_evaluation(
            predictor,
            config.root,
            data,
            out,
            customization=customization,
            empty_slices=settings.empty_slices,
            structures=settings.structures,
        )


def load_inference_entry(name: str, bundle_root: str | Path | None = None, metadata: Any = None) -> Any:
    """Build an entry of ``inference.json`` from the bundle's ``inference.yaml``.

    MONAI Label would pass a stock inferer the raw image and pass postprocessing a mask without a channel axis, so the
    returned ``inferer`` applies both itself.

    Args:
        name: ``network_def``, ``preprocessing`` or ``inferer``.
        bundle_root: the bundle directory.
        metadata: the config's ``@_meta_``, which identifies the bundle if ``bundle_root`` is not set.
    """
    if name not in FORWARDED_ENTRIES:
        raise make_unknown_name_error("inference entry", name, FORWARDED_ENTRIES)
    if name == "network_def" and not find_bundle_directory(bundle_root, metadata):
        return load_network(bundle_root, metadata)
    root = get_bundle_directory(bundle_root, metadata)
    config = Config(read_yaml(root / INFERENCE_YAML), root)
    _validate_config(config, InferenceSettings)
    if name == "network_def":
        return _build_custom_network(config) or load_network(root)
    pipeline = _build_pipeline(config)
    if name == "preprocessing":
        return Compose([LoadScand("image"), *pipeline.preprocessing])
    return PlanInferer(root, pipeline=replace(pipeline, preprocessing=()))


def _merge_with_inference_yaml(config: Config) -> Config:
    """Return ``config`` with the pipeline entries of ``inference.yaml`` that it does not define itself."""
    path = config.root / INFERENCE_YAML
    inherited = Config(read_yaml(path), config.root).entries if path.is_file() else {}
    entries = {name: value for name, value in inherited.items() if name not in _RUN_ENTRIES}
    for name, value in config.entries.items():
        if name == "imports":
            entries[name] = [*entries.get(name, []), *value]
        elif name not in FORWARDED_ENTRIES or not _has_target(config, name, "load_inference_entry"):
            entries[name] = value
    return Config(entries, config.root)


def _validate_config(config: Config, settings_type: type[SettingsT]) -> SettingsT:
    """Refuse the entries that prediction cannot use, and return the settings."""
    entries = config.entries
    if entries.pop("handlers", None) or "val_handlers" in entries.get("evaluator", {}):
        raise InputError(
            "'handlers' and --tracking apply only to training: prediction has no ignite engine to attach them to. "
            "leanseg loads the weights and writes the masks and scores itself."
        )
    if entries.get("dataset") not in (None, *_DATASETS):
        raise InputError(
            "Config entry 'dataset' cannot be changed, because leanseg finds and reads the scans itself. Give "
            "--dataset_dir or --datalist, and add transforms to 'preprocessing'."
        )
    settings = config.parse_settings(settings_type)
    for name, target in (("network_def", "load_network"), ("inferer", "PlanInferer")):
        for key, value in entries[name].items() if _has_target(config, name, target) else ():
            if not key.startswith("_") and value != _OWN_ARGUMENTS.get(key):
                raise InputError(f"Setting {name}#{key} cannot be changed. Use --bundle_root to select another bundle.")
    return settings


def _build_predictor(config: Config, device: str) -> tuple[PipelinePredictor, str]:
    """Return the predictor, and the JSON of the entries that define it if it is not the default one."""
    pipeline, custom_network = _build_pipeline(config), _build_custom_network(config)
    plan, network = (load_plan(config.root), custom_network) if custom_network else load_plan_and_network(config.root)
    predictor = PipelinePredictor(plan, network, choose_device(device), pipeline)
    if not (custom_network or pipeline.preprocessing or pipeline.inferer or pipeline.postprocessing):
        return predictor, ""
    names = find_reachable_ids(config.entries, (*FORWARDED_ENTRIES, "postprocessing")) - _RUN_ENTRIES
    return predictor, json.dumps({name: config.entries[name] for name in sorted(names)})


def _build_pipeline(config: Config) -> Pipeline:
    inferer = None if _has_target(config, "inferer", "PlanInferer") else _build_entry(config, "inferer")
    if not (inferer is None or callable(inferer)):
        raise InputError(f"Config entry 'inferer': expected a MONAI inferer, but received a {type(inferer).__name__}.")
    postprocessing = list_transforms("postprocessing", _build_entry(config, "postprocessing"), "pred")
    return Pipeline(_build_preprocessing(config), inferer, postprocessing)


def _build_preprocessing(config: Config) -> list[Transform]:
    """Return the transforms that follow ``LoadScand``."""
    transforms = list_transforms("preprocessing", _build_entry(config, "preprocessing"), "image")
    if any(isinstance(transform, LoadScand) for transform in transforms[1:]):
        raise InputError("Config entry 'preprocessing': leanseg.bundle.LoadScand must be the first transform.")
    return [transform for transform in transforms if not isinstance(transform, LoadScand)]


def _build_custom_network(config: Config) -> nn.Module | None:
    """Return ``network_def`` with the bundle's weights, or ``None`` if it is the plan's network."""
    network = None if _has_target(config, "network_def", "load_network") else _build_entry(config, "network_def")
    if network is None:
        return None
    if not isinstance(network, nn.Module):
        raise InputError(f"Config entry 'network_def': expected a torch module, but received {type(network).__name__}.")
    load_plan(config.root)
    try:
        load_state_dict_strictly(network, load_tensors(config.root / WEIGHTS), WEIGHTS)
    except InputError as error:
        raise InputError(
            f"Config entry 'network_def' cannot load the bundle's weights. To use another network, train it. {error}"
        ) from error
    return network.eval()


def _build_entry(config: Config, name: str) -> Any:
    return None if config.entries.get(name) in (None, "null") else config.build(name)


def _has_target(config: Config, name: str, component_name: str) -> bool:
    """Return whether the entry ``name`` is this package's ``bundle.<component_name>``."""
    entry = config.entries.get(name)
    return isinstance(entry, dict) and f"leanseg.bundle.{component_name}" in str(entry.get("_target_"))
