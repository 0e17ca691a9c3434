import numpy as np
import pytest
import tifffile
from PIL import Image

from leanseg.errors import InputError
from leanseg.io import read_image, read_label
from tests.helpers import save_2d_image

CHANNELS = np.random.default_rng(0).integers(0, 4096, (5, 16, 24), np.uint16)
RGB, GRAY = CHANNELS[:3], CHANNELS[0]
GRAY_8_BIT = (GRAY // 16).astype(np.uint8)
PALETTE = np.random.default_rng(1).integers(0, 256, (3, 256), np.uint16)
ENCODINGS = {
    "planar": (RGB, {"photometric": "rgb", "planarconfig": "separate"}, RGB),
    "interleaved LZW": (np.dstack(RGB), {"photometric": "rgb", "compression": "lzw"}, RGB),
    "tiled big-endian BigTIFF": (GRAY, {"tile": (16, 16), "byteorder": ">", "bigtiff": True}, GRAY),
    "int8": (GRAY_8_BIT.view(np.int8), {}, GRAY_8_BIT.view(np.int8)),
    "int16": (GRAY.astype(np.int16) - 2000, {}, GRAY - 2000.0),
    "uint32": (GRAY.astype(np.uint32) << 20, {}, GRAY * 2.0**20),
    "float64 color": (np.dstack(RGB) / 4096, {"photometric": "rgb"}, RGB / 4096),
    "white is zero, 8 bits": (255 - GRAY_8_BIT, {"photometric": "miniswhite"}, GRAY_8_BIT),
    "white is zero, 16 bits": (65535 - GRAY, {"photometric": "miniswhite"}, GRAY),
    "white is zero, float": (1 - GRAY / 4096, {"photometric": "miniswhite"}, GRAY / 4096),
    "palette": (GRAY_8_BIT, {"photometric": "palette", "colormap": PALETTE * 257}, PALETTE[:, GRAY_8_BIT]),
    "ImageJ display table": (GRAY_8_BIT, {"imagej": True, "colormap": PALETTE * 257}, GRAY_8_BIT),
    "ImageJ channels": (CHANNELS[:2], {"imagej": True, "metadata": {"axes": "CYX"}}, CHANNELS[:2]),
    "OME channels": (CHANNELS, {"ome": True, "metadata": {"axes": "CYX"}}, CHANNELS),
    "extra samples": (np.dstack(CHANNELS), {"photometric": "minisblack", "planarconfig": "contig"}, CHANNELS),
    "fourth channel tagged as alpha": (np.dstack(CHANNELS[:4]), {"photometric": "rgb"}, CHANNELS[:4]),
    "RGB with padding": (np.dstack([*RGB, 0 * GRAY]), {"photometric": "rgb", "extrasamples": ["unspecified"]}, RGB),
}


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_encodings_give_the_true_values(tmp_path, encoding):
    stored, options, expected = ENCODINGS[encoding]
    tifffile.imwrite(tmp_path / "a.tif", stored, **options)
    scan = read_image(tmp_path / "a.tif")
    assert np.array_equal(scan.data, expected.reshape(-1, 1, *GRAY.shape))
    assert scan.is_2d and scan.fov_mask is None and scan.is_color == (len(scan.data) == 3)


@pytest.mark.parametrize(
    ("mode", "compression"), [("CMYK", "raw"), ("YCbCr", "jpeg"), ("RGB", "jpeg"), ("1", "group4"), ("P", "packbits")]
)
def test_color_spaces_and_codecs_match_pillow(tmp_path, mode, compression):
    image = Image.fromarray((np.dstack(RGB) // 16).astype(np.uint8)).convert(mode)
    path = save_2d_image(tmp_path / "a.tif", image, compression=compression)
    expected = np.moveaxis(np.array(Image.open(path).convert("RGB"), float), -1, 0)
    assert abs(read_image(path).data[:, 0] - expected).max() <= 2


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (
            {"ome": True, "metadata": {"axes": "CYX", "Channel": {"Name": ["DAPI", "GFP", "CD3"]}}},
            ("DAPI", "GFP", "CD3"),
        ),
        ({"imagej": True, "metadata": {"axes": "CYX", "Labels": ["DAPI", "GFP", "CD3"]}}, ("DAPI", "GFP", "CD3")),
        ({"imagej": True, "metadata": {"axes": "CYX", "Labels": [f"c:{n}/3 - case1" for n in (1, 2, 3)]}}, ()),
    ],
)
def test_stains_are_named_channels_and_not_colors(tmp_path, options, expected):
    tifffile.imwrite(tmp_path / "a.tif", RGB, photometric="minisblack", **options)
    scan = read_image(tmp_path / "a.tif")
    assert scan.channel_names == expected and not scan.is_color and len(scan.data) == 3


@pytest.mark.parametrize("subfiletype", [0, 1])
def test_thumbnail_and_pyramid_pages_are_skipped(tmp_path, subfiletype):
    with tifffile.TiffWriter(tmp_path / "a.tif") as writer:
        for step in (4, 1, 2):
            writer.write(GRAY[::step, ::step], subfiletype=subfiletype * (step > 1), metadata=None)
    assert np.array_equal(read_image(tmp_path / "a.tif").data[0, 0], GRAY)


@pytest.mark.parametrize(
    "options", [{}, {"imagej": True, "metadata": {"axes": "ZYX"}}, {"ome": True, "metadata": {"axes": "TYX"}}]
)
def test_stacks_are_refused(tmp_path, options):
    tifffile.imwrite(tmp_path / "a.tif", CHANNELS, **options)
    with pytest.raises(InputError, match=r"a\.tif: holds 5 pages"):
        read_image(tmp_path / "a.tif")


def test_oversized_and_truncated_files_are_refused(tmp_path):
    tifffile.imwrite(tmp_path / "large.tif", shape=(10_000, 10_000), dtype=np.uint8)
    with pytest.raises(InputError, match="past the limit"):
        read_image(tmp_path / "large.tif")
    tifffile.imwrite(tmp_path / "a.tif", GRAY)
    (tmp_path / "a.tif").write_bytes((tmp_path / "a.tif").read_bytes()[:-100])
    with pytest.raises(InputError, match=r"a\.tif: cannot be read"):
        read_image(tmp_path / "a.tif")


@pytest.mark.parametrize(("dtype", "options"), [(bool, {}), (np.uint8, {"imagej": True, "photometric": "miniswhite"})])
def test_masks_with_a_white_is_zero_display_setting_are_not_inverted(tmp_path, dtype, options):
    mask = GRAY > 3000
    tifffile.imwrite(tmp_path / "mask.tif", mask.astype(dtype), **options)
    image = read_image(save_2d_image(tmp_path / "a.png", GRAY))
    assert np.array_equal(read_label(tmp_path / "mask.tif", image).data[0, 0] > 0, mask)


@pytest.mark.parametrize("is_ome", [False, True])
def test_slice_saved_with_the_description_of_its_stack_is_one_image(tmp_path, is_ome):
    stack = np.random.default_rng(0).integers(0, 256, (5, 40, 50), np.uint8)
    tifffile.imwrite(tmp_path / "stack.tif", stack, ome=is_ome, metadata={"axes": "ZYX"}, truncate=not is_ome)
    with pytest.raises(InputError, match="5 pages"):
        read_image(tmp_path / "stack.tif")
    description = tifffile.tiffcomment(tmp_path / "stack.tif")
    tifffile.imwrite(tmp_path / "slice.tif", stack[2], description=description, metadata=None)
    np.testing.assert_array_equal(read_image(tmp_path / "slice.tif").data[0, 0], stack[2])
