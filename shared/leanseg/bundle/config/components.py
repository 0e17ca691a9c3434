"""Validate the arguments of a config's components, and adapt stock networks and optimizers."""

import inspect
import re
from contextlib import suppress
from functools import cache
from pydoc import locate
from typing import Annotated, Any, get_args, get_origin, get_type_hints

import torch
from monai.bundle import ComponentLocator, ConfigComponent
from pydantic import PydanticSchemaGenerationError, TypeAdapter, ValidationError

from ...errors import InputError, make_unknown_name_error
from .entries import PACKAGE_NAME, Entries, find_reachable_ids, follow_reference, iterate_components, retarget_config

get_locator = cache(ComponentLocator)  # building its table of MONAI's classes is slow


def defer_stock_components(entries: Entries) -> None:
    """Give the network and a ``torch.optim`` optimizer ``_mode_: callable``, in place.

    The network is built once the plan has determined its channels, and the optimizer once the method exists.
    """
    if match := re.fullmatch(r"\$(@\w+)\.to\(@device\)", str(entries.get("network"))):
        entries["network"] = match[1]
    network_ids = find_reachable_ids(entries, ["network"])
    for _, node in iterate_components([entries[name] for name in network_ids]):
        node["_mode_"] = "callable"
    node = follow_reference(entries, entries.get("optimizer"))
    if not (isinstance(node, dict) and "_target_" in node) or is_package_component(node):
        return
    target = locate_target("optimizer", node)
    if inspect.isclass(target) and issubclass(target, torch.optim.Optimizer):
        params = node.pop("params", None)
        if params not in (None, *(f"$@{name}.parameters()" for name in network_ids)):
            raise InputError(
                f"Setting optimizer#params={params!r}: the optimizer receives all trainable parameters of the method. "
                "Remove params, or write '$@network.parameters()'."
            )
        node["_mode_"] = "callable"


def validate_arguments(entries: Entries, component_id: str, node: Entries) -> None:
    """Refuse unknown arguments of the component ``node``, and convert its plain values to their types in place."""
    target = locate_target(component_id, node)
    is_internal = is_package_component(node)
    try:
        parameters = inspect.signature(target).parameters
    except (TypeError, ValueError):  # a built-in without a signature
        return
    names = [name for name, parameter in parameters.items() if parameter.kind != parameter.VAR_KEYWORD]
    accepts_any_name = not is_internal and len(names) < len(parameters)
    function = target.__init__ if inspect.isclass(target) else target
    has_hints = getattr(function, "__module__", "").startswith(PACKAGE_NAME)
    hints = get_type_hints(function, include_extras=True) if has_hints else {}
    for name, value in node.items():
        setting_id = f"{component_id}#{name}"
        if name in ConfigComponent.non_arg_keys:
            continue
        if name not in names and not accepts_any_name:
            raise make_unknown_name_error("setting", setting_id, (f"{component_id}#{known}" for known in names))
        parent, key = node, name
        if isinstance(value, str) and value.startswith("@") and value[1:] in entries:
            parent, key, setting_id, value = entries, value[1:], value[1:], entries[value[1:]]
        if re.search(r"_target_|(^|')[@$%]", str(value)):
            continue
        if name in hints:
            parent[key] = _convert_value(value, hints[name], setting_id)
        elif name not in parameters or not _accepts_only_text(parameters[name]):
            parent[key] = _parse_literals(value)


def _accepts_only_text(parameter: inspect.Parameter) -> bool:
    type_names = set(re.findall(r"\w+", str(parameter.annotation)))
    return bool(type_names & {"str", "Path", "PathLike", "KeysCollection"}) and not type_names & {
        "int",
        "float",
        "bool",
    }


def is_package_component(node: Entries) -> bool:
    """Return whether the ``_target_`` of ``node`` is in leanseg."""
    return node["_target_"].startswith(f"{PACKAGE_NAME}.")


def locate_target(component_id: str, node: Entries) -> Any:
    """Import the ``_target_`` of ``node``, which is a dotted path or the short name of a MONAI class."""
    name = node["_target_"]
    target = locate(name if "." in name else ConfigComponent(node, locator=get_locator()).resolve_module_name())
    if target is None:
        raise InputError(f"Config entry '{component_id}': cannot import _target_ '{name}'.")
    return target


def _parse_literals(value: Any) -> Any:
    """Convert the strings that denote a number, a boolean or null, for an argument without a usable annotation."""
    if isinstance(value, list):
        return [_parse_literals(item) for item in value]
    if not isinstance(value, str):
        return value
    for number_type in (int, float):
        with suppress(ValueError):
            return number_type(value)
    return {"true": True, "false": False, "null": None, "None": None, "True": True, "False": False}.get(value, value)


def _convert_value(value: Any, hint: Any, setting_id: str) -> Any:
    """Validate ``value`` against ``hint``. A number whose annotation declares no range must not be negative."""
    try:
        result = TypeAdapter(hint).validate_python(None if value in ("null", "None") else value)
    except PydanticSchemaGenerationError:
        return value
    except ValidationError as error:
        raise InputError(f"Setting {setting_id}={value!r}: {error.errors()[0]['msg']}.") from error
    if isinstance(result, int | float) and not isinstance(result, bool):
        if isinstance(value, bool):
            raise InputError(f"Setting {setting_id}={value!r}: Input should be a number.")
        if not (result >= 0 or any(get_origin(part) is Annotated for part in (hint, *get_args(hint)))):
            raise InputError(f"Setting {setting_id}={value!r}: Input should be greater than or equal to 0.")
    return retarget_config(result, PACKAGE_NAME)
