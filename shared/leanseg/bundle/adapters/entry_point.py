"""The base class of the components that a config's ``run`` entry calls."""

import sys
from typing import Any

import fire
from monai.bundle.scripts import update_kwargs

from ...errors import InputError, exit_on_error
from ...memory import reuse_freed_memory
from ..config.capture import MergedConfig, extract_entries
from ..config.location import get_bundle_directory
from ..config.parsing import Config
from ..migration import read_config_without_capture


class EntryPoint:
    """Adapts MONAI's runner to a command. Subclasses implement :meth:`execute`.

    Construction does no work and validates nothing, because MONAI Label constructs every entry of a config.

    Args:
        config: ``"@merged_config"``; see :mod:`~leanseg.bundle.config.capture`.
        arguments: read from the config by the command. ``Config.parse_settings`` refuses those that the subclass's
            signature does not name.
    """

    def __init__(self, config: MergedConfig | None = None, **arguments: Any) -> None:
        self._entries = extract_entries(config) if config else None

    def run(self) -> None:
        """Execute the command. A user error ends the process with a one-line message."""
        reuse_freed_memory()
        with exit_on_error():
            command_line = parse_runner_command_line()
            entries = self._entries or read_config_without_capture(command_line)
            init_id = command_line.get("init_id")
            if init_id and init_id not in entries:  # MONAI takes a stray word for init_id and ignores it
                raise InputError(f"'{init_id}' belongs to no setting. Put quotes around a path that has spaces.")
            self.execute(Config(entries, get_bundle_directory(entries.get("bundle_root"), entries.get("_meta_"))))

    def execute(self, config: Config) -> None:
        """Run the command that ``config`` describes. ``config.root`` is the bundle directory."""
        raise NotImplementedError


def parse_runner_command_line() -> dict[str, Any]:
    """Return the arguments of ``python -m monai.bundle run``, or an empty dictionary in any other process."""
    spec = getattr(sys.modules["__main__"], "__spec__", None)
    if getattr(spec, "name", None) != "monai.bundle.__main__" or sys.argv[1:2] != ["run"]:
        return {}
    arguments: dict[str, Any] = {}

    def collect_arguments(run_id: Any = None, init_id: Any = None, *_: Any, **options: Any) -> None:
        arguments.update(update_kwargs(options.pop("args_file", None), init_id=init_id, **options))

    fire.Fire(collect_arguments, sys.argv[2:])
    return arguments
