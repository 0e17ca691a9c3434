"""Pairs of slices within and between patients (Wang et al., Medical Image Analysis 2021)."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from monai.config import KeysCollection
from monai.transforms import MapTransform, Randomizable
from pydantic import PositiveInt

from ...errors import InputError

PairType = Literal["self", "within", "between"]
SliceRange = tuple[int, int]


@dataclass(frozen=True, kw_only=True)
class SlicePairs:
    """Samples a few slices that form many pairs, so that each slice is encoded once and used in several pairs.

    From each volume it takes two groups of ``teeth`` evenly spaced slices, offset by the middle of the ``gaps``. With
    the paper's settings, that gives 8 slices and 10 pairs within a volume, and two volumes with two matchings give 16
    slices and 36 pairs. 2D images are paired by cyclic shifts of the batch.

    Args:
        gaps: three evenly spaced distances in slices.
        teeth: the number of slices per group. With 1, a volume gives two slices at any of the gaps.
        volumes: the even number of volumes in a batch. Each two are of different patients if possible.
        matchings: the number of partners from another patient for each slice.
        kinds: the types of pairs that are formed.
        limit: the maximum number of pairs, selected at random, besides the self-pairs.
        on_organ: the probability that the slices are centered within an organ's range of slices.
        widen: the number of slices by which that range is extended on each side.
    """

    gaps: tuple[int, int, int] = (5, 9, 13)
    teeth: int = 4
    volumes: int = 2
    matchings: int = 2
    kinds: tuple[PairType, ...] = ("within", "between")
    limit: PositiveInt | None = None
    on_organ: float = 0.75
    widen: int = 5

    def __post_init__(self) -> None:
        low, middle, high = self.gaps
        if not 0 < low < middle or middle - low != high - middle:
            raise InputError(f"gaps must be three evenly spaced, rising numbers such as 5, 9, 13, not {self.gaps}.")
        if self.volumes < 2 or self.volumes % 2 or self.teeth < 1 or not self.kinds:
            raise InputError(
                "volumes must be even and positive, teeth at least 1 and kinds not empty, but they are "
                f"{self.volumes}, {self.teeth} and {list(self.kinds)}."
            )

    def get_slice_indices(self, first_index: int, gap: int | None = None) -> list[int]:
        """Return the indices of both groups, starting at ``first_index``."""
        step = self.gaps[1] - self.gaps[0]
        return [
            first_index + start + step * position
            for start in (0, gap or self.gaps[1])
            for position in range(self.teeth)
        ]

    def sample_slices(
        self, rng: np.random.RandomState, depth: int, slice_ranges: Sequence[SliceRange] = ()
    ) -> list[int]:
        """Sample both groups in a volume of ``depth`` slices, and drop indices that fall outside it.

        ``slice_ranges`` holds the first and last slice of each organ, or of all together.
        """
        low, high = 0, depth
        if slice_ranges and rng.random_sample() < self.on_organ:
            low, high = np.add(slice_ranges[rng.randint(len(slice_ranges))], (-self.widen, self.widen)).tolist()
        center = rng.randint(max(low, 0), min(high, depth - 1) + 1)
        gap = self.gaps[rng.randint(3)] if self.teeth == 1 else None
        indices = self.get_slice_indices(center - self.get_slice_indices(0, gap)[-1] // 2, gap)
        return list(dict.fromkeys(index for index in indices if 0 <= index < depth)) or [center]

    def find_pairs_within(self, slices: Sequence[int]) -> list[tuple[int, int]]:
        """Return the positions in ``slices`` of the pairs whose distance is one of the gaps."""
        return [
            (a, b) for a, first in enumerate(slices) for b, second in enumerate(slices) if second - first in self.gaps
        ]

    def draw(
        self,
        rng: np.random.RandomState,
        depths: Sequence[int],
        slice_ranges: Sequence[Sequence[SliceRange]] | None = None,
        patients: Sequence[Hashable] | np.ndarray | None = None,
    ) -> tuple[list[tuple[int, list[int]]], np.ndarray]:
        """Sample ``(volume, slice indices)`` groups, and ``(pairs, 2)`` positions in the list of all their slices.

        Args:
            rng: the random state.
            depths: the number of slices of each volume.
            slice_ranges: for each volume, the ranges of slices that contain a labeled class.
            patients: the patient id of each volume. By default, each volume is a separate patient.
        """
        if max(depths) == 1:
            return self._sample_2d_images(rng, len(depths))
        patient_ids = np.asarray(range(len(depths)) if patients is None else patients)
        groups: list[tuple[int, list[int]]] = []
        pairs: list[tuple[int, int]] = []
        count = 0
        for _ in range(self.volumes // 2):
            first = rng.randint(len(depths))
            others = np.flatnonzero(patient_ids != patient_ids[first])
            sides = []
            for volume in (first, int(rng.choice(others)) if len(others) else rng.randint(len(depths))):
                slices = self.sample_slices(rng, depths[volume], slice_ranges[volume] if slice_ranges else ())
                groups.append((volume, slices))
                pairs += [(count + a, count + b) for a, b in self.find_pairs_within(slices) if "within" in self.kinds]
                sides.append(count + rng.permutation(len(slices)))
                count += len(slices)
            short, long = sorted(sides, key=len)
            for shift in range(min(self.matchings, len(long)) if "between" in self.kinds else 0):
                pairs += zip(short.tolist(), np.roll(long, shift).tolist(), strict=False)
        return groups, self._limit_and_add_self_pairs(rng, pairs, count)

    def _sample_2d_images(
        self, rng: np.random.RandomState, image_count: int
    ) -> tuple[list[tuple[int, list[int]]], np.ndarray]:
        count = 2 * self.teeth * self.volumes
        selected = np.resize(rng.permutation(image_count), count).tolist()
        shifts = range(1, min(self.matchings, count - 1) + 1) if "between" in self.kinds else ()
        pairs = [(a, (a + shift) % count) for shift in shifts for a in range(count)]
        return [(index, [0]) for index in selected], self._limit_and_add_self_pairs(rng, pairs, count)

    def _limit_and_add_self_pairs(
        self, rng: np.random.RandomState, pairs: list[tuple[int, int]], count: int
    ) -> np.ndarray:
        """Subsample the pairs to ``limit``, and append the self-pairs."""
        if self.limit and len(pairs) > self.limit:
            pairs = [pairs[index] for index in rng.permutation(len(pairs))[: self.limit]]
        self_pairs = [(a, a) for a in range(count)] if "self" in self.kinds or not pairs else []
        return np.array(pairs + self_pairs)


class RandSlicePairsd(Randomizable, MapTransform):
    """Replace each ``(channels, X, Y, slices)`` volume by a random selection of its slices, and add their ``pairs``.

    ``pairs`` is an ``(n, 2)`` array of positions along the new last axis; see :class:`SlicePairs`. With ``label_key``,
    labeled slices are preferred.
    """

    def __init__(
        self,
        keys: KeysCollection,
        label_key: str | None = None,
        gaps: tuple[int, int, int] = (5, 9, 13),
        teeth: int = 4,
        allow_missing_keys: bool = False,
    ) -> None:
        MapTransform.__init__(self, keys, allow_missing_keys)
        self.label_key = label_key
        self.sampler = SlicePairs(gaps=gaps, teeth=teeth)

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        result = dict(data)
        labeled = np.flatnonzero(np.asarray(result[self.label_key]).any((0, 1, 2))) if self.label_key else np.zeros(0)
        slice_ranges = [(labeled[0], labeled[-1])] if len(labeled) else []
        slices = self.sampler.sample_slices(self.R, result[self.first_key(result)].shape[-1], slice_ranges)
        for key in self.key_iterator(result):
            result[key] = result[key][..., slices]
        result["pairs"] = np.array(self.sampler.find_pairs_within(slices), int).reshape(-1, 2)
        return result
