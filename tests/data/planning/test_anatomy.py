"""Plan decisions that depend on the labeled structures: components, resolution and mirroring."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from leanseg.data import Case, Cases, LabelSchema, Planner, find_cases
from leanseg.data.planning.anatomy import find_fixed_structures
from leanseg.data.planning.fingerprint import analyze_dataset
from leanseg.data.planning.preprocessing import preprocess_image
from leanseg.data.planning.structures import measure_structures
from leanseg.transforms.objects import label_components, separate_objects
from tests.helpers import save_2d_image, save_volume


def make_ball(shape, center, radius):
    return radius >= np.linalg.norm(np.indices(shape).T - center, axis=-1).T


def analyze_labels(root, labels, spacing=(2, 2, 2), foregrounds=None, instances=False):
    """Write ``labels`` with noisy images that are bright in ``foregrounds``, and return their fingerprint."""
    rng = np.random.default_rng(0)
    for number, (label, foreground) in enumerate(zip(labels, foregrounds or labels, strict=True)):
        image = rng.normal(60 + 100 * (foreground > 0), 8)
        for directory, array in (("images", image), ("labels", label)):
            if label.ndim == 2:
                save_2d_image(root / f"{directory}/{number}.png", array.astype(np.uint8))
            else:
                save_volume(root / f"{directory}/{number}.nii", array.astype(np.uint8), np.diag([*spacing, 1]))
    return analyze_dataset(find_cases(root), instances)


def create_plan(dataset, classes=None, **settings):
    return Planner(**settings).create_plan(dataset.fingerprints["training"], classes or dataset.classes)


def compute_training_label(dataset, plan):
    case = dataset.cases.training[0]
    scan, _ = case.read()
    return preprocess_image(scan, plan).compute_targets(case.read_label(scan, plan.classes), plan)["label"]


@given(st.tuples(*[st.integers(1, 9)] * 3), st.tuples(*[st.integers(0, 3)] * 3))
def test_a_box_has_its_analytic_statistics(size, start):
    label = np.pad(np.ones(size, np.uint8), [(offset, 2) for offset in start])
    _, box = measure_structures(label, 2, instances=False)
    assert box.centroid == pytest.approx(np.add(start, (np.array(size) - 1) / 2))
    assert box.spread == pytest.approx(np.array(size) / 12**0.5)
    assert box.widths == pytest.approx([2 * size[1] * size[2] / (size[1] + size[2])])
    assert box.extents.tolist() == [list(size)]


@pytest.mark.parametrize(
    ("rows", "radii", "expected"),
    [
        ((20, 21, 19, 20), (8, 8, 7, 8), (1,)),
        ((10, 29, 14, 25), (8, 8, 8, 8), ()),
        ((20, 21, 19, 20), (5, 12, 6, 11), ()),
        ((20, 20), (8, 8), ()),
        ((20,), (8,), ()),
    ],
    ids=["constant", "varying position", "varying size", "two patients", "one patient"],
)
def test_keep_largest_needs_a_constant_position_and_size(tmp_path, rows, radii, expected):
    labels = [make_ball((40, 40, 26), (14, row, 13), radius) for row, radius in zip(rows, radii, strict=True)]
    dataset = analyze_labels(tmp_path, labels)
    assert create_plan(dataset).postprocessing.keep_largest == expected
    assert create_plan(dataset, LabelSchema.from_table({1: "Liver_tumor"})).postprocessing.keep_largest == ()
    assert create_plan(dataset, keep_largest=True).postprocessing.keep_largest == (1,)
    assert create_plan(dataset, keep_largest=False).postprocessing.keep_largest == ()


@pytest.mark.parametrize(("case_count", "expected"), [(12, (1, 2)), (10, ())])
def test_one_outlier_label_among_many_does_not_decide_keep_largest(tmp_path, case_count, expected):
    typical = np.zeros((30, 30, 10), np.uint8)
    typical[:10, :10], typical[:10, 20:], typical[20:, :10] = 1, 2, 3
    outlier = typical.copy()
    outlier[15:20, 15, :] = 1  # 5% of class 1 is detached
    outlier[1:10, 20:], outlier[0, 22:] = 0, 0  # class 2 is very small
    outlier[20:, :10, 5] = 0  # class 3 has two large components
    dataset = analyze_labels(tmp_path, [outlier] + [typical] * (case_count - 1))
    assert create_plan(dataset).postprocessing.keep_largest == expected


def test_real_gliomas_are_not_fixed_structures_but_real_organs_are(public_data_directory):
    def find_fixed(image_pattern, label_directory, label_names):
        cases = [
            Case((public_data_directory / image_pattern.format(name),), label_directory / f"{name}.nii.gz")
            for name in label_names
        ]
        dataset = analyze_dataset(Cases(label_directory, cases))
        return find_fixed_structures(dataset.fingerprints["training"], dataset.classes)

    labels = public_data_directory / "lgg/labels"
    names = sorted(path.name.removesuffix(".nii.gz") for path in labels.iterdir())
    assert {find_fixed("lgg/images/{}_0000.nii.gz", labels, names[start : start + 3]) for start in (0, 3, 6)} == {()}
    labels = public_data_directory / "chaos_mr_t2spir/labels"
    assert find_fixed("chaos_mr_t2spir/images/{}.nii.gz", labels, ["chaos_08", "chaos_33", "chaos_36"]) == (1, 2, 3, 4)


@pytest.mark.parametrize("has_large_lesion", [False, True])
@pytest.mark.parametrize(
    ("shape", "settings"),
    [((96, 96), {}), ((96, 96), {"same_magnification": True}), ((96, 96, 24), {}), ((96, 96, 24), {"spatial_dims": 3})],
)
def test_small_lesions_survive_preprocessing(tmp_path, shape, settings, has_large_lesion):
    label = np.zeros(shape, np.uint8)
    for number in range(4):
        label[(slice(7 + 17 * number, 10 + 17 * number), slice(9, 12), 2 + 5 * number)[: len(shape)]] = 1
    label[40:90, 40:90] = has_large_lesion
    dataset = analyze_labels(tmp_path, [label], (1, 1, 1))
    resampled = compute_training_label(dataset, create_plan(dataset, resolution=24, **settings))
    assert resampled.mean() == label.mean() and label_components(resampled > 0).max() == 4 + has_large_lesion


def test_thin_slices_are_not_merged_over_a_flat_lesion(tmp_path):
    label = np.zeros((64, 64, 20), np.uint8)
    label[10:50, 10:50, 7] = 1
    assert create_plan(analyze_labels(tmp_path, [label], (1, 1, 1)), resolution=16).spacing_mm == (1, 4, 4)


def test_stray_voxels_do_not_raise_the_resolution(tmp_path):
    label = make_ball((96, 96), (40, 40), 28).astype(np.uint8)
    label[90, 90] = label[2, 90] = label[90:92, 2:4] = label[40:42, 71:73] = 1
    assert create_plan(analyze_labels(tmp_path, [label]), resolution=24).field_pixels == 24


@pytest.mark.parametrize("side", [3, 5, 8, 12])
def test_small_instances_survive_erosion_and_the_size_threshold(tmp_path, side):
    label = np.kron(np.arange(1, 17).reshape(4, 4), np.pad(np.ones((side, side), int), 4))
    dataset = analyze_labels(tmp_path, [label], instances=True)
    plan = create_plan(dataset, resolution=16, instances=True, margin=2)
    settings = plan.postprocessing
    assert (
        separate_objects(compute_training_label(dataset, plan), settings.smallest_object, settings.margin).max() == 16
    )


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize(
    ("codes", "first_columns", "second_columns", "expected"),
    [
        ((1, 2), (24, 26, 22, 25), (70, 72, 68, 74), False),
        ((1, 0), (24, 26, 22, 25), (70, 72, 68, 74), False),
        ((1, 2), (12, 55, 48, 50), (36, 80, 72, 75), False),
        ((1, 0), (12, 55, 48, 50), (36, 80, 72, 75), False),
        ((1, 1), (24, 26, 22, 25), (70, 72, 68, 74), True),
        ((1, 2), (24, 70, 22, 74), (70, 26, 68, 25), True),
        ((1, 0), (24, 70, 22, 74), (70, 26, 68, 25), True),
    ],
    ids=["two classes", "one of two", "shifted pair", "one of a shifted pair", "one class", "random", "random one"],
)
def test_mirroring_is_off_if_the_side_identifies_a_class(
    tmp_path, codes, first_columns, second_columns, expected, is_transposed
):
    pairs = np.array(
        [
            [make_ball((96, 96), (row, column), 8) for column in columns]
            for row, *columns in zip((30, 60, 40, 66), first_columns, second_columns, strict=True)
        ]
    )
    pairs = pairs.swapaxes(2, 3) if is_transposed else pairs
    dataset = analyze_labels(tmp_path, list(np.tensordot(pairs, codes, (1, 0))), foregrounds=list(pairs.any(1)))
    plan = create_plan(dataset, flip_average=True)
    assert plan.mirroring == plan.flip_average == expected
    assert create_plan(dataset, mirroring=not expected).mirroring != expected
