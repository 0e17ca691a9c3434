import shutil

import numpy as np
import pytest
from PIL import Image

from leanseg.errors import InputError
from leanseg.io import (
    find_dicom_labels,
    find_scans,
    has_structures,
    read_image,
    read_label,
    read_series_reference,
    read_structures,
)
from leanseg.io.dicom_rtstruct import write_rtstruct
from leanseg.io.dicom_seg import write_dicom_seg
from tests.helpers import reorient_array, save_2d_image, save_series, save_volume
from tests.io.dicom_files import VOLUME

MASK = VOLUME > 0


@pytest.fixture
def scan(tmp_path):
    save_series(tmp_path / "series", VOLUME)
    return read_image(tmp_path / "series")


def test_directory_has_one_structure_for_each_volume(tmp_path, scan):
    directory = tmp_path / "masks"
    save_volume(directory / "liver.nii.gz", *reorient_array(MASK * np.uint8(255), scan.affine))
    save_volume(directory / "rib_1.nii", np.where(MASK, 0.7, 0.2))
    save_volume(directory / "spleen.nii", np.zeros(MASK.shape))
    save_volume(directory / "all.nii", np.digitize(VOLUME, [0, 500]).astype("u1"))
    save_2d_image(directory / "preview.png", np.eye(4, dtype="u1"))
    (directory / "statistics.json").write_text("{}")
    structures = read_structures(directory, scan)
    assert has_structures(directory) and list(structures) == ["all", "liver", "rib_1", "spleen"]
    np.testing.assert_equal([structures["liver"], structures["rib_1"]], [MASK.T, MASK.T])
    assert "all" in structures and not structures["spleen"].any()
    with pytest.raises(InputError, match=r"all\.nii: .* 2 nonzero values"):
        structures["all"]
    shutil.copy(directory / "spleen.nii", directory / "liver.nii")
    with pytest.raises(InputError, match="both hold the structure 'liver'"):
        read_structures(directory, scan)


def test_2d_files_are_structures_of_a_2d_image_and_slices_of_a_volume(tmp_path, scan):
    mask = np.pad(np.ones((20, 20), bool), 13)
    image = read_image(save_2d_image(tmp_path / "image.png", mask * np.uint8(99)))
    save_2d_image(tmp_path / "masks/rib1.png", mask)
    save_2d_image(tmp_path / "masks/rib2.jpg", mask * np.uint8(255))
    assert [has_structures(tmp_path / "masks", other) for other in (image, scan, None)] == [True, False, False]
    np.testing.assert_equal(dict(read_structures(tmp_path / "masks", image)), {"rib1": mask[None], "rib2": mask[None]})


def test_color_mask_may_be_drawn_on_black_or_white(tmp_path):
    mask = np.pad(np.eye(8, dtype=bool), 1)
    image = read_image(save_2d_image(tmp_path / "image.png", mask * np.uint8(99)))
    for name, background in (("black", 0), ("white", 255)):
        save_2d_image(tmp_path / f"masks/{name}.png", np.where(mask[..., None], (255, 0, 0), background).astype("u1"))
    structures = read_structures(tmp_path / "masks", image)
    np.testing.assert_equal(dict(structures), {"black": mask[None], "white": mask[None]})


def test_black_on_white_mask_is_refused_unless_its_palette_or_name_decides(tmp_path):
    mask = np.pad(np.ones((6, 9), bool), 8)
    image = read_image(save_2d_image(tmp_path / "image.png", mask * np.uint8(99)))
    indexed = Image.fromarray(mask.astype("u1"))
    indexed.putpalette([255, 255, 255, 0, 0, 0])
    inverted = ~mask * np.uint8(255)
    files = {"gray.png": inverted, "lossy.jpg": inverted, "bilevel.png": ~mask, "background.png": inverted}
    for name, pixels in (files | {"indexed.png": indexed, "stroma.png": inverted // 255}).items():
        save_2d_image(tmp_path / "masks" / name, pixels)
    structures = read_structures(tmp_path / "masks", image)
    np.testing.assert_equal([structures[name][0] for name in ("indexed", "stroma", "background")], [mask, ~mask, ~mask])
    for name in ("gray", "lossy", "bilevel"):
        with pytest.raises(InputError, match=f"{name}.*invert the mask"):
            structures[name]


def test_label_maps_and_series_have_no_structures(tmp_path, scan):
    label = save_volume(tmp_path / "label.nii", MASK.astype("u1"))
    assert not any(map(has_structures, (label, scan.path, scan.slice_files[0], tmp_path / "missing")))


def test_dicom_labels_are_found_among_the_slices_of_their_series(tmp_path, scan):
    paths = [scan.path / "RS", tmp_path / "z/seg.dcm"]
    for write_label, path in zip((write_rtstruct, write_dicom_seg), paths, strict=True):
        write_label({"liver": MASK.T}, scan, path)
        with pytest.raises(InputError, match=f"{path.name}: is a DICOM (SEG|RTSTRUCT)"):
            read_image(path)
    labels, series = find_dicom_labels(tmp_path), read_series_reference(scan.path)
    assert [label.path for label in labels] == paths and len(series.series_uids) == 1
    for label in labels:
        assert label.series_uids == series.series_uids
        assert label.frame_of_reference_uids == series.frame_of_reference_uids
    assert find_scans(tmp_path) == [scan.path]
    assert list(map(has_structures, (*paths, tmp_path / "z", scan.path))) == [True, True, True, False]


def test_slicer_layers_may_overlap(public_data_directory):
    directory = public_data_directory / "formats_3d/slicer_nrrd"
    image, path = read_image(directory / "CTChest4.nrrd"), directory / "SegmentationOverlapping.seg.nrrd"
    assert has_structures(path) and not has_structures(image.path)
    structures, label = read_structures(path, image), read_label(directory / "Segmentation.seg.nrrd", image)
    for value, name in label.names.items():
        assert structures.label_values[name] == value and np.array_equal(structures[name], label.data[0] == value)
    assert label.data[0][structures["overlapping sphere"]].any()
