from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageFilter

from leanseg.data import Case, LabelSchema, find_cases
from leanseg.data.labels.decoding import decode_label_map
from leanseg.data.planning.fingerprint import analyze_dataset
from leanseg.errors import InputError, raise_validation_errors
from leanseg.io import convert_nibabel_image
from tests.helpers import compute_dice, save_2d_image, save_volume

LABEL_MAP = np.zeros((40, 56), np.uint8)
LABEL_MAP[5:20, 8:30], LABEL_MAP[24:38, 30:50] = 1, 2
MASK = LABEL_MAP > 0
MASK_255 = MASK * np.uint8(255)
BINARY_SCHEMA = LabelSchema.from_table({0: "background", 1: "vessel"})


def make_color_mask(indices, *colors):
    return np.array(colors, np.uint8)[indices.astype(int)]


def make_palette_mask(indices, *colors):
    image = Image.fromarray(indices.astype(np.uint8)).convert("P")
    image.putpalette(np.ravel(colors).tolist())
    return image


def make_case(directory, label, name="a.png"):
    noise = np.random.default_rng(list(name.encode())).integers(0, 255, np.shape(label)[:2], np.uint8)
    image = save_2d_image((directory / "images" / name).with_suffix(".png"), noise)
    return Case((image,), save_2d_image(directory / "labels" / name, label))


def read_indices(case, classes):
    return case.read_label(case.read()[0], classes).values.squeeze()


BINARY_ENCODINGS = {
    "0 and 1": MASK.astype(np.uint8),
    "0 and 255": MASK_255,
    "one bit": MASK,
    "16 bits": MASK * np.uint16(65535),
    "RGB": make_color_mask(MASK, (0, 0, 0), (255, 255, 255)),
    "white first in the palette": make_palette_mask(~MASK, (255, 255, 255), (0, 0, 0)),
    "nearly gray palette": make_palette_mask(MASK, (4, 2, 4), (252, 254, 252)),
    "red on black": make_color_mask(MASK, (0, 0, 0), (200, 0, 0)),
    "green on a transparent layer": make_color_mask(MASK, (255, 255, 255, 0), (0, 255, 0, 128)),
    "black on a transparent layer": make_color_mask(MASK, (0, 0, 0, 0), (0, 0, 0, 255)),
    "soft edges": Image.fromarray(MASK_255).filter(ImageFilter.GaussianBlur(0.7)),
}


@pytest.mark.parametrize("encoding", BINARY_ENCODINGS)
def test_binary_encodings_decode_equally_with_and_without_a_schema(tmp_path, encoding):
    case = make_case(tmp_path, BINARY_ENCODINGS[encoding])
    for classes in (BINARY_SCHEMA, analyze_dataset(find_cases(tmp_path)).classes):
        assert len(classes) == 2 and np.array_equal(read_indices(case, classes), MASK)


@pytest.mark.parametrize("encoding", ["0 and 255", "red on black"])
def test_jpeg_mask_is_thresholded(tmp_path, encoding):
    case = make_case(tmp_path, BINARY_ENCODINGS[encoding], "a.jpg")
    assert compute_dice(read_indices(case, analyze_dataset(find_cases(tmp_path)).classes) > 0, MASK) > 0.98


def test_a_directory_may_mix_1_and_255_and_hold_negative_cases(tmp_path):
    cases = [
        make_case(tmp_path, label, f"{n}.png") for n, label in enumerate((MASK_255, MASK_255 // 255, 0 * MASK_255))
    ]
    dataset = analyze_dataset(find_cases(tmp_path))
    assert not dataset.errors and [read_indices(case, dataset.classes).sum() for case in cases] == [
        MASK.sum(),
        MASK.sum(),
        0,
    ]


def test_a_bright_class_alone_in_a_file_is_still_that_class(tmp_path):
    make_case(tmp_path, np.array([0, 63, 252], np.uint8)[LABEL_MAP])
    make_case(tmp_path, MASK * np.uint8(252), "b.png")
    assert analyze_dataset(find_cases(tmp_path)).classes.output_codes.tolist() == [0, 63, 252]


def test_all_labels_empty_is_an_error(tmp_path):
    make_case(tmp_path, 0 * MASK_255)
    cases = find_cases(tmp_path)
    assert "empty" in analyze_dataset(cases).errors[0]
    cases.classes = BINARY_SCHEMA
    assert "every training label is empty" in analyze_dataset(cases).errors[0]


@pytest.mark.parametrize("dtype", [np.int16, np.float32, np.float64])
def test_codes_with_gaps_and_whole_numbers_stored_as_floats(tmp_path, dtype):
    codes = (np.array([0, 205, 420])[LABEL_MAP[..., None]] * (1 - 1e-7 * (dtype == np.float64))).astype(dtype)
    case = Case((save_volume(tmp_path / "images/a.nii", codes),), save_volume(tmp_path / "labels/a.nii", codes))
    classes = analyze_dataset(find_cases(tmp_path)).classes
    assert classes.output_codes.tolist() == [0, 205, 420] and np.array_equal(read_indices(case, classes), LABEL_MAP.T)
    with pytest.raises(InputError, match=r"a\.nii: holds the undeclared label code 420"):
        read_indices(case, LabelSchema.from_table({205: "myocardium"}))


def test_interpolated_classes_are_refused(tmp_path):
    blurred = LABEL_MAP[..., None] * np.float32(0.8)
    with pytest.raises(InputError, match="not whole numbers"):
        read_indices(Case((save_volume(tmp_path / "a.nii", blurred),), tmp_path / "a.nii"), BINARY_SCHEMA)


@pytest.mark.parametrize("values", [(0, 1, 2), (0, 128, 255), (0, 1, 255)])
def test_a_third_class_is_not_thresholded(tmp_path, values):
    with pytest.raises(InputError, match="undeclared label code"):
        read_indices(make_case(tmp_path, np.array(values, np.uint8)[LABEL_MAP]), BINARY_SCHEMA)


def test_codes_that_share_a_name_merge_under_the_lowest(tmp_path):
    case = make_case(tmp_path, LABEL_MAP * 3)
    merged = LabelSchema.from_table({0: "Background", 6: "liver", 3: "Liver"})
    assert merged.output_codes.tolist() == [0, 3] and np.array_equal(read_indices(case, merged), MASK)
    assert np.array_equal(read_indices(case, LabelSchema.from_table({3: "background", 6: "spleen"})), LABEL_MAP == 2)


def test_several_colors_need_a_table(tmp_path):
    case = make_case(tmp_path, make_color_mask(LABEL_MAP, (0, 0, 0), (255, 0, 0), (0, 0, 255)))
    assert "#ff0000, #0000ff" in analyze_dataset(find_cases(tmp_path)).errors[0]
    classes = LabelSchema.from_table({1: "a", 2: "b"}, colours={"#ff0000": 1, "#0000ff": 2})
    assert np.array_equal(read_indices(case, classes), LABEL_MAP)


def test_a_color_palette_gives_its_indices_if_all_files_agree(tmp_path):
    case = make_case(tmp_path, make_palette_mask(LABEL_MAP, (0, 0, 0), (128, 0, 0), (0, 128, 0)))
    assert np.array_equal(read_indices(case, analyze_dataset(find_cases(tmp_path)).classes), LABEL_MAP)
    make_case(tmp_path, make_palette_mask(LABEL_MAP, (0, 0, 0), (0, 128, 0), (128, 0, 0)), "b.png")
    cases = find_cases(tmp_path)
    for cases.classes in (None, LabelSchema.from_table({1: "a", 2: "b"})):
        assert "#008000" in analyze_dataset(cases).errors[0]


def test_instances_from_ids_and_from_a_binary_mask(tmp_path):
    classes = LabelSchema.from_table({1: "gland"}, instances=True)
    for label in (LABEL_MAP * np.uint16(700), MASK_255, BINARY_ENCODINGS["soft edges"]):
        assert np.array_equal(read_indices(make_case(tmp_path, label), classes), LABEL_MAP)


def test_slicer_segments_match_by_name_even_when_cropped(tmp_path):
    for name, order in (("a", ["liver", "spleen"]), ("b", ["Spleen", "Liver"])):
        for directory in ("images", "labels"):
            (tmp_path / directory).mkdir(exist_ok=True)
        sitk.WriteImage(sitk.GetImageFromArray(np.stack([LABEL_MAP + ord(name)] * 2)), tmp_path / f"images/{name}.nrrd")
        label = sitk.GetImageFromArray(np.stack([LABEL_MAP if name == "a" else (3 - LABEL_MAP) * MASK] * 2))[8:50, 5:38]
        for index, segment in enumerate(order):
            for key, value in (("Name", segment), ("LabelValue", index + 1), ("Layer", 0)):
                label.SetMetaData(f"Segment{index}_{key}", str(value))
        sitk.WriteImage(label, tmp_path / f"labels/{name}.seg.nrrd")
    dataset = analyze_dataset(cases := find_cases(tmp_path))
    assert dataset.classes.names == ("background", "liver", "spleen") and len(cases.training) == 2
    assert all(np.array_equal(read_indices(case, dataset.classes)[0], LABEL_MAP) for case in cases.training)


def test_real_angiogram_labels_in_all_their_encodings(public_data_directory):
    for path in sorted((public_data_directory / "ICA_NJ/label").iterdir()):
        expected = np.array(Image.open(path).convert("L")) > 127
        assert np.array_equal(read_indices(Case((path,), path), BINARY_SCHEMA), expected), path.name


INSTANCE_SCHEMA = LabelSchema.from_table({1: "gland"}, instances=True)


def infer_schema(directory):
    dataset = analyze_dataset(find_cases(directory))
    raise_validation_errors(dataset.errors)
    return dataset.classes


@pytest.mark.parametrize("name", ["a.png", "a.jpg"])
@pytest.mark.parametrize("colors", [((255, 96, 55), (250, 50, 83)), ((200, 0, 0), (255, 0, 0))])
def test_similar_colors_are_not_merged(tmp_path, colors, name):
    make_case(tmp_path, make_color_mask(LABEL_MAP.repeat(3, 0).repeat(3, 1), (0, 0, 0), *colors), name)
    with pytest.raises(InputError, match="'colours'"):
        infer_schema(tmp_path)


def test_similar_colors_in_different_files_are_not_merged(tmp_path):
    make_case(tmp_path, make_color_mask(MASK, (0, 0, 0), (255, 96, 55)))
    make_case(tmp_path, make_color_mask(MASK, (0, 0, 0), (255, 110, 40)), "b.png")
    with pytest.raises(InputError, match="'colours'"):
        infer_schema(tmp_path)


@pytest.mark.parametrize(
    "colors", [[(200, 0, 0), (150, 200, 150)], [(0, 0, 0), (0, 0, 255)], [(128,) * 3, (0, 0, 0)], [(0, 0, 0)]]
)
def test_palette_with_a_white_background_gives_its_indices(tmp_path, colors):
    labels = [np.minimum(LABEL_MAP, len(colors)), 0 * LABEL_MAP]
    cases = [
        make_case(tmp_path, make_palette_mask(label, (255, 255, 255), *colors), f"{index}.png")
        for index, label in enumerate(labels)
    ]
    classes = infer_schema(tmp_path)
    assert classes.output_codes.tolist() == list(range(len(colors) + 1))
    assert np.array_equal([read_indices(case, classes) for case in cases], labels)


def test_declared_white_background_applies_to_a_gray_file(tmp_path):
    classes = LabelSchema.from_table({1: "lesion"}, colours={"#ffffff": 0, "#ff0000": 1})
    assert not read_indices(make_case(tmp_path, np.full((*MASK.shape, 3), 255, np.uint8)), classes).any()


@pytest.mark.parametrize("stray_values", [[1], [1, 2, 254], [37, 128], list(range(1, 100, 9))])
def test_stray_gray_values_are_thresholded(tmp_path, stray_values):
    label = MASK_255.copy()
    label[21, : 2 * len(stray_values) : 2] = stray_values
    case = make_case(tmp_path, label)
    for classes in (BINARY_SCHEMA, infer_schema(tmp_path)):
        assert len(classes) == 2 and np.array_equal(read_indices(case, classes), label > 127)


@pytest.mark.parametrize("code_count", [3, 11, 40])
def test_void_outlines_are_refused(tmp_path, code_count):
    label = (np.arange(48).reshape(6, 8) % code_count).astype(np.uint8).repeat(8, 0).repeat(8, 1)
    label[::8] = label[:, ::8] = 255
    case = make_case(tmp_path, label)
    with pytest.raises(InputError, match=r'"255": "ignore"'):
        infer_schema(tmp_path)
    for classes in (LabelSchema.from_codes(range(code_count)), INSTANCE_SCHEMA):
        with pytest.raises(InputError, match=r'"255": "ignore"'):
            read_indices(case, classes)
    with pytest.raises(InputError, match="undeclared label code"):
        read_indices(case, BINARY_SCHEMA)


@pytest.mark.parametrize("codes", [(1, 2, 2), (1, 2, 3), (128, 255, 255), (9, 1, 2)])
def test_label_without_code_0_needs_a_declared_background(tmp_path, codes):
    case = make_case(tmp_path, np.array(codes, np.uint8)[LABEL_MAP])
    message = f"background appears to be code {codes[0]}"
    with pytest.raises(InputError, match=message):
        infer_schema(tmp_path)
    for classes in (BINARY_SCHEMA, INSTANCE_SCHEMA):
        with pytest.raises(InputError, match=message):
            read_indices(case, classes)
    table = {codes[0]: "background", codes[1]: "gland", codes[2]: "gland"}
    assert np.array_equal(read_indices(case, LabelSchema.from_table(table)), MASK)
    assert np.array_equal(read_indices(case, LabelSchema.from_table(table, instances=True)), LABEL_MAP)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.integers(1, 60), st.sampled_from([np.uint8, np.int8, np.int16]))
def test_codes_survive_nibabel_integer_scaling(max_code, dtype):
    codes = np.arange(max_code + 1).reshape(-1, 1, 1)
    stored = nib.Nifti1Image(codes.astype(float), np.eye(4), dtype=dtype).to_bytes()
    label = convert_nibabel_image(nib.Nifti1Image.from_bytes(stored), Path("label.nii"))
    assert np.array_equal(decode_label_map(label).array, codes.T)
