"""Cases that are decoded and resampled once, and held in memory or mapped from a temporary file."""

import mmap
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import IO

import numpy as np
import torch

from ...parallel import thread_map
from ..labels.label import UNKNOWN, ClassSets
from ..planning.fingerprint import CaseFingerprint
from ..planning.plan import Plan
from ..planning.preprocessing import preprocess_image
from ..planning.split import get_patient_indices

MEMORY_BYTES = 2**30
_BLOCK_BYTES = 2**28
_LOCATIONS_PER_CLASS = 512
_LABELED_LOCATIONS = 4093  # a prime, so that the stride does not align with rows

Targets = dict[str, np.ndarray]


@dataclass
class CachedCase:
    """One case at the plan's resolution.

    Attributes:
        image: float16 ``(channels, slices, rows, columns)``.
        targets: integer ``(slices, rows, columns)`` maps by name, such as ``label``. Patches carry them all.
        class_locations: for each class that is present, ``(count, 3)`` voxels on which patches are centered.
        class_sets: what the negative values of a partial ``label`` stand for; see :class:`Label`.
    """

    image: torch.Tensor
    targets: dict[str, torch.Tensor]
    patient: int
    class_locations: list[np.ndarray] = field(default_factory=list)
    class_sets: ClassSets = ()

    @cached_property
    def is_partial(self) -> bool:
        label = self.targets.get("label")
        return label is not None and label.dtype.is_signed and bool(label.min() < 0)

    @cached_property
    def is_incomplete(self) -> bool:
        """Whether the label is partial inside the field of view, where self-training can complete it."""
        if not self.is_partial:
            return False
        targets = self.get_target_arrays()
        return bool(((targets["label"] < 0) * targets.get("field", 1)).any())

    @cached_property
    def labeled_slices(self) -> np.ndarray:
        """The indices of the slices in which some voxel is labeled."""
        return np.flatnonzero((self.targets["label"] != UNKNOWN).flatten(1).any(1).cpu().numpy())

    @cached_property
    def labeled_locations(self) -> np.ndarray:
        """``(count, 3)`` evenly spaced voxels that are labeled, whether as foreground or as background."""
        return sample_class_locations((self.targets["label"] != UNKNOWN).cpu().numpy(), _LABELED_LOCATIONS)[0]

    def snap_to_labeled_slices(self, slices: Sequence[int]) -> list[int]:
        """Replace each index by the nearest labeled slice, using each of those once before any is repeated."""
        if not self.is_partial:
            return list(slices)
        snapped: list[int] = []
        available: list[int] = []
        for index in slices:
            available = available or self.labeled_slices.tolist()
            snapped.append(available.pop(int(np.argmin(abs(np.array(available) - index)))))
        return snapped

    def get_target_arrays(self) -> Targets:
        return {name: tensor.cpu().numpy() for name, tensor in self.targets.items()}

    def get_slice_ranges(self, by_class: bool) -> list[tuple[int, int]]:
        """Return the first and last labeled slice of each class, or of all classes together."""
        groups = self.class_locations if by_class or not self.class_locations else [np.vstack(self.class_locations)]
        return [(int(voxels[:, 0].min()), int(voxels[:, 0].max())) for voxels in groups]


class DatasetCache:
    """Holds arrays on the training device up to ``budget`` bytes, and the rest in anonymous files in ``directory``."""

    def __init__(self, device: torch.device, directory: Path | None = None, budget: int | None = None) -> None:
        self.device, self.directory = device, directory
        default_budget = torch.cuda.mem_get_info(device)[0] // 3 if device.type == "cuda" else MEMORY_BYTES
        self.budget = default_budget if budget is None else budget
        self._file: IO[bytes] | None = None
        self._block: mmap.mmap | None = None
        self._offset = 0

    def cache_array(self, array: np.ndarray) -> torch.Tensor:
        """Return a tensor with the values of ``array``."""
        if array.nbytes <= self.budget:
            self.budget -= array.nbytes
            return torch.from_numpy(np.ascontiguousarray(array)).to(self.device)
        if self._file is None or self._block is None or self._offset + array.nbytes > len(self._block):
            self._file = tempfile.TemporaryFile(dir=self.directory, buffering=0)  # noqa: SIM115
            self._file.truncate(max(_BLOCK_BYTES, array.nbytes))
            self._block, self._offset = mmap.mmap(self._file.fileno(), 0), 0
        self._file.seek(self._offset)
        pending = memoryview(array.tobytes())
        while pending:  # a write through the mapping would turn a full disk into SIGBUS
            pending = pending[self._file.write(pending) :]
        mapped = np.frombuffer(self._block, array.dtype, array.size, self._offset).reshape(array.shape)
        self._offset += -(-array.nbytes // 64) * 64
        return torch.from_numpy(mapped)

    def load_cases(
        self,
        fingerprints: Sequence[CaseFingerprint],
        plan: Plan,
        relabel: Callable[[np.ndarray], np.ndarray] | None = None,
    ) -> list[CachedCase]:
        """Read, preprocess and cache cases.

        Args:
            fingerprints: the cases to read.
            plan: the plan that defines the preprocessing.
            relabel: maps the cases' class indices to the model's.
        """

        def read_case(fingerprint: CaseFingerprint) -> tuple[np.ndarray, Targets, list[np.ndarray], ClassSets]:
            case = fingerprint.case
            scan, fov_mask = case.read(warn=False)
            preprocessed = preprocess_image(scan, plan, fov_mask)
            label = case.read_label(scan, plan.classes) if case.label else None
            targets = preprocessed.compute_targets(label, plan)
            if relabel:
                targets["label"] = relabel(targets["label"])
            locations = sample_class_locations(targets["label"]) if "label" in targets else []
            return (
                preprocessed.image.half().numpy(),
                targets,
                locations,
                label.class_sets if label and not relabel else (),
            )

        cases, results = [], thread_map(read_case, fingerprints)
        for patient, (image, targets, locations, class_sets) in zip(
            get_patient_indices(fingerprints), results, strict=True
        ):
            tensors = {name: self.cache_array(array) for name, array in targets.items()}
            cases.append(CachedCase(self.cache_array(image), tensors, patient, locations, class_sets))
        return cases


def sample_class_locations(label: np.ndarray, count: int = _LOCATIONS_PER_CLASS) -> list[np.ndarray]:
    """For each class in ``label``, return ``(count, 3)`` evenly spaced voxels that include its first and last."""
    voxels = (np.flatnonzero(label == index) for index in range(1, int(label.max()) + 1))
    samples = (flat[np.linspace(0, len(flat) - 1, count).astype(int)] for flat in voxels if len(flat))
    return [np.transpose(np.unravel_index(flat, label.shape)).astype(np.int32) for flat in samples]
