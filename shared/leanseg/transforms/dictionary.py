"""Dictionary versions of the intensity normalizations, for MONAI pipelines."""

from collections.abc import Hashable, Mapping
from typing import Any

from monai.config import KeysCollection
from monai.transforms import MapTransform
from pydantic import FiniteFloat

from .intensity import HUWindow, IntensityNormalization, PercentileNormalize


class _IntensityNormalizationd(MapTransform):
    def __init__(self, keys: KeysCollection, transform: IntensityNormalization, allow_missing_keys: bool) -> None:
        super().__init__(keys, allow_missing_keys)
        self.transform = transform

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        result = dict(data)
        for key in self.key_iterator(result):
            result[key] = self.transform(result[key])
        return result


class HUWindowd(_IntensityNormalizationd):
    """Dictionary version of :class:`HUWindow`."""

    def __init__(
        self,
        keys: KeysCollection,
        low: FiniteFloat = -200.0,
        high: FiniteFloat = 250.0,
        allow_missing_keys: bool = False,
    ):
        super().__init__(keys, HUWindow(low, high), allow_missing_keys)


class PercentileNormalized(_IntensityNormalizationd):
    """Dictionary version of :class:`PercentileNormalize`."""

    def __init__(self, keys: KeysCollection, lower: float = 2.0, upper: float = 98.0, allow_missing_keys: bool = False):
        super().__init__(keys, PercentileNormalize(lower, upper), allow_missing_keys)
