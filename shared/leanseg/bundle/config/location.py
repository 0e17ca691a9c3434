"""Locate the bundle that a running config belongs to."""

import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...errors import InputError
from ..archive import METADATA
from ..catalog import PACKAGE
from .capture import restore_hash_characters


def get_bundle_directory(bundle_root: str | Path | None, metadata: Mapping[str, Any] | None = None) -> Path:
    """Return the directory of the bundle whose config MONAI is evaluating.

    Args:
        bundle_root: the config's ``bundle_root``. If it is set, it is the result.
        metadata: the config's ``@_meta_``. The result is the first candidate with this ``metadata.json``. Candidates
            are ``sys.path[1]``, where ``ConfigWorkflow.run`` puts the bundle, the current directory, and the bundle
            that contains this copy of the package.
    """
    if bundle_root:
        return Path(restore_hash_characters(str(bundle_root))).expanduser()
    for directory in (Path(sys.path[1]), Path(), PACKAGE.parents[1]):
        path = directory / METADATA
        if path.is_file() and (not metadata or _is_same_metadata(json.loads(path.read_bytes()), metadata)):
            return directory.absolute()
    raise InputError("Cannot locate the bundle of this config. Set bundle_root to the directory that has 'configs'.")


def _is_same_metadata(stored: Mapping[str, Any], loaded: Mapping[str, Any]) -> bool:
    return restore_hash_characters(stored) == restore_hash_characters(dict(loaded))
