"""Sample augmented training patches from cached cases."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from ...errors import InputError
from ...transforms.augment import Augment
from ...transforms.cuda_graphs import CaptureBackend, CudaGraphRunner
from ...transforms.transfer import to_device
from ..planning.plan import Plan
from .cache import CachedCase
from .regions import PackedCases, Regions, copy_regions

Batch = dict[str, torch.Tensor]
"""``image`` is float ``(batch, channels, *patch)``; every other entry is a long ``(batch, *patch)`` target."""

PatchTransform = Callable[[dict[str, Any]], Any]


class PatchLocation(NamedTuple):
    """A ``(slice, row, column)`` center in a case. In 2D, each of ``slices`` gives a patch with the same geometry."""

    case: CachedCase
    center: np.ndarray
    slices: Sequence[int]


@dataclass(frozen=True)
class PatchSampler:
    """Samples patches from a set of cases, with all randomness taken from the ``rng`` argument.

    Attributes:
        patch_transform: a dictionary transform that is applied to the ``image`` and ``label`` of each patch.
        graph_backend: replays cropping and augmentation as CUDA graphs.
    """

    cases: Sequence[CachedCase]
    plan: Plan
    augment: Augment
    device: torch.device
    patch_transform: PatchTransform | None = None
    graph_backend: CaptureBackend | None = None

    def sample_batch(
        self, rng: np.random.RandomState, count: int, foreground_prob: float = 0.5, strength: float = 1.0
    ) -> Batch:
        """Sample ``count`` independent patches.

        Args:
            foreground_prob: the probability that a patch is centered near a labeled class.
            strength: a factor on the ranges of the intensity augmentation.
        """
        cases = [self.cases[index] for index in rng.randint(len(self.cases), size=count)]
        centers = [self.sample_center(rng, case, foreground_prob) for case in cases]
        locations = [
            PatchLocation(case, center, [round(center[0])]) for case, center in zip(cases, centers, strict=True)
        ]
        return self.augment_intensity(rng, self.crop_patches(rng, locations), strength)

    def sample_center(self, rng: np.random.RandomState, case: CachedCase, foreground_prob: float) -> np.ndarray:
        """Sample a ``(slice, row, column)`` position, clamped so that most of the patch lies inside the image.

        Args:
            rng: the random state.
            case: the case to sample from.
            foreground_prob: the probability that the position is near a labeled class.
        """
        last = np.array(case.image.shape[1:]) - 1.0
        patch_size = np.array((0, *self.plan.patch)[-3:])
        if case.class_locations and rng.random_sample() < foreground_prob:
            voxels = case.class_locations[rng.randint(len(case.class_locations))]
            center = voxels[rng.randint(len(voxels))] + rng.uniform(-0.25, 0.25, 3) * patch_size
        elif case.is_partial:
            center = case.labeled_locations[rng.randint(len(case.labeled_locations))].astype(float)
        else:
            center = -0.49 + (last + 0.49 + 0.49) * rng.random_sample(3)
        inset = np.minimum(patch_size, last) * 0.5 * rng.uniform(0.7, 1, 3)
        return np.minimum(np.maximum(center, inset), last - inset)

    def crop_patches(self, rng: np.random.RandomState, locations: Sequence[PatchLocation]) -> Batch:
        """Return a spatially augmented patch for each slice of each location, with the targets that all cases have.

        The region that each patch covers is copied to the origin of a padded buffer, so that one ``grid_sample`` call
        resamples the whole batch.
        """
        plan, augment, dims = self.plan, self.augment, self.plan.spatial_dims
        spacing = (plan.spacing_mm or (1, 1, 1))[-dims:]
        matrices = np.array([augment.sample_matrix(rng, spacing, plan.pictures) for _ in locations])
        centers = np.array([location.center[-dims:] for location in locations])
        points = augment.sample_control_points(rng, matrices, centers, plan.patch)
        points = points.repeat([len(location.slices) for location in locations], 0)
        regions = self._get_regions(locations, points)
        cases = regions.cases
        names = tuple(name for name in cases[0].targets if all(name in case.targets for case in cases))

        buffer_size = regions.sizes.max(0)
        if self._packed_cases:
            buffer_size = self._grow_buffer(buffer_size)
        points = points - regions.starts[(slice(None), slice(-dims, None), *[None] * dims)]
        parameters = augment.describe_grid(points, regions.sizes[:, -dims:], buffer_size[-dims:])
        if self._packed_cases:
            parameters["regions"] = self._packed_cases.describe_regions(regions)
            batch = self._gather_runner(parameters, tuple(buffer_size.tolist()), names)
        else:
            tensors = {name: to_device(value, self.device) for name, value in parameters.items()}
            batch = self._resample_patches(
                *copy_regions(regions, buffer_size.tolist(), names, self.device), tensors, names
            )
        return _transform_patches(self.patch_transform, batch, rng) if self.patch_transform else batch

    def augment_intensity(self, rng: np.random.RandomState, batch: Batch, strength: float = 1.0) -> Batch:
        """Return ``batch`` with augmented images. ``strength`` is a factor on the ranges of the augmentation."""
        if not strength:
            return batch
        parameters = self.augment.sample_intensity_parameters(rng, batch["image"].shape, self.plan.channels, strength)
        return batch | self._intensity_runner({"image": batch["image"], **parameters})

    def _get_regions(self, locations: Sequence[PatchLocation], control_points: np.ndarray) -> Regions:
        dims, context = self.plan.spatial_dims, self.plan.context
        cases = [location.case for location in locations for _ in location.slices]
        last = np.array([case.image.shape[-dims:] for case in cases]) - 1
        points = control_points.reshape(len(cases), dims, -1)
        starts, ends = (edge.clip(0, last).astype(int) for edge in (np.floor(points.min(2)), np.ceil(points.max(2))))
        if dims == 2:
            slices = np.array([[index] for location in locations for index in location.slices])
            starts, ends = np.hstack([slices - context, starts]), np.hstack([slices + context, ends])
        return Regions(cases, starts, ends + 1 - starts)

    def _grow_buffer(self, size: np.ndarray) -> np.ndarray:
        """Return a buffer size of at least ``size``. It grows with a margin, because each size needs its own graph."""
        if (size > self._buffer_size).any():
            dims = self.plan.spatial_dims
            size[-dims:] += size[-dims:] // 4
            np.maximum(self._buffer_size, size, out=self._buffer_size)
        return self._buffer_size

    def _resample_patches(
        self, images: torch.Tensor, targets: torch.Tensor, parameters: Mapping[str, torch.Tensor], names: Sequence[str]
    ) -> Batch:
        if self.plan.spatial_dims == 2:
            images, targets = images.flatten(1, 2), targets[:, :, self.plan.context]
        grid = self.augment.build_grid(parameters, self.plan.patch)
        batch = {"image": F.grid_sample(images, grid, align_corners=False)}
        if names:
            sampled = F.grid_sample(targets, grid, "nearest", align_corners=False)
            batch |= {name: sampled[:, index].long() for index, name in enumerate(names)}
        return batch

    def _gather_and_resample(self, parameters: Batch, buffer_size: Sequence[int], names: Sequence[str]) -> Batch:
        assert self._packed_cases is not None
        images, targets = self._packed_cases.gather_regions(parameters["regions"], buffer_size, names)
        return self._resample_patches(images, targets, parameters, names)

    def _apply_intensity(self, inputs: Batch) -> Batch:
        return {"image": self.augment.apply_intensity(inputs["image"], inputs)}

    @cached_property
    def _packed_cases(self) -> PackedCases | None:
        return PackedCases(self.cases) if PackedCases.is_supported(self.cases) else None

    @cached_property
    def _buffer_size(self) -> np.ndarray:
        return np.zeros(3, int)

    @cached_property
    def _gather_runner(self) -> CudaGraphRunner:
        return CudaGraphRunner(self._gather_and_resample, self.device, self.graph_backend)

    @cached_property
    def _intensity_runner(self) -> CudaGraphRunner:
        return CudaGraphRunner(self._apply_intensity, self.device, self.graph_backend)

    def __getstate__(self) -> dict[str, Any]:
        """A copy rebuilds its caches, which refer to this sampler's cases and memory."""
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}


def _transform_patches(transform: PatchTransform, batch: Batch, rng: np.random.RandomState) -> Batch:
    """Apply a dictionary transform to each patch. Auxiliary targets follow the label as its further channels."""
    names = sorted(set(batch) - {"image"}, key=lambda name: (name != "label", name))
    images = batch["image"]
    labels = torch.stack([batch[name] for name in names], 1).float() if names else torch.zeros_like(images[:, :1])
    if hasattr(transform, "set_random_state"):
        transform.set_random_state(rng.randint(2**31 - 1))
    for index in range(len(images)):
        result = transform({"image": images[index], "label": labels[index]})
        for key, tensor in (("image", images), ("label", labels)):
            value = result.get(key) if isinstance(result, Mapping) else None
            if value is None or value.shape != tensor.shape[1:]:
                raise InputError(
                    f"Patch transforms must return one '{key}' of the shape {tuple(tensor.shape[1:])} that they "
                    "receive. Set the patch size and the resolution in 'planner'."
                )
            tensor[index] = torch.as_tensor(value).as_subclass(torch.Tensor)
    if (labels != labels.round()).any():
        raise InputError("A patch transform interpolated 'label'. Give it the mode 'nearest' for that key.")
    return {"image": images} | {name: labels[:, index].long() for index, name in enumerate(names)}
