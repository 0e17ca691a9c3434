import gzip

import imagecodecs
import itk
import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image, ImageOps

from leanseg.errors import InputError
from leanseg.io import read_image, read_label, write_mask
from tests.helpers import save_2d_image

COLOR = np.random.default_rng(0).integers(0, 256, (6, 9, 3), np.uint8)
GRAY = COLOR[..., 0].copy()


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [
        ("L", "png"),
        ("RGB", "PNG"),
        ("RGBA", "png"),
        ("LA", "png"),
        ("P", "png"),
        ("P", "tif"),
        ("L", "gif"),
        ("RGB", "bmp"),
        ("L", "pgm"),
    ],
)
def test_gray_image_has_one_channel_in_every_mode(tmp_path, mode, suffix):
    scan = read_image(save_2d_image(tmp_path / f"a.{suffix}", Image.fromarray(GRAY).convert(mode), dpi=(300, 72)))
    assert scan.is_2d and np.array_equal(scan.data, GRAY[None, None])


def test_gzipped_color_image_is_read(tmp_path):
    (tmp_path / "a.ppm.gz").write_bytes(gzip.compress(save_2d_image(tmp_path / "a.ppm", COLOR).read_bytes()))
    scan = read_image(tmp_path / "a.ppm.gz")
    assert scan.is_color and np.array_equal(scan.data[:, 0], np.moveaxis(COLOR, -1, 0))


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_sixteen_bits_are_kept(tmp_path, suffix):
    pixels_16_bit = COLOR.astype(np.uint16) * 15
    for pixels in (pixels_16_bit, pixels_16_bit[..., 0]):
        sitk.WriteImage(sitk.GetImageFromArray(pixels, isVector=pixels.ndim == 3), tmp_path / f"a.{suffix}")
        assert np.array_equal(read_image(tmp_path / f"a.{suffix}").data[0, 0], pixels_16_bit[..., 0])


@pytest.mark.parametrize("suffix", ["png", "tif", "jpg"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_tag_matches_pillow(tmp_path, suffix, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    path = save_2d_image(tmp_path / f"a.{suffix}", COLOR, exif=exif)
    expected = np.array(ImageOps.exif_transpose(Image.open(path)))
    assert np.array_equal(read_image(path).data[:, 0], np.moveaxis(expected, -1, 0))


def test_a_stack_is_refused_and_a_preview_page_ignored(tmp_path):
    with pytest.raises(InputError, match=r"a\.tif: holds 2 pages"):
        read_image(save_2d_image(tmp_path / "a.tif", GRAY, save_all=True, append_images=[Image.fromarray(GRAY)]))
    path = save_2d_image(tmp_path / "b.tif", GRAY, save_all=True, append_images=[Image.fromarray(GRAY[:3, :3])])
    assert np.array_equal(read_image(path).data[0, 0], GRAY)


def test_a_truncated_jpeg_is_refused(tmp_path):
    path = save_2d_image(tmp_path / "a.jpg", np.tile(COLOR, (20, 20, 1)))
    path.write_bytes(path.read_bytes()[:-900])
    with pytest.raises(InputError, match=r"a\.jpg"):
        read_image(path)


@pytest.mark.parametrize("factor", [1, 200])
def test_masks_read_back_in_itk(tmp_path, factor):
    scan, codes = read_image(save_2d_image(tmp_path / "a.tif", COLOR)), GRAY.astype(int) * factor
    write_mask(codes[None], scan, tmp_path / "a_seg.png")
    assert np.array_equal(itk.array_from_image(itk.imread(str(tmp_path / "a_seg.png"))), codes)


def test_highly_compressed_gzip_image_is_read_completely(tmp_path):
    pixels = np.tile(np.arange(250, dtype=np.uint8), (300, 1))
    (tmp_path / "a.pgm.gz").write_bytes(gzip.compress(save_2d_image(tmp_path / "a.pgm", pixels).read_bytes()))
    np.testing.assert_array_equal(read_image(tmp_path / "a.pgm.gz").data[0, 0], pixels)


def make_rgba(alpha, hidden_color=None):
    pixels = np.dstack([COLOR, np.broadcast_to(alpha, GRAY.shape).astype(np.uint8)])
    if hidden_color is not None:
        pixels[pixels[..., 3] == 0, :3] = hidden_color
    return pixels


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_transparent_pixels_are_outside_the_fov_whatever_their_color(tmp_path, suffix):
    is_opaque = np.broadcast_to(np.arange(9) < 6, GRAY.shape)
    black, white = (
        read_image(save_2d_image(tmp_path / f"{color}.{suffix}", make_rgba(255 * is_opaque, color)))
        for color in (0, 255)
    )
    assert np.array_equal(black.fov_mask, is_opaque[None]) and np.array_equal(black.data, white.data)
    assert black.is_color and np.array_equal(black.data[:, 0, :, :6], np.moveaxis(COLOR[:, :6], -1, 0))


@pytest.mark.parametrize("alpha", [0, 100, 255, 255 - GRAY % 4, GRAY], ids=["0", "100", "255", "noisy", "intensities"])
def test_alpha_without_a_transparent_region_is_ignored(tmp_path, alpha):
    scan = read_image(save_2d_image(tmp_path / "a.png", make_rgba(alpha)))
    assert scan.fov_mask is None and np.array_equal(scan.data[:, 0], np.moveaxis(COLOR, -1, 0))


@pytest.mark.parametrize(("mode", "key"), [("L", 0), ("P", 0), ("RGB", (0, 0, 0))])
def test_trns_color_is_outside_the_fov(tmp_path, mode, key):
    pixels = np.pad(GRAY | 1, ((0, 0), (0, 3)))
    scan = read_image(save_2d_image(tmp_path / "a.png", Image.fromarray(pixels).convert(mode), transparency=key))
    assert np.array_equal(scan.fov_mask[0], pixels > 0) and np.array_equal(scan.data[0, 0, :, :9], GRAY | 1)


def test_16_bit_png_keeps_its_alpha(tmp_path):
    pixels = make_rgba(255 * (np.arange(9) < 6)).astype(np.uint16) * 16
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(pixels))
    scan = read_image(tmp_path / "a.png")
    assert scan.fov_mask.sum() == 36 and np.array_equal(scan.data[0, 0, :, :6], pixels[:, :6, 0])


@pytest.mark.parametrize("is_plain", [False, True])
def test_netpbm_keeps_16_bit_color_and_label_codes(tmp_path, is_plain):
    def save_netpbm(name, number, samples, maximum):
        body = " ".join(map(str, samples.ravel())).encode() if is_plain else samples.tobytes()
        (tmp_path / name).write_bytes(f"P{number - 3 * is_plain}\n# comment\n9 6\n{maximum}\n".encode() + body)
        return tmp_path / name

    pixels, codes = (COLOR.astype("u2") * 15).astype(">u2"), GRAY % 4
    image = read_image(save_netpbm("image.ppm", 6, pixels, 4095))
    assert image.is_color
    np.testing.assert_array_equal(image.data[:, 0], np.moveaxis(pixels, -1, 0))
    np.testing.assert_array_equal(read_label(save_netpbm("label.pgm", 5, codes, 3), image).data[0, 0], codes)
