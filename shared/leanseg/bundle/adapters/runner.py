"""The entry point of ``train.yaml``."""

from typing import Any

from ...commands.train import run_training
from ..config.capture import MergedConfig
from ..config.entries import get_entry
from ..config.parsing import Config
from ..runs.handlers import DeferredEvents
from .entry_point import EntryPoint
from .retraining import retrain_bundle


class Train(EntryPoint, DeferredEvents):
    """Trains as the config describes. ``add_event_handler`` registers handlers for the trainer that ``run`` creates.

    Args:
        config: ``"@merged_config"``.
        max_epochs: a budget in epochs of 50 steps, which MONAI Label sets. It replaces ``max_steps``.
    """

    def __init__(self, config: MergedConfig | None = None, max_epochs: int | None = None, **arguments: Any) -> None:
        EntryPoint.__init__(self, config)
        DeferredEvents.__init__(self)
        self._has_run = False

    def execute(self, config: Config) -> None:
        if self._has_run:  # MONAI Label's empty run_id also evaluates the copies of ``run`` in config_copy
            return
        self._has_run = True
        is_listed = get_entry(config.entries, ["train", "dataset", "data"]) is not None
        if is_listed and config.entries.get("output_dir") is None:
            retrain_bundle(config)
        else:
            config.check_overrides_take_effect()
            run_training(config, handlers=[self])
