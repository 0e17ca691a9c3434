from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from monai.transforms import Compose, RandFlipd, Resized, ShiftIntensityd

from leanseg.data import LabelSchema, Plan, RandSlicePairsd, SlicePairs
from leanseg.data.planning.preprocessing import stack_context_slices
from leanseg.data.sampling.cache import CachedCase, DatasetCache
from leanseg.data.sampling.patches import PatchLocation, PatchSampler
from leanseg.errors import InputError
from leanseg.transforms import Augment
from leanseg.transforms.augment import apply_cutmix, sample_cutmix_masks
from tests.helpers import compute_dice

CPU = torch.device("cpu")


def create_sampler(image, label, patch, **augment):
    classes, intensity = LabelSchema.from_table({1: "a"}), {"name": "ZScore"}
    plan = Plan(classes=classes, pictures=False, channels=1, spacing_mm=(2, 1, 1), patch=patch, intensity=intensity)
    return PatchSampler([CachedCase(image[None], {"label": label}, 0)], plan, Augment(**augment), CPU)


def test_slice_groups_worked_example():
    slices = SlicePairs().get_slice_indices(0)
    assert slices == [0, 4, 8, 12, 9, 13, 17, 21]
    assert Counter(slices[b] - slices[a] for a, b in SlicePairs().find_pairs_within(slices)) == {5: 3, 9: 4, 13: 3}


def test_the_papers_batch_has_16_slices_and_36_distinct_pairs():
    groups, pairs = SlicePairs(on_organ=1).draw(np.random.RandomState(0), [200, 200], [[(90, 110)]] * 2)
    assert [len(slices) for _, slices in groups] == [8, 8] and len({frozenset(pair) for pair in pairs.tolist()}) == 36


@given(
    st.lists(st.integers(2, 40), min_size=3, max_size=5),
    st.sampled_from(["self", "within", "between"]),
    st.integers(0, 99),
)
def test_pairs_have_the_requested_type(depths, kind, seed):
    patients = [0, 0, *range(1, len(depths) - 1)]
    groups, pairs = SlicePairs(gaps=(1, 2, 3), kinds=(kind,), volumes=4).draw(
        np.random.RandomState(seed), depths, None, patients
    )
    members = [(volume, index) for volume, slices in groups for index in slices]
    assert all(0 <= index < depths[volume] for volume, index in members)
    for (v, a), (w, b) in ((members[i], members[j]) for i, j in pairs):
        assert {
            "self": (v, a) == (w, b),
            "within": v == w and b - a in (1, 2, 3),
            "between": patients[v] != patients[w],
        }[kind]


def test_2d_images_are_paired_by_cyclic_shifts():
    _, pairs = SlicePairs(teeth=1, matchings=1).draw(np.random.RandomState(0), [1] * 9)
    assert pairs.tolist() == [[0, 1], [1, 2], [2, 3], [3, 0]]


def test_the_transform_works_in_a_monai_pipeline():
    volume = torch.arange(60).expand(1, 4, 5, 60)
    pipeline = Compose([RandSlicePairsd(["image", "label"], label_key="label")]).set_random_state(3)
    first, second = (pipeline({"image": volume, "label": (abs(volume - 30) < 5).int()}) for _ in range(2))
    slices = first["image"][0, 0, 0]
    assert set((slices[first["pairs"][:, 1]] - slices[first["pairs"][:, 0]]).tolist()) == {5, 9, 13}
    assert torch.equal(first["label"], (abs(first["image"] - 30) < 5).int()) and not torch.equal(
        first["image"], second["image"]
    )


def test_end_slices_are_repeated_as_context():
    stacks = stack_context_slices(torch.arange(4.0).view(1, 4, 1, 1), torch.tensor([0, 2, 3]), 1)
    assert stacks.flatten(1).tolist() == [[0, 0, 1], [1, 2, 3], [2, 3, 3]]


def test_without_augmentation_a_patch_is_a_crop_padded_with_zeros():
    image = torch.rand(3, 20, 6)
    sampler = create_sampler(image, (image > 0.5).int(), (8, 10))
    batch = sampler.crop_patches(
        np.random.RandomState(0), [PatchLocation(sampler.cases[0], np.array([1, 9.5, 2.5]), [1])]
    )
    expected = F.pad(image[1, 6:14], (2, 2))
    torch.testing.assert_close(batch["image"][0, 0], expected, atol=1e-5, rtol=0)
    assert torch.equal(batch["label"][0], (expected > 0.5).long())


@given(
    st.integers(0, 1000), st.sampled_from([(32, 40), (16, 32, 40)]), st.sampled_from(["zeros", "reflection", "border"])
)
def test_labels_move_with_their_image(seed, patch, padding):
    label = torch.zeros(20, 44, 36, dtype=torch.uint8)
    label[:, 8:30, 3:22] = 1
    sampler = create_sampler(
        label.half(), label, patch, rotate=180, tilt=15, zoom=(0.7, 1.4), elastic=0.03, flip="always", padding=padding
    )
    batch = sampler.sample_batch(np.random.RandomState(seed), 2)
    assert batch["label"].shape == (2, *patch) and compute_dice(batch["image"][:, 0] > 0.5, batch["label"] > 0) > 0.98


@given(
    st.integers(0, 1000), st.sampled_from([(24, 20), (8, 12, 10)]), st.sampled_from(["zeros", "reflection", "border"])
)
def test_a_batch_equals_torchs_resampling_of_each_whole_image(seed, patch, padding):
    dims, images = len(patch), [torch.rand(size) for size in ((9, 30, 17), (12, 15, 40), (7, 22, 22))]
    sampler = create_sampler(
        images[0], (images[0] > 0.5).int(), patch, rotate=180, tilt=20, elastic=0.03, padding=padding
    )
    locations = [PatchLocation(CachedCase(image[None], {}, 0), np.array(image.shape) / 2, [3]) for image in images]
    batch = sampler.crop_patches(np.random.RandomState(seed), locations)

    rng, augment = np.random.RandomState(seed), sampler.augment
    matrices = np.array([augment.sample_matrix(rng, sampler.plan.spacing_mm[-dims:], False) for _ in locations])
    control_points = torch.tensor(
        augment.sample_control_points(rng, matrices, np.array([p.center[-dims:] for p in locations]), patch)
    )
    positions = F.interpolate(control_points, patch, mode="bilinear" if dims == 2 else "trilinear", align_corners=True)
    for image, coordinates, actual in zip(images, positions.movedim(1, -1).float(), batch["image"], strict=True):
        whole = image[3] if dims == 2 else image
        grid = ((2 * coordinates + 1) / torch.tensor(whole.shape) - 1).flip(-1)
        expected = F.grid_sample(whole[None, None], grid[None], padding_mode=padding, align_corners=False)[0]
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@given(st.integers(0, 1000), st.sampled_from([(8, 10), (9, 11), (8, 10, 9)]), st.sampled_from(["never", "always"]))
def test_an_unwarped_patch_is_a_block_of_the_images_own_voxels(seed, patch, flip):
    image = torch.arange(12 * 30 * 30.0).view(12, 30, 30)
    sampler = create_sampler(image, image.int(), patch, rotate=40, zoom=(0.5, 2), elastic=0.1, flip=flip, unwarped=1)
    rng = np.random.RandomState(seed)
    batch = sampler.crop_patches(
        rng, [PatchLocation(sampler.cases[0], np.array([5, 14, 14]) + rng.uniform(-1, 1, 3), [5])]
    )
    label = batch["label"][0]
    torch.testing.assert_close(batch["image"][0, 0], label.float(), atol=0.01, rtol=0)
    steps = [label.diff(dim=axis).unique().tolist() for axis in range(len(patch))]
    assert (np.abs(steps) if flip == "always" else np.array(steps)).tolist() == [[900], [30], [1]][-len(patch) :]


def test_cutmix_copies_one_box_from_the_previous_image():
    images = torch.arange(4.0).view(4, 1, 1, 1).expand(4, 2, 20, 30)
    inside = sample_cutmix_masks(np.random.RandomState(0), images)
    assert [set(image.unique().tolist()) for image in apply_cutmix(images, inside)] == [{0, 3}, {0, 1}, {1, 2}, {2, 3}]
    assert torch.equal(inside, inside.any(1, keepdim=True) & inside.any(2, keepdim=True))


def test_slices_of_one_volume_share_their_geometry():
    image = torch.rand(1, 30, 30).expand(5, 30, 30)
    sampler = create_sampler(image, (image > 0.5).int(), (16, 16), rotate=90, zoom=(0.5, 2), elastic=0.05)
    batch = sampler.crop_patches(
        np.random.RandomState(0), [PatchLocation(sampler.cases[0], np.array([0, 15.0, 15]), [0, 4])]
    )
    assert torch.equal(*batch["image"]) and torch.equal(*batch["label"])


def test_volumes_are_not_mirrored_by_default_and_rotations_are_rigid_in_millimeters():
    rng, spacing = np.random.RandomState(0), np.array([5.0, 1, 1])
    for _ in range(20):
        matrix = (
            Augment(rotate=30, tilt=30, flip="pictures").sample_matrix(rng, spacing, is_2d=False)
            * spacing[:, None]
            / spacing
        )
        assert np.allclose(matrix @ matrix.T, np.eye(3)) and np.linalg.det(matrix) == pytest.approx(1)


def test_arrays_over_the_memory_limit_are_mapped_from_an_unlinked_file(tmp_path):
    cache, arrays = DatasetCache(CPU, tmp_path, budget=100), [np.arange(n, dtype=np.int32) for n in (20, 21, 1000)]
    kept = [cache.cache_array(array) for array in arrays]
    assert [np.shares_memory(tensor.numpy(), array) for tensor, array in zip(kept, arrays, strict=True)] == [
        True,
        False,
        False,
    ]
    assert all(map(np.array_equal, kept, arrays)) and not list(tmp_path.iterdir())


@given(st.integers(0, 1000))
def test_side_preserving_augmentation_keeps_left_on_the_left(seed):
    augment = Augment(rotate=180, quarter_turns=True, flip="always").preserve_sides()
    assert (np.diag(augment.sample_matrix(np.random.RandomState(seed), (1, 1), True)) > 0.7).all()


def test_patch_transforms_move_auxiliary_targets_with_the_label():
    image = torch.rand(1, 30, 30)
    plain = create_sampler(image, (image > 0.5).int(), (16, 16))
    plain.cases[0].targets["instances"] = (image * 9).int()
    transform = Compose([RandFlipd(["image", "label"], 1, 1), ShiftIntensityd("image", 2)])
    locations = [PatchLocation(plain.cases[0], np.array([0, 14.5, 14.5]), [0])]
    before, after = (
        sampler.crop_patches(np.random.RandomState(0), locations)
        for sampler in (plain, replace(plain, patch_transform=transform))
    )
    torch.testing.assert_close(after, {k: v.flip(-1) + 2 * (k == "image") for k, v in before.items()})
    with pytest.raises(InputError, match=r"shape \(1, 16, 16\)"):
        replace(plain, patch_transform=Resized("image", (8, 8))).crop_patches(np.random.RandomState(0), locations)
