"""Functions on the unevaluated entries of a config: reading, merging and traversal."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml

from ...errors import InputError, make_unknown_name_error

Entries = dict[str, Any]
PACKAGE_NAME = __name__.rsplit(".", 3)[0]
_PACKAGE_PREFIX = re.compile(r"^(scripts\.)?leanseg\.")


def read_yaml(path: Path) -> Entries:
    """Read a YAML or JSON config file."""
    try:
        content = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise InputError(f"{path}: not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(content, dict):
        raise InputError(f"{path}: a config must be a mapping of names to values.")
    return content


def retarget_config(node: Any, package: str) -> Any:
    """Return a copy of ``node`` with only JSON types, in which leanseg's ``_target_`` entries name ``package``."""
    if isinstance(node, Mapping):
        return {
            key: _PACKAGE_PREFIX.sub(f"{package}.", str(value))
            if str(key).endswith("_target_")
            else retarget_config(value, package)
            for key, value in node.items()
        }
    if isinstance(node, list | tuple):
        return [retarget_config(item, package) for item in node]
    if isinstance(node, np.generic):
        return node.item()
    if isinstance(node, os.PathLike):  # MONAI would evaluate these prefixes
        return f"./{node}" if str(node).startswith(("@", "$", "%")) else str(node)
    if node is None or isinstance(node, bool | int | float):
        return node
    if callable(node) or hasattr(node, "attach") or isinstance(node, torch.Tensor):
        raise InputError(
            f"A setting is a {type(node).__name__} object, which cannot be saved in the run's config. Describe it "
            "instead, as in {'_target_': 'monai.losses.DiceLoss', 'softmax': True}."
        )
    return str(node)


def split_id(entry_id: str) -> list[str]:
    """Split ``a#b``, ``a::b`` or ``a.b`` into its keys."""
    return re.split(r"#|::|\.", str(entry_id))


def merge_entries(entries: Entries, overrides: Mapping[str, Any]) -> None:
    """Apply ``overrides`` in place. As in MONAI, a key that starts with ``+`` extends a list or a mapping."""
    for entry_id, value in retarget_config(overrides, PACKAGE_NAME).items():
        keys = split_id(str(entry_id).removeprefix("+"))
        parent, key = _find_parent(entries, keys)
        previous = get_entry(entries, keys) if str(entry_id).startswith("+") else None
        if previous is None:
            parent[key] = value
        elif type(previous) is type(value) and isinstance(value, list | dict):
            parent[key] = previous + value if isinstance(value, list) else previous | value
        else:
            raise InputError(f"Setting {entry_id}: can only add a list to a list, or a mapping to a mapping.")


def get_entry(entries: Entries, keys: Sequence[str]) -> Any:
    """Return the entry at ``keys``, or ``None`` if there is none."""
    try:
        parent, key = _find_parent(entries, keys)
        return parent[key]
    except (InputError, KeyError):
        return None


def follow_reference(entries: Entries, node: Any) -> Any:
    """Return the top-level entry that a plain reference ``@name`` leads to. Any other ``node`` is returned itself."""
    for _ in entries:  # bounded, because references can be circular
        if not (isinstance(node, str) and node.startswith("@") and node[1:] in entries):
            break
        node = entries[node[1:]]
    return node


def find_references(node: Any) -> set[str]:
    """Return the top-level ids that the references and macros in ``node`` name."""
    return set(re.findall(r"[@%](\w+)", str(node)))


def find_reachable_ids(entries: Entries, root_ids: Iterable[str]) -> set[str]:
    """Return the existing ``root_ids`` and the top-level ids that they refer to, directly or indirectly."""
    reachable: set[str] = set()
    pending = set(root_ids) & entries.keys()
    while pending:
        reachable |= pending
        pending = (find_references([entries[name] for name in pending]) & entries.keys()) - reachable
    return reachable


def iterate_components(node: Any, node_id: str = "") -> Iterator[tuple[str, Entries]]:
    """Yield the id and the mapping of each component (a mapping with ``_target_``) in ``node``."""
    if isinstance(node, dict) and "_target_" in node:
        yield node_id, node
    for key, child in node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ():
        yield from iterate_components(child, f"{node_id}#{key}" if node_id else str(key))


def _find_parent(entries: Entries, keys: Sequence[str]) -> tuple[Any, Any]:
    """Return the container of the entry at ``keys``, and the entry's key or index in it."""
    node: Any = entries
    for depth, key in enumerate(keys):
        is_index = isinstance(node, list) and key.isdecimal() and int(key) < len(node)
        if not (is_index or isinstance(node, dict)):
            raise InputError(f"Setting {'#'.join(keys)}: '{keys[depth - 1]}' has no setting '{key}' inside it.")
        if depth == len(keys) - 1:
            break
        if not is_index and key not in node:
            candidates = ("#".join([*keys[:depth], name, *keys[depth + 1 :]]) for name in node)
            raise make_unknown_name_error("setting", "#".join(keys), candidates)
        node = follow_reference(entries, node[int(key) if is_index else key])
    return node, int(key) if is_index else key
