import gzip

import itk
import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk

from leanseg.errors import InputError
from leanseg.io import read_image, read_label, write_atomically, write_mask
from tests.helpers import make_oblique_affine, reorient_array, save_volume

ARRAY = np.arange(5 * 7 * 4, dtype=np.int16).reshape(5, 7, 4)


def read_with_itk(path):
    image = itk.imread(str(path))
    axes = itk.array_from_matrix(image.GetDirection()) * np.array(image.GetSpacing())
    return np.column_stack([axes, image.GetOrigin()]), itk.array_from_image(image)


@pytest.mark.parametrize("suffix", [".nii", ".nii.gz", ".nrrd", ".nhdr", ".mha", ".mhd"])
def test_every_format_gives_the_same_scan_and_an_itk_aligned_mask(tmp_path, suffix):
    path = tmp_path / f"scan{suffix}"
    sitk.WriteImage(sitk.ReadImage(save_volume(tmp_path / "first.nii", ARRAY)), path)
    scan = read_image(path)
    assert np.array_equal(scan.data[0], ARRAY.T)
    np.testing.assert_allclose(scan.affine, make_oblique_affine(), atol=1e-4)

    write_mask(scan.data[0] * 3, scan, tmp_path / "mask.nii.gz")
    (expected_geometry, image), (geometry, mask) = read_with_itk(path), read_with_itk(tmp_path / "mask.nii.gz")
    np.testing.assert_allclose(geometry, expected_geometry, atol=1e-4)
    assert np.array_equal(mask, image * 3) and mask.max() > 255


def test_a_mask_keeps_both_forms_and_the_units_but_no_text(tmp_path):
    image = nib.Nifti1Image(ARRAY, None)
    image.set_sform(np.diag([0.001, 0.002, 0.003, 1]), 2)
    image.set_qform(np.diag([-0.001, -0.002, 0.003, 1]), 1)
    image.header.set_xyzt_units("meter")
    image.header["descrip"] = b"Planted Name"
    nib.save(image, tmp_path / "SCAN.NII.GZ")
    scan = read_image(tmp_path / "SCAN.NII.GZ")
    assert scan.spacing == pytest.approx([3, 2, 1])
    write_mask(scan.data[0] > 9, scan, tmp_path / "mask.nii")
    mask = nib.load(tmp_path / "mask.nii")
    assert np.allclose(mask.get_sform(), image.get_sform()) and np.allclose(mask.get_qform(), image.get_qform())
    assert mask.header.get_xyzt_units()[0] == "meter" and b"Planted" not in (tmp_path / "mask.nii").read_bytes()


@pytest.mark.parametrize(
    ("shape", "expected"), [((5, 7, 4, 1), (1, 4, 7, 5)), ((5, 7, 2, 1, 2), (2, 2, 7, 5)), ((20, 7), (1, 1, 7, 20))]
)
def test_axes_after_the_third_become_channels(tmp_path, shape, expected):
    scan = read_image(save_volume(tmp_path / "scan.nii", ARRAY.reshape(shape)))
    assert np.array_equal(scan.data, ARRAY.reshape(shape).T.reshape(expected))


def test_non_finite_voxels_are_replaced_and_counted_in_images_and_refused_in_labels(tmp_path, caplog):
    damaged = ARRAY.astype(np.float32)
    damaged[1, 1, 1], damaged[3, 4, 2] = np.nan, -np.inf
    scan = read_image(save_volume(tmp_path / "scan.nii", damaged))
    assert np.array_equal(scan.data[0], ARRAY.T) and "replaced 2 voxels" in caplog.text
    with pytest.raises(InputError, match=r"scan\.nii: the label holds NaN"):
        read_label(tmp_path / "scan.nii", scan)


@pytest.mark.parametrize("damage", ["truncated", "flipped bit", "empty", "text"])
def test_damaged_files_are_named(tmp_path, damage):
    compressed = bytearray(gzip.compress(save_volume(tmp_path / "scan.nii", ARRAY).read_bytes(), compresslevel=0))
    compressed[-20] ^= damage == "flipped bit"
    content = {"truncated": compressed[:-60], "empty": b"", "text": b"version https://git-lfs"}.get(damage, compressed)
    (tmp_path / "bad.nii.gz").write_bytes(content)
    with pytest.raises(InputError, match=r"bad\.nii\.gz: cannot be read"):
        read_image(tmp_path / "bad.nii.gz")


@pytest.mark.parametrize("suffix", [".nrrd", ".mha"])
def test_truncated_itk_files_are_refused(tmp_path, suffix):
    path = tmp_path / f"scan{suffix}"
    for compress in (False, True):
        sitk.WriteImage(sitk.GetImageFromArray(ARRAY), path, compress)
        path.write_bytes(path.read_bytes()[:-40])
        with pytest.raises(InputError, match="scan"):
            read_image(path)


def test_oversized_headers_are_refused(tmp_path):
    header = nib.Nifti1Header()
    header.set_data_shape((30000, 30000, 30000))
    (tmp_path / "a.nii").write_bytes(header.binaryblock + bytes(4))
    (tmp_path / "b.nrrd").write_text(
        "NRRD0004\ntype: short\ndimension: 3\nsizes: 30000 30000 30000\nencoding: raw\nendian: little\n\n"
    )
    (tmp_path / "c.pgm").write_bytes(b"P5 10000 10000 255 ")
    for name in ("a.nii", "b.nrrd", "c.pgm"):
        with pytest.raises(InputError, match=f"{name}.* past the limit"):
            read_image(tmp_path / name)


class TestLabelGrids:
    @pytest.fixture
    def image(self, tmp_path):
        return read_image(save_volume(tmp_path / "image.nii", ARRAY))

    def test_rounding_and_storage_order_do_not_matter(self, image, tmp_path):
        array, affine = reorient_array(ARRAY, make_oblique_affine())
        assert np.array_equal(
            read_label(save_volume(tmp_path / "l.nii", array, affine.round(3)), image).data, image.data
        )

    @pytest.mark.parametrize(
        "affine",
        [
            np.eye(4),
            make_oblique_affine((0.8, 1.3, 2.0)),
            make_oblique_affine() @ nib.affines.from_matvec(np.eye(3), (1, 0, 0)),
        ],
    )
    def test_another_position_is_refused_with_both_geometries(self, image, tmp_path, affine):
        with pytest.raises(
            InputError, match=r"l\.nii \(5 x 7 x 4 voxels of .* image\.nii \(5 x 7 x 4".replace(" image", ".*image")
        ):
            read_label(save_volume(tmp_path / "l.nii", ARRAY, affine), image)

    def test_channels_are_aligned_too(self, image, tmp_path):
        second = save_volume(tmp_path / "t2.nii", *reorient_array(2 * ARRAY, make_oblique_affine()))
        assert np.array_equal(read_image([image.path, second]).data, [ARRAY.T, 2 * ARRAY.T])


def test_failed_write_keeps_only_the_previous_file(tmp_path):
    (tmp_path / "out.txt").write_text("earlier")
    with pytest.raises(OSError, match=r"out\.txt"), write_atomically(tmp_path / "out.txt") as temporary_path:
        temporary_path.write_text("half")
        raise OSError(28, "No space left on device")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


class TestRealFiles:
    @pytest.mark.parametrize(
        "name", ["hippocampus_001_image_4d.nii.gz", "hippocampus_001_image.hdr", "hippocampus_001_label.mha"]
    )
    def test_conversions_equal_the_original(self, public_data_directory, name):
        original = read_image(
            public_data_directory
            / f"msd_hippocampus/{'images' if 'image' in name else 'labels'}Tr/hippocampus_001.nii.gz"
        )
        converted = read_image(public_data_directory / "formats_3d/converted" / name)
        assert np.array_equal(converted.data, original.data) and converted.has_orientation == ("hdr" not in name)
        assert not converted.has_orientation or np.allclose(converted.affine, original.affine)

    @pytest.mark.parametrize("name", ["anatomical.nii", "example4d.nii.gz", "example_nifti2.nii.gz"])
    def test_nifti_variants_match_nibabel(self, public_data_directory, name, tmp_path):
        expected, scan = (
            nib.load(public_data_directory / "formats_3d/nifti" / name),
            read_image(public_data_directory / "formats_3d/nifti" / name),
        )
        assert np.array_equal(scan.data.squeeze(), expected.get_fdata().T)
        write_mask(scan.data[0] > 0, scan, tmp_path / "mask.nii.gz")
        assert np.allclose(nib.load(tmp_path / "mask.nii.gz").affine, expected.affine)

    def test_scaled_voxels_are_hounsfield_units(self, public_data_directory):
        path = public_data_directory / "btcv_ct_windowed/images/btcv_0002.nii.gz"
        np.testing.assert_allclose(read_image(path).data[0], nib.load(path).get_fdata().T, atol=1e-3)

    def test_slicer_segments_are_read_and_overlaps_refused(self, public_data_directory):
        directory = public_data_directory / "formats_3d/slicer_nrrd"
        image = read_image(directory / "CTChest4.nrrd")
        label = read_label(directory / "Segmentation.seg.nrrd", image)
        lung_code = next(code for code, name in label.names.items() if name == "right lung")
        assert label.shape == image.shape and image.data[label.data == lung_code].mean() < -600
        with pytest.raises(InputError, match=r"segments '.*' and '.*' overlap"):
            read_label(directory / "SegmentationOverlapping.seg.nrrd", image)
