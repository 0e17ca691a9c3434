"""The classes of this package that a plan may name."""

from typing import TypeVar

from torch import nn

NetworkClass = TypeVar("NetworkClass", bound=type[nn.Module])
REGISTERED_NETWORKS: dict[str, type[nn.Module]] = {}


def register_network(network_class: NetworkClass) -> NetworkClass:
    """Class decorator that allows a plan to name the class. List the class in ``__init__.pyi`` too, for lazy import."""
    REGISTERED_NETWORKS[network_class.__name__] = network_class
    return network_class
