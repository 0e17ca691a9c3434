"""Compare channel names, and match channels by name."""

import re
from collections.abc import Sequence

from ...errors import InputError

# Positions, and the names by which nnU-Net selects a normalization.
_GENERIC_NAME = re.compile(r"(c|ch|channel|modality|image|input)?\d*|zscore|nonorm|rescaleto01|rgbto01")


def _normalize_names(names: Sequence[str]) -> list[str]:
    """Remove case and punctuation. ``*`` and ``+`` are kept, because ``T2*`` is not ``T2``."""
    return [re.sub(r"[^\w*+]|_", "", name.casefold()) for name in names]


def are_names_informative(names: Sequence[str]) -> bool:
    """Return whether ``names`` identify channels, unlike ``("MR", "MR")`` or ``("channel 0", "channel 1")``."""
    keys = _normalize_names(names)
    return len(set(keys)) > 1 and not all(map(_GENERIC_NAME.fullmatch, keys))


def have_same_names(names: Sequence[str], other_names: Sequence[str]) -> bool:
    """Return whether the two lists hold the same names, in any order."""
    return sorted(_normalize_names(names)) == sorted(_normalize_names(other_names))


def match_channels(names: Sequence[str], model_names: Sequence[str], origin: object) -> list[int] | None:
    """Return the index in ``names`` of each of ``model_names``, or ``None`` if the channels need no reordering.

    Args:
        names: the channel names of an image. May be empty.
        model_names: ``Plan.channel_names``. May be empty.
        origin: the file or data set that ``names`` belong to, for the error message.

    Raises:
        InputError: if both lists are informative and hold different names.
    """
    if not (are_names_informative(names) and are_names_informative(model_names)):
        return None
    if not have_same_names(names, model_names):
        raise InputError(
            f"{origin}: has the channels {list(names)}, but the model takes {list(model_names)}. If these are the "
            "same channels, use the model's names under 'channel_names' in the datalist."
        )
    keys: list[str | None] = list(_normalize_names(names))
    order = []
    for key in _normalize_names(model_names):
        order.append(keys.index(key))
        keys[order[-1]] = None  # channels with equal names keep their relative order
    return None if order == sorted(order) else order
