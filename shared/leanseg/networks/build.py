"""Convert between a config's network entry, its description in a plan, and the network."""

import json
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import nn

from .. import networks
from ..errors import InputError, make_unknown_name_error
from .registry import REGISTERED_NETWORKS

MONAI_PREFIX = "monai.networks.nets."
_DATA_ARGUMENTS = ("spatial_dims", "in_channels", "out_channels")


def describe_network(entry: Callable[..., nn.Module]) -> dict[str, Any]:
    """Return the plan's ``{"name": ..., "args": ...}`` for a config's network entry.

    Args:
        entry: a registered class or a class of ``monai.networks.nets``, or a ``functools.partial`` of one with keyword
            arguments. Arguments are JSON values or, for a registered class, further such entries.

    Raises:
        InputError: a plan cannot describe the entry.
    """
    if isinstance(entry, nn.Module) or not callable(entry):
        raise InputError(
            f"The network must be a class, not an instance of {type(entry).__name__}, because its channel counts come "
            "from the data. Give its config entry a '_target_' and '_mode_: callable'."
        )
    factory = partial(entry)
    name, module = getattr(factory.func, "__name__", repr(factory.func)), getattr(factory.func, "__module__", "")
    is_stock = module.startswith(MONAI_PREFIX)
    if factory.args or not (is_stock or REGISTERED_NETWORKS.get(name) is factory.func):
        raise InputError(
            f"The network {module}.{name} cannot be stored in a plan, because prediction runs no code from a bundle. "
            "Use a network of leanseg.networks or monai.networks.nets, with keyword arguments."
        )
    arguments = {
        key: describe_network(value) if callable(value) and not is_stock else _convert_to_json(name, key, value)
        for key, value in factory.keywords.items()
    }
    description = {"name": MONAI_PREFIX + name if is_stock else name, "args": arguments}
    _create_factory(description)  # reports an unsupported MONAI network or argument before any data is read
    return description


def build_network(spec: Mapping[str, Any], spatial_dims: int, in_channels: int, out_channels: int) -> nn.Module:
    """Build a network with random weights. A description cannot run code, read a file or start a download.

    Args:
        spec: the result of :func:`describe_network`.
        spatial_dims: 2 or 3.
        in_channels: the input channels, including context slices.
        out_channels: the number of classes, including the background.

    Returns:
        A module from images ``(batch, in_channels, *size)`` to logits ``(batch, out_channels, *size)``, for any size.
    """
    sizes = dict(zip(_DATA_ARGUMENTS, (spatial_dims, in_channels, out_channels), strict=True))
    try:
        return _create_factory(spec, sizes)(spatial_dims, in_channels, out_channels)
    except InputError:
        raise
    except (TypeError, ValueError, LookupError, AssertionError, RuntimeError, ImportError) as error:
        raise InputError(f"The network {spec['name']} cannot be built from {spec['args']}: {error}") from error


def _create_factory(spec: Mapping[str, Any], sizes: Mapping[str, int] = {}) -> Callable[..., nn.Module]:
    """Resolve ``spec`` to a callable, after comparing any repeated data arguments with ``sizes``."""
    name, arguments = spec["name"], dict(spec["args"])
    for key in _DATA_ARGUMENTS:
        if key in arguments and (value := arguments.pop(key)) != sizes.get(key, value):
            raise InputError(
                f"The network {name} has {key}={value!r}, but the data and the planner give {key}={sizes[key]}. "
                f"Set {key} to {sizes[key]}, or omit it."
            )
    if name.startswith(MONAI_PREFIX):
        from .stock import create_stock_factory  # importing MONAI takes seconds

        return create_stock_factory(name.removeprefix(MONAI_PREFIX), arguments)
    arguments = {
        key: _create_factory(value, sizes) if isinstance(value, dict) else value for key, value in arguments.items()
    }
    return partial(_get_registered_class(name), **arguments)


def _get_registered_class(name: str) -> type[nn.Module]:
    # Accessing a public name imports its module, which registers the classes in it.
    for public_name in [name] if name in networks.__all__ else networks.__all__:
        if name not in REGISTERED_NETWORKS:
            getattr(networks, public_name)
    if name not in REGISTERED_NETWORKS:
        raise make_unknown_name_error("network", name, REGISTERED_NETWORKS)
    return REGISTERED_NETWORKS[name]


def _convert_to_json(network_name: str, key: str, value: object) -> Any:
    try:
        return json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise InputError(
            f"The network {network_name} has {key}={value!r}, which a plan cannot store. Use numbers, strings, "
            "booleans, and lists or mappings of them."
        ) from error
