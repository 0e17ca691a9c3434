"""Select the next study to annotate, and its slices, with the ranking of ``leanseg suggest``."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ....data.discovery.cases import Case
from ....engine.inference.predictor import Predictor
from ....engine.selection.ranking import SampleRanker, Suggestion
from ....errors import InputError, logger
from ....io import Scan

_SLICES_PER_STUDY = 3
_MAX_RANKED_STUDIES = 100  # the panel blocks while the model predicts each of them


class StudySelector:
    """Offers each unlabeled study once, best first, before it offers any of them again."""

    def __init__(self, device: str = "cpu") -> None:
        self._ranker = SampleRanker(device, max_cases=_MAX_RANKED_STUDIES)
        self._offered_ids: set[str] = set()

    def select_study(
        self, images: Mapping[str, Path], labeled_ids: Collection[str], predictor: Predictor | None = None
    ) -> dict[str, Any] | None:
        """Return the response to a Next Sample request, or ``None`` if no readable study is unlabeled.

        Args:
            images: the image of each study ID.
            labeled_ids: the studies that have a label.
            predictor: the served model. Studies that it refuses are offered after all others.
        """
        cases = [Case((path,), name=name) for name, path in sorted(images.items()) if not name.startswith(".")]
        for excluded_ids in ({*labeled_ids, *self._offered_ids}, set(labeled_ids)):
            excluded = [case for case in cases if case.name in excluded_ids]
            remaining = [case for case in cases if case.name not in excluded_ids]
            # The ranker skips the studies that the model refuses, and 2D images among volumes or the reverse.
            attempts = [(excluded, predictor)] * bool(predictor) + [(excluded, None), ([], None)]
            for covered, model in attempts if remaining else ():
                try:
                    suggestions = self._ranker.rank_cases(cases if covered else remaining, 1, covered, model)
                except InputError as error:
                    logger.warning(f"Next Sample skipped {error}")
                    continue
                if suggestions:
                    self._offered_ids.add(suggestions[0].case.name)
                    return self._build_response(suggestions[0], covered, model)
            self._offered_ids.clear()
        return None

    def _build_response(self, best: Suggestion, covered: list[Case], predictor: Predictor | None) -> dict[str, Any]:
        case = best.case
        scan = case.read(warn=False)[0]
        if scan.is_2d:
            return {"id": case.name}
        labeled = {**dict.fromkeys(covered), case: [best.index]}
        others = self._ranker.rank_slices([case, *covered], _SLICES_PER_STUDY - 1, labeled, predictor)
        indices = sorted(suggestion.index for suggestion in (best, *others))
        return {
            "id": case.name,
            "axis": "kji"[best.axis],
            "slices": indices,
            # The Slicer module names the loaded volume after this key, and shows no other text from the response.
            "PatientID": f"{case.name} (outline {format_slice_offsets(scan, best.axis, indices)})",
        }


def format_slice_offsets(scan: Scan, axis: int, indices: Sequence[int]) -> str:
    """Return slice positions as Slicer's slice views show them, such as ``S = -12.5, 30.0 mm``.

    Args:
        scan: a volume.
        axis: an axis of its ``(k, j, i)``.
        indices: zero-based slice indices along that axis.
    """
    assert scan.affine is not None
    normal = np.cross(*np.delete(scan.affine[:3, :3].T, 2 - axis, 0))
    world_axis = int(np.abs(normal).argmax())
    normal *= np.sign(normal[world_axis]) / np.linalg.norm(normal)
    offsets = sorted(normal @ (scan.affine[:3, 3] + index * scan.affine[:3, 2 - axis]) for index in indices)
    return f"{'RAS'[world_axis]} = {', '.join(f'{offset:.1f}' for offset in offsets)} mm"
