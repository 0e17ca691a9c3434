"""Rank unlabeled slices and cases by diversity and, given a model, by uncertainty."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import numpy as np
import torch

from ...data.discovery.cases import Case
from ...errors import InputError, logger
from ...parallel import map_collecting_errors
from ..inference.predictor import Predictor
from .features import SliceFeatures, compute_slice_uncertainty, extract_slice_features, load_encoder
from .medoids import select_medoids

MAX_CASES = 500
_MAX_SLICES = 3000

T = TypeVar("T")
LabeledSlices = Mapping[Case, Collection[int] | None]
"""The labeled slice indices of each case that has any. ``None`` means the whole case."""


@dataclass(frozen=True)
class Suggestion:
    """A slice or 2D image to label.

    Attributes:
        case: its case.
        axis: the axis of the scan's ``(k, j, i)`` that ``index`` refers to.
        index: the zero-based slice index in the file's storage order; 0 for a 2D image.
        gain: the fraction of the weighted distance between unlabeled and labeled slices that this slice removes.
        uncertainty: see :func:`compute_slice_uncertainty`. ``None`` without a model.
    """

    case: Case
    axis: int
    index: int
    gain: float
    uncertainty: float | None


@dataclass
class _CacheEntry:
    file_times: list[int]
    is_2d: bool
    features: SliceFeatures
    predictor: Predictor | None = None
    uncertainty: np.ndarray | None = None


class SampleRanker:
    """Ranks slices and cases. Features are cached until a file changes, and uncertainty until the predictor does.

    Args:
        device: where the encoder runs.
        seed: selects the sample of an archive that has too many cases or slices. Nothing else is random.
        max_cases: the maximum number of cases that one call reads, of those with and those without a label.

    Attributes:
        invalid_cases: the cases that the last call skipped and that training would refuse too: unreadable or blank
            images, and 2D images among volumes or the reverse.
    """

    def __init__(self, device: torch.device | str = "cpu", seed: int = 0, max_cases: int = MAX_CASES) -> None:
        self.device, self.seed, self.max_cases = torch.device(device), seed, max_cases
        self.invalid_cases: set[Case] = set()
        self._encoder = load_encoder(self.device)
        self._cache: dict[tuple[object, ...], _CacheEntry] = {}

    def rank_cases(
        self, cases: Sequence[Case], count: int, labeled: Collection[Case] = (), predictor: Predictor | None = None
    ) -> list[Suggestion]:
        """Return the best slice of each of the best ``count`` cases that are not in ``labeled``."""
        return self.rank_slices(cases, count, dict.fromkeys(labeled), predictor, one_per_case=True)

    def rank_slices(
        self,
        cases: Sequence[Case],
        count: int,
        labeled: LabeledSlices | None = None,
        predictor: Predictor | None = None,
        one_per_case: bool = False,
    ) -> list[Suggestion]:
        """Return up to ``count`` unlabeled slices, best first. Cases that cannot be used are skipped with a warning.

        Args:
            cases: all cases, including those in ``labeled``. Their label files are not read.
            count: the maximum number of slices.
            labeled: the slices that are already labeled.
            predictor: a model for the task. Without one, slices are ranked by diversity only.
            one_per_case: whether to return at most one slice of each case.

        Raises:
            InputError: no case can be used.
        """
        errors, labeled, self.invalid_cases = list[str](), labeled or {}, set()
        sample = self._subsample_items(cases, [case in labeled for case in cases], self.max_cases)
        if len(sample) < len(cases):
            logger.info(f"Ranking a random sample of {len(sample)} of the {len(cases)} cases.")
        loaded = map_collecting_errors(partial(self._load_case, labeled, predictor), sample, errors)
        loaded = self._drop_other_dimensionality(loaded, errors)
        if errors and all(labeled.get(case, ()) is None for case, _ in loaded):
            raise InputError(*errors)
        for error in errors:
            logger.warning(f"Skipped {error}")
        rows = [
            (group, row, is_labeled)
            for group, (case, entry) in enumerate(loaded)
            for row, is_labeled in enumerate(_mark_labeled_candidates(entry.features, labeled.get(case, ())))
        ]
        rows = self._subsample_items(rows, [is_labeled for _, _, is_labeled in rows], _MAX_SLICES)
        if not rows:
            return []
        embeddings, weights, suggestions = [], [], []
        for group, row, _ in rows:
            case, entry = loaded[group]
            index = int(entry.features.indices[row])
            uncertainty = float(entry.uncertainty[index]) if predictor and entry.uncertainty is not None else None
            embeddings.append(entry.features.embeddings[row])
            weights.append(entry.features.priors[row] if uncertainty is None else uncertainty)
            suggestions.append(partial(Suggestion, case, entry.features.axis, index, uncertainty=uncertainty))
        groups, _, is_labeled = map(np.array, zip(*rows, strict=True))
        selected = select_medoids(np.stack(embeddings), np.array(weights), groups, is_labeled, count, one_per_case)
        return [suggestions[row](gain=gain) for row, gain in selected]

    def _drop_other_dimensionality(
        self, loaded: list[tuple[Case, _CacheEntry]], errors: list[str]
    ) -> list[tuple[Case, _CacheEntry]]:
        """Keep the 2D images or the volumes, whichever are more, because one model cannot learn from both."""
        is_2d = 2 * sum(entry.is_2d for _, entry in loaded) > len(loaded)
        for case, entry in loaded:
            if entry.is_2d != is_2d:
                self.invalid_cases.add(case)
                errors.append(
                    f"{case.image[0]}: is {'a volume among 2D images' if is_2d else 'a 2D image among volumes'}."
                )
        return [(case, entry) for case, entry in loaded if entry.is_2d == is_2d]

    def _subsample_items(self, items: Sequence[T], is_labeled: list[bool], max_count: int) -> list[T]:
        """Keep ``max_count`` labeled and unlabeled items. Labeling one item brings in at most one new item."""
        order = np.random.default_rng(self.seed).permutation(len(items))
        flags = np.array(is_labeled, bool)[order]
        return [items[index] for index in sorted([*order[flags][:max_count], *order[~flags][:max_count]])]

    def _load_case(self, labeled: LabeledSlices, predictor: Predictor | None, case: Case) -> tuple[Case, _CacheEntry]:
        key, file_times = (case.image, case.mask), [path.stat().st_mtime_ns for path in case.image if path.exists()]
        entry = self._cache.get(key)
        entry = entry if entry and entry.file_times == file_times else None
        if labeled.get(case, ()) is None:
            predictor = None
        if entry is None or (predictor and entry.predictor is not predictor):
            try:
                scan, fov_mask = case.read(warn=False)
                if scan.data.min() == scan.data.max():
                    raise InputError(f"{scan.path}: the image is blank.")
            except InputError:
                self.invalid_cases.add(case)
                raise
            entry = entry or _CacheEntry(
                file_times, scan.is_2d, extract_slice_features(scan, self._encoder, self.device)
            )
            self._cache[key] = entry
            if predictor:
                entry.uncertainty, entry.predictor = compute_slice_uncertainty(scan, fov_mask, predictor), predictor
        return case, entry


def _mark_labeled_candidates(features: SliceFeatures, labeled_indices: Collection[int] | None) -> list[bool]:
    """Mark the candidate nearest to each labeled slice, because a scan with thin slices has few candidates."""
    is_labeled = np.full(len(features.indices), labeled_indices is None)
    if labeled_indices and len(is_labeled):
        is_labeled[np.abs(features.indices[:, None] - list(labeled_indices)).argmin(0)] = True
    return is_labeled.tolist()
