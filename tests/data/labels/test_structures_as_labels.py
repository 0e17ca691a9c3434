"""Named masks and nested regions as labels."""

import json
import shutil

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk

from leanseg.data import LabelSchema, find_cases
from leanseg.data.discovery.find import find_inputs
from leanseg.errors import InputError
from leanseg.io import read_image
from leanseg.io.dicom_rtstruct import write_rtstruct
from leanseg.io.dicom_seg import write_dicom_seg
from tests.data.labels.partial_data import (
    AFFINE,
    LIVER,
    NESTED,
    ORGANS,
    SPLEEN,
    TUMOR,
    analyze_cases,
    get_possible_names,
    make_ball,
    read_labels,
    save_cases,
    save_image,
)
from tests.helpers import compute_dice, save_json, save_series, save_volume

EMPTY = np.zeros_like(LIVER)
IN_LIVER, IN_TUMOR, IN_SPLEEN = (6, 18, 16), (13, 18, 16), (32, 18, 16)


def save_dicom_case(directory, label_path, masks, write=write_rtstruct, manufacturer="A planning system"):
    image = np.random.default_rng(list(directory.name.encode())).integers(0, 99, LIVER.shape)
    save_series(directory, image, AFFINE)
    label_path.parent.mkdir(exist_ok=True)
    write({name: mask.T for name, mask in masks.items()}, read_image(directory), label_path)
    dataset = pydicom.dcmread(label_path)
    dataset.Manufacturer = manufacturer
    dataset.save_as(label_path)


def test_a_directory_of_masks_matches_names_across_cases(tmp_path):
    masks = [{"liver": LIVER, "spleen": SPLEEN}, {"case1_Liver": LIVER}, {"liver": LIVER, "spleen": EMPTY}]
    save_cases(tmp_path, masks)
    dataset = analyze_cases(tmp_path)
    whole, missing, absent = read_labels(dataset)
    assert dataset.classes.names == ("background", "liver", "spleen") and not dataset.cases.unlabeled
    assert np.array_equal(whole.values.T, ORGANS) and np.array_equal(absent.values.T, LIVER)
    assert get_possible_names(missing, dataset.classes, IN_SPLEEN) == {"background", "spleen"}


def test_a_directory_for_each_case_holds_its_image_and_its_masks(tmp_path):
    for name in ("s1", "s2"):
        shutil.copyfile(save_image(tmp_path / "scratch", name), save_volume(tmp_path / f"data/{name}/ct.nii", ORGANS))
    for name, mask in (("liver", LIVER), ("spleen", SPLEEN)):
        save_volume(tmp_path / f"data/s1/segmentations/{name}.nii", mask.astype(np.uint8), AFFINE)
    dataset = analyze_cases(tmp_path / "data")
    assert np.array_equal(read_labels(dataset)[0].values.T, ORGANS) and dataset.cases.unlabeled[0].name == "s2"
    assert [case.name for case in find_inputs(tmp_path / "data")] == ["ct", "ct"]


def test_a_single_file_with_a_generic_name_is_a_label_map(tmp_path):
    save_image(tmp_path, "a"), save_volume(tmp_path / "labels/a/segmentation.nii", ORGANS, AFFINE)
    assert np.array_equal(read_labels(analyze_cases(tmp_path))[0].values.T, ORGANS)


def test_masks_inside_one_another_are_nested_regions(tmp_path):
    protruding = TUMOR.copy()
    protruding[13, 18, 26:28] = True
    masks = [
        {"liver": LIVER, "tumor": TUMOR},
        {"liver": LIVER},
        {"tumor": TUMOR},
        {"liver": LIVER, "tumor": protruding},
    ]
    dataset = analyze_cases(save_cases(tmp_path, masks))
    both, outer, inner, protruded = read_labels(dataset)
    assert dataset.classes.regions == {"liver": (1, 2), "tumor": (2,)}
    assert np.array_equal(both.values.T, NESTED) and np.array_equal(protruded.values.T == 2, protruding)
    assert get_possible_names(outer, dataset.classes, IN_LIVER) == {"liver", "tumor"}
    assert get_possible_names(outer, dataset.classes, IN_SPLEEN) == {"background"}
    assert get_possible_names(inner, dataset.classes, IN_LIVER) == {"background", "liver"}
    sizes = [case.label.region_sizes for case in dataset.fingerprints["training"][1:3]]
    assert np.array_equal(sizes, [[LIVER.sum(), np.nan], [np.nan, TUMOR.sum()]], equal_nan=True)


def test_a_small_overlap_leaves_both_classes_possible_and_a_large_one_is_refused(tmp_path):
    dataset = analyze_cases(save_cases(tmp_path / "a", [{"liver": LIVER, "spleen": make_ball((27, 18, 16), 6)}]))
    assert get_possible_names(read_labels(dataset)[0], dataset.classes, (22, 18, 16)) == {"liver", "spleen"}
    path = save_cases(tmp_path / "b", [{"first": LIVER, "second": np.roll(LIVER, 1, 0)}])
    with pytest.raises(InputError, match=r"neither separate nor nested.*--structures"):
        analyze_cases(path)
    assert np.array_equal(read_labels(analyze_cases(path, structures="first"))[0].values.T, LIVER)


def test_structures_are_selected_in_order_and_a_typo_gets_the_nearest_name(tmp_path):
    path = save_cases(tmp_path, [{"liver": LIVER, "spleen": SPLEEN, "tumor": TUMOR}], structures=["tumor"])
    assert analyze_cases(path).classes.names == ("background", "tumor")
    assert np.array_equal(read_labels(analyze_cases(path, structures="Spleen, liver"))[0].values.T, 2 * LIVER + SPLEEN)
    with pytest.raises(InputError, match=r"Unknown structure 'splene'. Did you mean 'spleen'"):
        analyze_cases(path, structures="liver,splene")


def test_structures_select_among_declared_classes(tmp_path):
    dataset = analyze_cases(save_cases(tmp_path, [ORGANS], labels_={"1": "liver", "2": "spleen"}), structures="spleen")
    assert dataset.classes.output_codes.tolist() == [0, 2] and np.array_equal(read_labels(dataset)[0].values.T, SPLEEN)


def test_label_maps_beside_named_masks_need_a_table(tmp_path):
    labels = [ORGANS, {"spleen": SPLEEN, "liver": LIVER}]
    with pytest.raises(InputError, match="which code is which structure"):
        analyze_cases(save_cases(tmp_path, labels))
    dataset = analyze_cases(save_cases(tmp_path, labels, labels_={"1": "liver", "2": "spleen"}))
    assert all(np.array_equal(label.values.T, ORGANS) for label in read_labels(dataset))


@pytest.mark.parametrize("write", [write_dicom_seg, write_rtstruct])
@pytest.mark.parametrize(
    ("image", "label"),
    [
        ("images/a", "labels/a.dcm"),
        ("images/a", "labels/a/RS.dcm"),
        ("images/a", "labels/RS.1.2.3.dcm"),
        ("images/a", "images/a/RS.dcm"),
        ("ct", "contours/1-1.dcm"),
    ],
)
def test_a_dicom_label_is_paired_with_its_series(tmp_path, write, image, label):
    (tmp_path / label).parent.mkdir(parents=True)
    save_dicom_case(tmp_path / image, tmp_path / label, {"liver": LIVER, "tumor": TUMOR}, write)
    dataset = analyze_cases(tmp_path)
    assert len(dataset.cases) == 1 and np.array_equal(read_labels(dataset)[0].values.T, NESTED)


def test_a_prediction_beside_its_series_is_no_label(tmp_path):
    save_dicom_case(tmp_path / "images/a", tmp_path / "images/a_rtstruct.dcm", {"liver": LIVER}, manufacturer="leanseg")
    assert not find_cases(tmp_path).training


def test_an_rtstruct_with_dozens_of_structures_needs_a_selection(tmp_path):
    masks = {f"ring {number}": make_ball((4 + number, 4, 4), 1) for number in range(24)} | {"GTV": TUMOR}
    save_dicom_case(tmp_path / "images/a", tmp_path / "labels/a.dcm", masks)
    with pytest.raises(InputError, match=r"a.dcm: holds 25 structures \(ring 0.*GTV.*--structures"):
        analyze_cases(tmp_path)
    assert np.array_equal(read_labels(analyze_cases(tmp_path, structures="gtv"))[0].values.T, TUMOR)


def test_the_layers_of_a_slicer_segmentation_are_nested_regions(tmp_path):
    reference = sitk.ReadImage(save_image(tmp_path, "a"))
    layers = sitk.GetImageFromArray(np.stack([LIVER.T, TUMOR.T], -1).astype(np.uint8), isVector=True)
    layers.CopyInformation(reference)
    for layer, name in enumerate(("liver", "tumor")):
        for key, value in {"Name": name, "Layer": layer, "LabelValue": 1}.items():
            layers.SetMetaData(f"Segment{layer}_{key}", str(value))
    (tmp_path / "labels").mkdir()
    sitk.WriteImage(layers, tmp_path / "labels/a.seg.nrrd")
    dataset = analyze_cases(tmp_path)
    assert dataset.classes.regions["liver"] == (1, 2) and np.array_equal(read_labels(dataset)[0].values.T, NESTED)


def test_a_real_rtstruct_gives_the_published_mask(tmp_path, public_data_directory):
    source = public_data_directory / "dicom_labels/sarcoma"
    shutil.copytree(source / "dicom/STS_002/PET", tmp_path / "export")
    (label,) = read_labels(dataset := analyze_cases(tmp_path))
    case = dataset.cases.training[0]
    published = type(case)(case.image, source / "nifti/STS_002/PET_mask.nii.gz")
    assert (
        compute_dice(label.values > 0, published.read_label(case.read()[0], LabelSchema.from_codes([1])).values > 0)
        > 0.99
    )


@pytest.mark.parametrize(
    ("table", "names", "regions"),
    [
        ({"whole": [1, 2, 3], "core": [2, 3], "enhancing": 3}, "whole core enhancing", [(1, 2, 3), (2, 3), (3,)]),
        ({"kidney": [1, 2, 3], "masses": [2, 3], "tumor": [2]}, "kidney tumor masses", [(1, 2, 3), (2, 3), (2,)]),
        ({"whole": [1, 2, 4], "core": [1, 4], "enhancing": [4]}, "core whole enhancing", [(1, 2, 3), (1, 3), (3,)]),
    ],
)
def test_nnunet_regions_have_one_class_for_each_code(tmp_path, table, names, regions):
    content = {"labels": {"background": 0, **table, "ignore": 7}, "regions_class_order": [1, 2, 3]}
    classes = find_cases(save_json(tmp_path / "list.json", content)).classes
    assert classes.names[1:] == tuple(names.split()) and classes.ignore == (7,)
    assert classes.regions == dict(zip(table, regions, strict=True))
    assert LabelSchema.model_validate_json(classes.model_dump_json()) == classes


def test_a_case_with_only_the_outer_region_leaves_the_inner_class_possible(tmp_path):
    table, keys = {"background": 0, "liver": [1, 2], "tumor": [2]}, [{}, {"labeled_classes": ["liver"]}]
    dataset = analyze_cases(save_cases(tmp_path, [NESTED, LIVER], case_keys=keys, labels_=table))
    assert get_possible_names(read_labels(dataset)[1], dataset.classes, IN_TUMOR) == {"liver", "tumor"}


def test_a_plain_schema_is_saved_without_the_keys_of_partial_labels():
    assert set(json.loads(LabelSchema.from_codes([1]).model_dump_json())) == {"names", "codes", "instances", "colours"}
