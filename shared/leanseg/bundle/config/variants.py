"""Apply a variant, which is a named set of overrides under the entry ``variants``."""

import copy
import inspect
from collections.abc import Collection

from ...errors import InputError, make_unknown_name_error
from .components import is_package_component, locate_target
from .entries import Entries, follow_reference, get_entry, merge_entries, split_id


def get_variant_overrides(entries: Entries, name: str) -> Entries:
    """Return the overrides of the variant ``name``.

    A stock network is never replaced. With one, ``baseline`` means the variant ``supervised`` if there is one, and
    otherwise keeps only its overrides of other entries.
    """
    variants = {"default": {}, **entries.get("variants", {})}
    if name not in variants:
        raise make_unknown_name_error("variant", name, variants)
    network = follow_reference(entries, entries.get("network"))
    other_overrides = {key: value for key, value in variants[name].items() if split_id(key)[0] != "network"}
    is_stock = isinstance(network, dict) and "_target_" in network and not is_package_component(network)
    if not is_stock or other_overrides == variants[name]:
        return variants[name]
    if name != "baseline":
        raise InputError(f"The variant '{name}' sets the network, so it cannot be combined with {network['_target_']}.")
    return variants.get("supervised", other_overrides)


def apply_variant(entries: Entries, name: str) -> Entries:
    """Return a copy of ``entries`` with the variant applied. A new ``_target_`` keeps the arguments that it accepts."""
    overrides, entries = get_variant_overrides(entries, name), copy.deepcopy(entries)
    merge_entries(entries, overrides)
    for *component_keys, key in map(split_id, overrides):
        if key == "_target_":
            node = follow_reference(entries, get_entry(entries, component_keys))
            parameters = inspect.signature(locate_target("#".join(component_keys), node)).parameters
            for argument in [name for name in node if name not in parameters and not name.startswith("_")]:
                del node[argument]
    return entries


def check_variant_conflicts(entries: Entries, name: str, defaults: Collection[Entries]) -> None:
    """Refuse an entry that differs from the bundle's ``defaults`` if the variant replaces it with another value."""
    if all(get_entry(default, ["variants", name]) != get_entry(entries, ["variants", name]) for default in defaults):
        return  # the user defined the variant
    for entry_id, value in get_variant_overrides(entries, name).items():
        keys = split_id(entry_id)
        if get_entry(entries, keys) not in (value, None, *(get_entry(default, keys) for default in defaults)):
            raise InputError(
                f"Setting '{'#'.join(keys)}' has no effect: the variant '{name}' replaces it. Remove one of the two."
            )
