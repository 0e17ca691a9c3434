"""Label maps that are partial: ``ignore``, ``labeled_classes``, ``empty_slices`` and the field of view."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from leanseg.data import Case, LabelSchema, Planner, find_cases
from leanseg.data.labels.label import UNKNOWN, Label
from leanseg.data.labels.resizing import resize_label
from leanseg.data.planning.preprocessing import preprocess_image
from leanseg.data.planning.split import split_cases
from leanseg.errors import InputError
from leanseg.transforms.resample import resize_classes
from tests.data.labels.partial_data import (
    AFFINE,
    LIVER,
    ORGANS,
    SHAPE,
    SPLEEN,
    analyze_cases,
    get_possible_names,
    make_ball,
    read_labels,
    save_cases,
)
from tests.helpers import save_2d_image, save_json, save_volume

NAMES = {"0": "background", "1": "liver", "2": "spleen"}
WITH_IGNORE = NAMES | {"9": "ignore"}


def keep_slices(label, axis, indices, fill=0):
    result = np.full_like(label, fill)
    np.moveaxis(result, axis, 0)[indices] = np.moveaxis(label, axis, 0)[indices]
    return result


def create_plan(dataset, **settings):
    return Planner(**settings).create_plan(dataset.fingerprints["training"], dataset.classes)


@pytest.mark.parametrize("table", [WITH_IGNORE, {"background": 0, "liver": 1, "spleen": 2, "Ignore": 9}])
def test_the_ignore_code_is_unknown_and_is_no_class(tmp_path, table):
    stored = keep_slices(ORGANS, 2, [16], fill=9)
    dataset = analyze_cases(save_cases(tmp_path, [stored], labels_=table))
    assert dataset.classes.names == ("background", "liver", "spleen")
    assert np.array_equal(read_labels(dataset)[0].values.T, np.where(stored == 9, np.int16(UNKNOWN), stored))
    assert np.isnan(dataset.fingerprints["training"][0].label.region_sizes).all()


def test_code_0_can_be_the_ignore_code(tmp_path):
    stored = keep_slices(np.where(LIVER, 2, 1), 2, [16])
    dataset = analyze_cases(save_cases(tmp_path, [stored], labels_={"ignore": 0, "background": 1, "liver": 2}))
    assert np.array_equal(read_labels(dataset)[0].values.T, stored - 1)


def test_scribbles_without_any_background_are_refused(tmp_path):
    with pytest.raises(InputError, match="no training label marks any background"):
        analyze_cases(save_cases(tmp_path, [np.where(ORGANS, ORGANS, 9)], labels_=WITH_IGNORE))


def test_classes_that_were_not_labeled_remain_possible_in_the_background(tmp_path):
    keys = [{"labeled_classes": ["Liver"]}, {"labeled_classes": ["liver", "spleen"]}]
    dataset = analyze_cases(save_cases(tmp_path, [LIVER, ORGANS], case_keys=keys, labels_=NAMES))
    partial, whole = read_labels(dataset)
    assert get_possible_names(partial, dataset.classes, (32, 18, 16)) == {"background", "spleen"}
    assert get_possible_names(partial, dataset.classes, (13, 18, 16)) == {"liver"}
    assert whole.values.dtype == np.uint8 and np.array_equal(whole.values.T, ORGANS)
    assert np.array_equal(dataset.fingerprints["training"][0].label.region_sizes, [LIVER.sum(), np.nan], equal_nan=True)


def test_a_misspelled_labeled_class_is_refused_with_the_nearest_name(tmp_path):
    with pytest.raises(InputError, match=r"case0.nii: in 'labeled_classes'.*Did you mean 'liver'"):
        analyze_cases(save_cases(tmp_path, [LIVER], case_keys=[{"labeled_classes": ["livre"]}], labels_=NAMES))


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize("indices", [[8, 12, 16, 20], [15], [14, 15], [9, 10, 11, 12, 17, 18, 19, 20]])
def test_sparse_slices_are_refused_until_their_meaning_is_given(tmp_path, axis, indices):
    stored = keep_slices(LIVER.astype(np.uint8), axis, indices)
    path = save_cases(tmp_path, [stored])
    with pytest.raises(InputError, match=f"case0.nii.*axis {'ijk'[axis]}.*empty_slices"):
        analyze_cases(path)
    assert np.array_equal(read_labels(analyze_cases(path, empty_slices="background"))[0].values.T, stored)
    expected = keep_slices(LIVER.astype(np.int16), axis, indices, fill=UNKNOWN)
    assert np.array_equal(read_labels(analyze_cases(path, empty_slices="ignore"))[0].values.T, expected)


def test_slices_along_several_axes_are_all_labeled(tmp_path):
    is_outlined = np.zeros(SHAPE, bool)
    is_outlined[13], is_outlined[:, 18], is_outlined[..., 16] = True, True, True
    path = save_cases(tmp_path, [LIVER & is_outlined])
    with pytest.raises(InputError, match="empty_slices"):
        analyze_cases(path)
    assert np.array_equal(read_labels(analyze_cases(path, empty_slices="ignore"))[0].values.T >= 0, is_outlined)


def test_dataset_json_sets_empty_slices_for_a_directory(tmp_path):
    save_cases(tmp_path, [keep_slices(ORGANS, 2, [16])])
    save_json(tmp_path / "dataset.json", {"empty_slices": "ignore"})
    assert read_labels(analyze_cases(tmp_path))[0].is_partial
    assert not read_labels(analyze_cases(tmp_path, empty_slices="background"))[0].is_partial
    save_json(tmp_path / "dataset.json", {"empty_slices": "skip"})
    with pytest.raises(InputError, match="'ignore' or 'background'"):
        find_cases(tmp_path)


@pytest.mark.parametrize("step", [1, 3, 5])
@pytest.mark.parametrize(
    "lesions",
    [
        [((20, 18, 15), 2)],
        [((20, 18, 15), 5)],
        [((20, 18, 5), 3), ((20, 18, 15), 3), ((20, 18, 25), 3)],
        [((8, 8, 5), 4), ((30, 25, 15), 4), ((10, 28, 25), 2)],
    ],
)
def test_small_and_multiple_lesions_are_not_sparse(tmp_path, lesions, step):
    label = np.any([make_ball(center, radius) for center, radius in lesions], 0)[..., ::step]
    dataset = analyze_cases(save_cases(tmp_path, [label], np.diag([1, 1, step, 1])))
    assert dataset.fingerprints["training"][0].label.sparse_slices is None


def test_the_outside_of_a_mask_and_transparent_pixels_are_unknown(tmp_path):
    rgba = np.random.default_rng(0).integers(0, 255, (20, 30, 4), np.uint8)
    rgba[..., 3] = 255 * (np.arange(30) >= 5)
    fov_mask = np.broadcast_to(np.arange(20)[:, None] < 15, (20, 30))
    paths = [
        save_2d_image(tmp_path / f"{n}.png", a) for n, a in enumerate((rgba, np.eye(20, 30, dtype=bool), fov_mask))
    ]
    case = Case((paths[0],), *paths[1:])
    label = case.read_label(case.read()[0], LabelSchema.from_codes([1]))
    assert np.array_equal(label.values[0] >= 0, fov_mask & (rgba[..., 3] > 0))
    assert not label.fill_outside_fov().is_partial


@given(st.tuples(*[st.integers(1, 12)] * 3), st.tuples(*[st.integers(0, 8)] * 3), st.sampled_from([0, 1, 2, -2]))
def test_one_labeled_voxel_survives_any_resizing(size, voxel, value):
    values = np.full((9, 9, 9), UNKNOWN, np.int16)
    values[voxel] = value
    resized = resize_label(Label(values, (frozenset({0, 1}),)), size)
    assert resized.dtype == np.int16 and set(resized.ravel()) - {UNKNOWN} == {value}
    assert (
        abs((np.argwhere(resized == value) + 0.5) / size - (np.add(voxel, 0.5)) / 9) <= 0.5 / np.minimum(size, 9) + 1e-9
    ).all()


def test_an_outlined_slice_keeps_its_outline_when_thin_slices_are_merged():
    resized = resize_label(Label(keep_slices(ORGANS.astype(np.int16), 1, [17], UNKNOWN).swapaxes(0, 1)), (9, 20, 16))
    assert np.array_equal(resized[4], resize_classes(ORGANS[None, :, 17], (1, 20, 16))[0])
    assert (np.delete(resized, 4, 0) == UNKNOWN).all()


def test_instances_are_not_eroded_where_an_unlabeled_area_cuts_them(tmp_path):
    ids = np.zeros((48, 48), np.uint8)
    ids[4:24, 4:40], ids[28:44, 4:40], ids[:, 30:] = 1, 2, 255
    save_2d_image(tmp_path / "images/a.png", ids * np.uint8(50)), save_2d_image(tmp_path / "labels/a.png", ids)
    save_json(tmp_path / "dataset.json", {"instances": True, "labels": {"255": "ignore"}})
    dataset = analyze_cases(tmp_path)
    plan = create_plan(dataset, margin=2)
    targets = preprocess_image(dataset.cases.training[0].read()[0], plan).compute_targets(read_labels(dataset)[0], plan)
    assert targets["label"][0, 14].tolist() == [0] * 6 + [1] * 24 + [UNKNOWN] * 18
    assert np.array_equal(targets["instances"] > 0, targets["label"] > 0) and targets["instances"].max() == 2


def make_scribbles(label):
    is_stroke = np.zeros(SHAPE, bool)
    is_stroke[:, 18, 12:21] = True
    return np.where(is_stroke, label, 9)


PARTIAL_FORMS = {"slices": lambda label: keep_slices(label, 2, [13, 18], fill=9), "scribbles": make_scribbles}


@pytest.mark.parametrize("form", PARTIAL_FORMS)
def test_slices_and_scribbles_give_the_plan_of_whole_labels(tmp_path, form):
    labels = [np.roll(ORGANS, shift, 0) for shift in (-1, 0, 1, 0)]
    whole = analyze_cases(save_cases(tmp_path / "whole", labels, labels_=NAMES))
    partial = analyze_cases(save_cases(tmp_path / "partial", map(PARTIAL_FORMS[form], labels), labels_=WITH_IGNORE))
    expected, actual = (create_plan(dataset, resolution=36, spatial_dims=3) for dataset in (whole, partial))
    assert actual.model_dump(exclude={"classes", "postprocessing"}) == expected.model_dump(
        exclude={"classes", "postprocessing"}
    )
    assert actual.postprocessing.keep_largest == (1, 2) and not actual.mirroring


@pytest.mark.parametrize("form", PARTIAL_FORMS)
def test_partial_labels_of_lesions_or_of_a_paired_organ_keep_all_components(tmp_path, form):
    lesions = [make_ball((column, 18, 16), 6) for column in (7, 32, 18, 26)]
    for name, labels in (("lesions", lesions), ("paired", [SPLEEN | SPLEEN[::-1]] * 4)):
        stored = [PARTIAL_FORMS[form](label.astype(np.uint8)) for label in labels]
        dataset = analyze_cases(save_cases(tmp_path / name, stored, labels_={"1": "target", "9": "ignore"}))
        assert create_plan(dataset).postprocessing.keep_largest == ()


def test_small_lesions_on_single_slices_still_raise_the_resolution(tmp_path):
    stored = keep_slices(make_ball((20, 18, 16), 1.5).astype(np.uint8), 2, [16], fill=9)
    path = save_cases(tmp_path, [stored], labels_={"1": "lesion", "9": "ignore"})
    plan = create_plan(analyze_cases(path), resolution=16)
    assert plan.spacing_mm[1] == AFFINE[0, 0] / 2 and plan.postprocessing.block_averaging


def test_partial_labels_are_held_out_only_on_request_and_blank_ones_are_unlabeled(tmp_path):
    labels = [keep_slices(ORGANS, 2, [index], fill=9) for index in range(12, 18)] + [np.full(SHAPE, 9)]
    keys = [{"patient": number} for number in range(7)]
    dataset = analyze_cases(save_cases(tmp_path, labels, case_keys=keys, labels_=WITH_IGNORE))
    counts = [[len(cases) for cases in vars(split_cases(dataset, min_patients=n)).values()] for n in (5, 1)]
    assert counts == [[6, 0, 1, 0], [5, 1, 1, 0]]


def test_a_label_that_is_whole_inside_its_mask_has_sizes(tmp_path):
    mask = save_volume(tmp_path / "fov.nii", make_ball((20, 18, 16), 21).astype(np.uint8), AFFINE)
    dataset = analyze_cases(save_cases(tmp_path, [ORGANS], case_keys=[{"mask": str(mask)}]))
    assert dataset.fingerprints["training"][0].label.region_sizes.tolist() == [LIVER.sum(), SPLEEN.sum()]
