"""Spatial and intensity augmentation of whole batches.

The ``sample_*`` methods draw random parameters on the host. The other methods apply them with tensor operations of
fixed shapes, so that a CUDA graph can replay them.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cache
from typing import Literal, Self

import numpy as np
import torch

from ..errors import InputError
from .transfer import is_async_device, to_device

_NOISE_OFFSET_COUNT = 2**18
_MAX_SIDE_PRESERVING_DEGREES = 45.0


@dataclass(frozen=True, kw_only=True)
class Augment:
    """The random augmentation of training patches. The defaults leave patches unchanged.

    Args:
        rotate: the maximum in-plane rotation, in degrees.
        tilt: the maximum out-of-plane rotation of 3D patches, in degrees.
        quarter_turns: also rotate by a random multiple of 90 degrees.
        zoom: the range of the scale factor.
        stretch: the maximum relative difference between the scale factors of two axes.
        shear: the maximum in-plane shear.
        elastic: the standard deviation of a smooth displacement field, as a fraction of the patch size.
        flip: ``pictures`` mirrors both axes of 2D images and does not mirror volumes; ``always`` mirrors both in-plane
            axes; ``sideways`` mirrors only the horizontal axis.
        unwarped: the probability that a patch is only cropped and mirrored, and so is not interpolated.
        padding: the padding mode outside the image.
        contrast: the maximum relative change of contrast.
        brightness: the maximum intensity offset.
        gamma: the maximum absolute logarithm of the gamma exponent.
        colour: the maximum change of the gain of a single channel. Its offset changes by up to half of that.
        shading: the standard deviation of the logarithm of a smooth multiplicative bias field.
        sharpness: the maximum blend factor toward or away from a blurred copy.
        noise: the maximum standard deviation of additive Gaussian noise.
    """

    rotate: float = 0.0
    tilt: float = 0.0
    quarter_turns: bool = False
    zoom: tuple[float, float] = (1.0, 1.0)
    stretch: float = 0.0
    shear: float = 0.0
    elastic: float = 0.0
    flip: Literal["never", "pictures", "sideways", "always"] = "never"
    unwarped: float = 0.0
    padding: Literal["zeros", "border", "reflection"] = "zeros"
    contrast: float = 0.0
    brightness: float = 0.0
    gamma: float = 0.0
    colour: float = 0.0
    shading: float = 0.0
    sharpness: float = 0.0
    noise: float = 0.0

    def __post_init__(self) -> None:
        for name in (field.name for field in fields(self) if field.type is float):
            if not 0 <= (value := getattr(self, name)) < math.inf:
                raise InputError(f"{name} must be 0 or more, not {value}.")
        if min(self.zoom) <= 0:
            raise InputError(f"zoom must be two scale factors above 0, not {list(self.zoom)}.")

    def preserve_sides(self) -> Self:
        """Return a copy without the flips and large rotations that exchange opposite sides of an image."""
        return replace(self, flip="never", quarter_turns=False, rotate=min(self.rotate, _MAX_SIDE_PRESERVING_DEGREES))

    def sample_matrix(self, rng: np.random.RandomState, spacing: Sequence[float], is_2d: bool) -> np.ndarray:
        """Sample a linear map from patch offsets to image offsets, both in voxels along ``([slice,] row, column)``.

        Args:
            rng: the random state.
            spacing: the voxel spacing along the same axes, so that rotations are rigid in millimeters.
            is_2d: whether the case is a 2D image, which ``flip="pictures"`` mirrors.
        """
        dims = len(spacing)
        angle = math.radians(rng.uniform(-self.rotate, self.rotate) + 90 * self.quarter_turns * rng.randint(4))
        matrix = _create_rotation(dims, dims - 2, dims - 1, angle)
        for axis in range(1, 3) if dims == 3 else ():
            matrix = matrix @ _create_rotation(3, 0, axis, math.radians(rng.uniform(-self.tilt, self.tilt)))
        matrix[:, -1] += rng.uniform(-self.shear, self.shear) * matrix[:, -2]
        scale = np.exp(-rng.uniform(*np.log(self.zoom)) + rng.uniform(-self.stretch, self.stretch, dims) / 2)
        if flip_axis_count := {"never": 0, "pictures": 2 * is_2d, "sideways": 1, "always": 2}[self.flip]:
            scale[dims - flip_axis_count :] *= 1 - 2 * rng.randint(2, size=flip_axis_count)
        if self.unwarped and rng.random_sample() < self.unwarped:
            return np.diag(np.sign(scale))
        steps = np.asarray(spacing)
        return matrix * scale * steps / steps[:, None]

    def sample_control_points(
        self, rng: np.random.RandomState, matrices: np.ndarray, centers: np.ndarray, patch_size: Sequence[int]
    ) -> np.ndarray:
        """Sample the image positions of a regular grid of points in each patch.

        Args:
            matrices: ``(patches, dims, dims)``, from :meth:`sample_matrix`.
            centers: ``(patches, dims)`` voxel positions.

        Returns:
            ``(patches, dims, *points)`` voxel positions.
        """
        dims, point_count = len(patch_size), 5 if self.elastic else 2
        sides = np.array(patch_size)[:, None]
        regular = (np.indices([point_count] * dims).reshape(dims, -1) / (point_count - 1) - 0.5) * (sides - 1)
        displaced = regular + rng.normal(0, self.elastic, (len(centers), *regular.shape)) * sides
        positions = matrices @ displaced + centers[..., None]
        if self.unwarped:
            rows, half = (abs(matrices) == np.eye(dims)).all((1, 2)), (sides - 1) / 2
            positions[rows] = matrices[rows] @ regular + (centers[rows, :, None] - half).round() + half
        return positions.reshape(-1, dims, *[point_count] * dims)

    def describe_grid(
        self, control_points: np.ndarray, sizes: np.ndarray, buffer_size: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Return the parameters of :meth:`build_grid` for regions of ``sizes`` at the origin of a padded buffer."""
        axes = (..., slice(None, None, -1), *[None] * len(buffer_size))
        parameters = {"control_points": (2 * control_points[:, ::-1] + 1) / buffer_size[axes]}
        if self.padding != "zeros":
            parameters["limits"] = np.stack([np.ones(sizes.shape), 2 * sizes])[axes] / buffer_size[axes]
        return parameters

    def build_grid(self, parameters: Mapping[str, torch.Tensor], patch_size: Sequence[int]) -> torch.Tensor:
        """Return the ``(patches, *patch_size, dims)`` grid for ``grid_sample``."""
        grid = _upsample_linear(parameters["control_points"], patch_size)
        if self.padding != "zeros":
            half_voxel, end = parameters["limits"]
            if self.padding == "reflection":
                grid = end - (end - grid.abs_()).abs_()
            grid.clamp_(half_voxel, end - half_voxel)
        return grid.sub_(1).movedim(1, -1)

    def sample_intensity_parameters(
        self, rng: np.random.RandomState, shape: Sequence[int], channel_count: int, strength: float = 1.0
    ) -> dict[str, np.ndarray]:
        """Sample the parameters of :meth:`apply_intensity`, independently for each image.

        Args:
            shape: ``(batch, channels, *size)``, where the channels are ``channel_count`` blocks of context slices.
            strength: a factor on every range.
        """
        batch_size, dims = shape[0], len(shape) - 2
        limits = [self.gamma, self.sharpness, self.noise, self.contrast, self.brightness, self.colour, self.colour / 2]
        draws = rng.uniform(-strength, strength, (7, batch_size, channel_count)) * np.array(limits)[:, None, None]
        draws[:5], draws[5:] = draws[:5, :, :1], draws[5:] * (channel_count > 1)
        factors = [np.exp(draws[0]), draws[1], draws[2].clip(0), (1 + draws[3]) * (1 + draws[5]), draws[4] + draws[6]]
        parameters = {"factors": np.repeat(factors, shape[1] // channel_count, 2)[(..., *[None] * dims)]}
        if self.shading:
            parameters["bias_field"] = np.exp(rng.normal(0, self.shading * strength, (batch_size, 1, *[4] * dims)))
        if self.noise:
            parameters["noise_offset"] = np.array(rng.randint(_NOISE_OFFSET_COUNT))
        return parameters

    def apply_intensity(self, images: torch.Tensor, parameters: Mapping[str, torch.Tensor]) -> torch.Tensor:
        """Return an augmented copy of ``(batch, channels, *size)`` images."""
        exponent, blend, noise_std, gain, offset = parameters["factors"]
        images = (
            images.abs().add_(1e-6).log_().mul_(exponent).exp_().copysign_(images) if self.gamma else images.clone()
        )
        if self.shading:
            images *= _upsample_linear(parameters["bias_field"], images.shape[2:])
        if self.sharpness:
            _blend_with_blur(images, blend)
        if self.contrast or self.brightness or self.colour:
            shift = torch.addcmul(offset, images.mean(tuple(range(2, images.ndim)), keepdim=True), 1 - gain)
            images.mul_(gain).add_(shift)
        if self.noise:
            start, count = parameters["noise_offset"], images.numel()
            series = _get_noise_series(count + _NOISE_OFFSET_COUNT, images.device)
            is_async = is_async_device(images)
            noise = series[start + torch.arange(count, device=images.device)] if is_async else series[start:][:count]
            images.addcmul_(noise.view(images.shape), noise_std)
        return images


def sample_cutmix_masks(rng: np.random.RandomState, images: torch.Tensor) -> torch.Tensor:
    """Sample one box for each image, as a boolean ``(batch, rows, columns)`` mask."""
    size = np.array(images.shape[2:])
    sides = size * rng.uniform(0.2, 0.7, (len(images), len(size)))
    starts = rng.random_sample(sides.shape) * (size - sides)
    rows, columns = (
        to_device(abs(np.arange(length) + 0.5 - (start + side / 2)[:, None]) < side[:, None] / 2, images.device)
        for length, start, side in zip(size, starts.T, sides.T, strict=True)
    )
    return rows[:, :, None] & columns[:, None]


def apply_cutmix(images: torch.Tensor, masks: torch.Tensor) -> torch.Tensor:
    """Fill the masked box of each ``(batch, channels, rows, columns)`` image from the previous image in the batch."""
    return torch.where(masks[:, None], images.roll(1, 0), images)


def _create_rotation(dims: int, a: int, b: int, angle: float) -> np.ndarray:
    matrix, cosine, sine = np.eye(dims), math.cos(angle), math.sin(angle)
    matrix[a, a], matrix[a, b], matrix[b, a], matrix[b, b] = cosine, -sine, sine, cosine
    return matrix


def _upsample_linear(points: torch.Tensor, size: Sequence[int]) -> torch.Tensor:
    """Interpolate with aligned corners, by matrix products, which are faster here than ``F.interpolate``."""
    for side in size:
        points = points.movedim(2, -1) @ _get_interpolation_weights(points.shape[2], side, points.device)
    return points


@cache
def _get_interpolation_weights(point_count: int, side: int, device: torch.device) -> torch.Tensor:
    distances = abs(np.linspace(0, point_count - 1, side) - np.arange(point_count)[:, None])
    return to_device((1 - distances).clip(0), device)


@cache
def _get_noise_series(count: int, device: torch.device) -> torch.Tensor:
    """Batches take random segments of one series, because sampling it costs more than all other augmentations."""
    return torch.randn(count, generator=torch.Generator().manual_seed(0)).to(device)


def _blend_with_blur(images: torch.Tensor, blend: torch.Tensor) -> None:
    """Blend in place with the in-plane 3 x 3 mean. Border pixels are unchanged."""
    rows = (images[..., :-2, :] + images[..., 1:-1, :]).add_(images[..., 2:, :])
    total = (rows[..., :-2] + rows[..., 1:-1]).add_(rows[..., 2:])
    images[..., 1:-1, 1:-1].mul_(1 - blend).addcmul_(total, blend / 9)
