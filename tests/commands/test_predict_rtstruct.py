import numpy as np
import pytest
from monai.bundle import run

from leanseg.cli import main
from leanseg.commands.predict import predict_masks
from leanseg.data.phantoms import make_abdomen_phantom
from leanseg.errors import InputError
from leanseg.io import read_image, read_label, read_structures
from tests.helpers import make_oblique_affine, save_series, save_volume

BUNDLE = "cfcn_liver_ct"
AFFINE = make_oblique_affine((-3.5, -3.4, 7), (5, -4, 8))
VOLUME = make_abdomen_phantom(np.random.default_rng(9), (16, 40, 48))[0].T


@pytest.mark.parametrize("interface", ["cli", "runner"])
def test_rtstruct_and_seg_equal_the_mask(get_trained_bundle, tmp_path, interface):
    bundle, series, output_directory = get_trained_bundle(BUNDLE), tmp_path / "ct", tmp_path / "out"
    save_series(series, VOLUME, AFFINE)
    if interface == "cli":
        main(["predict", str(bundle), str(series), str(output_directory), "--rtstruct"])
    else:
        config_file = str(bundle / "configs/inference.yaml")
        run("inference", config_file=config_file, input=str(series), output_dir=str(output_directory), rtstruct="true")
    scan = read_image(series)
    expected = read_label(output_directory / "ct_seg.nii.gz", scan).data[0] > 0
    assert expected.any()
    for name in ("ct_rtstruct.dcm", "ct_seg.dcm"):
        np.testing.assert_array_equal(
            np.any(list(read_structures(output_directory / name, scan).values()), 0), expected
        )


def test_nifti_scan_gets_a_mask_and_an_error(get_trained_bundle, tmp_path):
    path = save_volume(tmp_path / "ct.nii", VOLUME, AFFINE)
    with pytest.raises(InputError, match=r"ct\.nii: is not a DICOM series, so no RTSTRUCT"):
        predict_masks(get_trained_bundle(BUNDLE), path, tmp_path / "out", rtstruct=True)
    assert [file.name for file in (tmp_path / "out").glob("ct*")] == ["ct_seg.nii.gz"]
