"""Incomplete and inconsistent headers, with SimpleITK as the reference implementation."""

import gzip
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given, settings
from hypothesis import strategies as st

from leanseg.errors import InputError
from leanseg.io import combine_channels, convert_itk_image, convert_nibabel_image, read_image, read_label, write_mask
from tests.helpers import make_oblique_affine, save_2d_image, save_volume

ARRAY = np.arange(5 * 7 * 4, dtype=np.uint8).reshape(5, 7, 4)
SPACING = (0.8, 1.3, 2.9)
AFFINE = make_oblique_affine(SPACING)
UNIT_LPS = np.diag([-1.0, -1, 1, 1])
DIRECTIONS = "space: RAS\nspace directions: (0.8,0,0) (0,1.3,0) (0,0,2.9)\nspace origin: (1,2,3)\n"


def save_nifti(path, sform=None, sform_code=2, qform=None, pixdim=SPACING, unit="mm"):
    image = nib.Nifti1Image(ARRAY, None)
    if qform is not None:
        image.header.set_qform(qform, 1)
    if sform is not None:
        image.header.set_sform(sform, sform_code)
    image.header.set_xyzt_units(unit)
    nib.save(image, path)
    header = nib.Nifti1Header(path.read_bytes()[:348])
    header["pixdim"][1:4] = pixdim
    path.write_bytes(header.binaryblock + path.read_bytes()[348:])
    return path


def save_nrrd(path, fields):
    header = f"NRRD0005\ntype: uint8\ndimension: 3\nsizes: 5 7 4\n{fields}encoding: raw\n\n"
    path.write_bytes(header.encode() + ARRAY.tobytes("F"))
    return path


def save_metaimage(path, fields):
    header = (
        f"ObjectType = Image\nNDims = 3\nDimSize = 5 7 4\n{fields}ElementType = MET_UCHAR\nElementDataFile = LOCAL\n"
    )
    path.write_bytes(header.encode() + ARRAY.tobytes("F"))
    return path


def read_itk_affine(path):
    image = sitk.ReadImage(path)
    axes = np.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing()
    return UNIT_LPS @ nib.affines.from_matvec(axes, image.GetOrigin())


def assert_round_trip_in_itk(path):
    """The mask coincides with the image in ITK, and a label that ITK saves on the image's grid is accepted."""
    scan, mask_path, label_path = read_image(path), path.with_name("mask.nii.gz"), path.with_name("label.nrrd")
    write_mask(scan.data[0], scan, mask_path)
    np.testing.assert_allclose(read_itk_affine(mask_path), read_itk_affine(path), atol=1e-3)
    sitk.WriteImage(sitk.ReadImage(path), label_path)
    assert np.array_equal(read_label(label_path, scan).data[0], ARRAY.T)
    assert np.array_equal(read_label(mask_path, scan).data[0], ARRAY.T)


@pytest.mark.parametrize(
    "fields",
    [
        {"sform": UNIT_LPS},
        {"sform": np.eye(4), "sform_code": 1},
        {"sform": np.eye(4), "qform": AFFINE},
        {"sform": np.diag([-1.0, 1, 1, 1]), "qform": AFFINE},
        {"sform": np.eye(4), "qform": make_oblique_affine((1, 1, 1)), "pixdim": (1, 1, 1)},
        {"sform": np.diag([1.1, 1.1, 1.1, 1]) @ AFFINE, "sform_code": 4, "qform": AFFINE},
        {"qform": AFFINE},
    ],
)
def test_nifti_geometry_matches_itk(tmp_path, fields):
    path = save_nifti(tmp_path / "a.nii", **fields)
    scan = read_image(path)
    np.testing.assert_allclose(scan.affine, read_itk_affine(path), atol=1e-4)
    assert scan.spacing[::-1] == pytest.approx(fields.get("pixdim", SPACING)) and scan.has_orientation
    assert_round_trip_in_itk(path)
    np.testing.assert_allclose(nib.load(tmp_path / "mask.nii.gz").affine, nib.load(path).affine)
    nibabel_label = save_volume(tmp_path / "label.nii", ARRAY, nib.load(path).affine)
    assert np.array_equal(read_label(nibabel_label, scan).data, scan.data)


@pytest.mark.parametrize("pixdim", [(1, 1, 1), (0, 0, 0)])
def test_sform_overrides_a_placeholder_pixdim(tmp_path, pixdim):
    np.testing.assert_allclose(read_image(save_nifti(tmp_path / "a.nii", AFFINE, pixdim=pixdim)).affine, AFFINE, 1e-6)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"sform": np.diag([-1, 1, 1, 1]) @ AFFINE, "qform": AFFINE}, "qform .* sform .* opposite handedness"),
        ({"sform": AFFINE, "pixdim": (0.8, 1.3, 5)}, r"sform has the spacing 0.8 x 1.3 x 2.9, but pixdim .* x 5"),
        ({"pixdim": (0.8, 1.3, 0)}, "no spacing: pixdim"),
        ({"sform": make_oblique_affine((2, 2, 5)), "pixdim": (2, 2, 5), "unit": "meter"}, "xyzt_units"),
    ],
)
def test_ambiguous_nifti_geometry_is_refused(tmp_path, fields, message):
    with pytest.raises(InputError, match=message):
        read_image(save_nifti(tmp_path / "a.nii", **fields))


@pytest.mark.parametrize(("unit", "factor"), [("meter", 1e-3), ("micron", 1e3)])
def test_nifti_length_units_are_converted(tmp_path, unit, factor):
    affine = np.diag([factor] * 3 + [1]) @ AFFINE
    path = save_nifti(tmp_path / "a.nii", affine, pixdim=np.multiply(SPACING, factor), unit=unit)
    np.testing.assert_allclose(read_image(path).affine, AFFINE, atol=1e-4)
    assert_round_trip_in_itk(path)


@pytest.mark.parametrize(("image_class", "name"), [(nib.AnalyzeImage, "a.img"), (nib.Nifti1Image, "a.nii")])
def test_file_without_orientation_is_flagged_and_its_mask_coincides_in_itk(tmp_path, image_class, name):
    image = image_class(ARRAY, None)
    image.header.set_zooms(SPACING)
    nib.save(image, tmp_path / name)
    scan = read_image(tmp_path / name)
    np.testing.assert_allclose(scan.affine, nib.load(tmp_path / name).affine)
    assert not scan.has_orientation
    assert_round_trip_in_itk(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "fields", "mm_per_unit", "has_orientation"),
    [
        ("a.nrrd", DIRECTIONS, 1, True),
        ("a.nrrd", DIRECTIONS + 'space units: "cm" "cm" "cm"\n', 10, True),
        ("a.nrrd", DIRECTIONS + 'space units: "microns" "microns" "microns"\n', 1e-3, True),
        ("a.nrrd", DIRECTIONS.replace("space: RAS", "space dimension: 3"), 1, False),
        ("a.nrrd", "spacings: 0.8 1.3 2.9\n", 1, False),
        ("a.mha", "ElementSpacing = 0.8 1.3 2.9\n", 1, False),
        ("a.mha", "ElementSize = 0.8 1.3 2.9\n", 1, False),
        ("a.mha", "ElementSpacing = 0.8 1.3 2.9\nTransformMatrix = 0 1 0 1 0 0 0 0 1\n", 1, True),
    ],
)
def test_nrrd_and_metaimage_fields_are_interpreted(tmp_path, name, fields, mm_per_unit, has_orientation):
    path = (save_nrrd if name.endswith("nrrd") else save_metaimage)(tmp_path / name, fields)
    scan = read_image(path)
    assert scan.spacing[::-1] / mm_per_unit == pytest.approx(SPACING) and scan.has_orientation == has_orientation
    assert_round_trip_in_itk(path)


@pytest.mark.parametrize(
    ("save", "fields", "message"),
    [
        (save_nrrd, "", "no voxel spacing.*space directions"),
        (save_nrrd, "spacings: 0.8 1.3 nan\n", "no voxel spacing"),
        (save_nrrd, DIRECTIONS + 'space units: "in" "in" "in"\n', "space units"),
        (save_metaimage, "", "no voxel spacing.*ElementSpacing"),
    ],
)
def test_missing_spacing_and_unknown_units_are_refused(tmp_path, save, fields, message):
    with pytest.raises(InputError, match=message):
        read_image(save(tmp_path / "scan", fields))


@pytest.mark.parametrize("suffix", [".nrrd", ".mha", ".nii"])
def test_2d_file_keeps_its_geometry_and_pairs_with_a_png(tmp_path, suffix):
    image = sitk.GetImageFromArray(ARRAY[..., 0])
    image.SetSpacing((0.5, 0.25))
    image.SetOrigin((3, 4))
    sitk.WriteImage(image, tmp_path / f"a{suffix}")
    scan = read_image(tmp_path / f"a{suffix}")
    label = read_label(save_2d_image(tmp_path / "label.png", ARRAY[..., 0]), scan)
    write_mask(label.data[0], scan, tmp_path / "mask.nii.gz")
    mask = sitk.ReadImage(tmp_path / "mask.nii.gz")
    assert (mask.GetSpacing(), mask.GetOrigin()) == (image.GetSpacing(), image.GetOrigin())
    assert np.array_equal(sitk.GetArrayFromImage(mask), ARRAY[..., 0])


@pytest.mark.parametrize(
    ("true_suffix", "suffix"),
    [
        (".nii", ".nii.gz"),
        (".nii.gz", ".nii"),
        (".nrrd", ".nii.gz"),
        (".mha", ".nrrd"),
        (".nii", ".img"),
        (".nii.gz", ""),
    ],
)
def test_format_is_detected_by_content(tmp_path, true_suffix, suffix):
    sitk.WriteImage(sitk.ReadImage(save_volume(tmp_path / "source.nii", ARRAY)), tmp_path / f"a{true_suffix}")
    scan = read_image((tmp_path / f"a{true_suffix}").rename(tmp_path / f"b{suffix}"))
    assert np.array_equal(scan.data[0], ARRAY.T) and np.allclose(scan.affine, AFFINE, atol=1e-4)


def test_rounded_quaternion_longer_than_1_is_normalized(tmp_path):
    image = nib.Nifti1Image(ARRAY, UNIT_LPS)
    image.set_qform(UNIT_LPS, 1)
    image.header["quatern_d"] = 1.0001
    nib.save(image, tmp_path / "a.nii")
    np.testing.assert_allclose(read_image(tmp_path / "a.nii").affine, UNIT_LPS, atol=1e-4)


def test_nifti_pair_with_compressed_data_is_read(tmp_path):
    nib.save(nib.Nifti1Pair(ARRAY, AFFINE), tmp_path / "a.hdr")
    (tmp_path / "a.img.gz").write_bytes(gzip.compress((tmp_path / "a.img").read_bytes()))
    (tmp_path / "a.img").unlink()
    scan = read_image(tmp_path / "a.hdr")
    assert np.array_equal(scan.data[0], ARRAY.T) and np.allclose(scan.affine, AFFINE, atol=1e-4)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.tuples(*[st.floats(0.05, 20)] * 3), st.tuples(*[st.integers(-180, 180)] * 3), st.sampled_from([-1, 1]))
def test_consistent_header_keeps_its_affine(spacing, degrees, handedness):
    affine = make_oblique_affine(spacing, degrees) @ np.diag([handedness, 1, 1, 1])
    image = nib.Nifti1Image(ARRAY, affine)
    image.set_qform(affine, 1)
    np.testing.assert_allclose(convert_nibabel_image(image, Path("image")).affine, affine, atol=1e-4)


def test_in_memory_images_equal_their_files_and_are_not_modified(tmp_path):
    array = np.where(ARRAY == 40, np.nan, ARRAY).astype(np.float32)
    expected = read_image(save_volume(tmp_path / "a.nii", array))
    for scan in (
        convert_nibabel_image(nib.Nifti1Image(array, AFFINE), Path("image")),
        convert_nibabel_image(nib.MGHImage(array, AFFINE), Path("image")),
        convert_itk_image(sitk.ReadImage(save_volume(tmp_path / "b.nii", expected.data[0].T)), Path("image")),
    ):
        assert np.array_equal(combine_channels([scan]).data, expected.data)
        np.testing.assert_allclose(scan.affine, AFFINE, atol=1e-4)
    assert np.isnan(array).sum() == 1
    with pytest.raises(InputError, match="no affine"):
        convert_nibabel_image(nib.Nifti1Image(array, None), Path("image"))


def test_memory_error_names_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr("leanseg.io.nifti.array_from_file", lambda *_, **__: np.empty(2**62, np.uint8))
    with pytest.raises(InputError, match=r"a\.nii: there is not enough memory"):
        read_image(save_volume(tmp_path / "a.nii", ARRAY))


def test_metaimage_header_may_have_any_keys(tmp_path):
    header = "Scanner.Model = x\nNDims = 3\nDimSize = 2 2 2\nElementSpacing = 1 2 3\nElementType = MET_UCHAR\n"
    (tmp_path / "a.mha").write_bytes(f"{header}ElementDataFile = LOCAL\n".encode() + bytes(range(8)))
    assert read_image(tmp_path / "a.mha").spacing.tolist() == [3, 2, 1]
