"""Read 2D TIFF images through tifffile, including the channels of ImageJ and OME files."""

import math
import re
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TiffFile, TiffPage, TiffPageSeries

from ..limits import MAX_PIXELS, check_size
from .images_2d import make_stack_error, read_2d_image
from .pixels import apply_alpha, apply_orientation_tag, is_transparency, make_2d_scan
from .scan import Scan
from .signatures import open_decompressed

_GENERATED_LABEL_PATTERN = r"^c:\d|\.[a-zA-Z]\w{1,3}$|\n"  # ImageJ's default slice labels contain the file name


def read_tiff(path: Path, as_label: bool = False) -> Scan:
    """Read the largest image in a TIFF file, with all its channels and at its full bit depth.

    Args:
        path: the file. Thumbnails and lower pyramid levels in it are ignored.
        as_label: transparent pixels are background. Otherwise they are outside the field of view.
    """
    with open_decompressed(path) as stream, TiffFile(stream) as tiff:
        series = _select_series(tiff, path)
        page = series.keyframe
        if _needs_pillow(page):
            return read_2d_image(path, as_label)
        pixels = np.moveaxis(series.asarray(), [series.axes.index(axis) for axis in "YX"], [0, 1])
        pixels = apply_orientation_tag(pixels.reshape(*pixels.shape[:2], -1), page.tags.valueof("Orientation"))
        pixels, alpha = _split_alpha(pixels, page, as_label)

        # In ImageJ files, a palette or an inverted gray scale is only a display setting.
        if page.photometric == PHOTOMETRIC.PALETTE and pixels.shape[-1] == 1 and (as_label or not tiff.is_imagej):
            scan = make_2d_scan(_read_palette(page)[pixels[..., 0].astype(int)], path, pixels[None, ..., 0])
            return apply_alpha(scan, alpha, as_label)
        if page.photometric == PHOTOMETRIC.MINISWHITE and not (as_label and _has_raw_codes(tiff, pixels)):
            pixels = _invert_gray(pixels, page.bitspersample)
        if page.bitspersample in (1, 2, 4):
            pixels = pixels * np.uint8(255 // (2**page.bitspersample - 1))

        scan = make_2d_scan(pixels, path)
        if series.sizes.get("channel", 1) > 1 and page.photometric != PHOTOMETRIC.RGB:
            names = _read_channel_names(tiff, series, pixels.shape[-1])
            scan = Scan(np.moveaxis(pixels, -1, 0)[:, None], None, path, channel_names=names)
        elif page.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE):
            scan = replace(scan, is_color=False)
        return apply_alpha(scan, alpha, as_label)


def _select_series(tiff: TiffFile, path: Path) -> TiffPageSeries:
    """Return the series with the most pixels per page. Refuse stacks and oversized images."""

    def get_pixel_count(series: TiffPageSeries) -> int:
        return series.keyframe.imagelength * series.keyframe.imagewidth

    candidates = [series for series in tiff.series if not (series.keyframe.is_mask or series.keyframe.is_reduced)]
    largest = max(candidates or tiff.series, key=get_pixel_count)
    check_size(path, (largest.keyframe.imagewidth, largest.keyframe.imagelength), MAX_PIXELS)
    page_count = sum(
        math.prod(size for axis, size in zip(series.axes, series.shape, strict=True) if axis not in "YXCS")
        for series in candidates or [largest]
        if get_pixel_count(series) == get_pixel_count(largest)
    )
    if page_count > 1 and _has_one_plane(tiff, largest):
        return TiffPageSeries([tiff.pages.first])
    if page_count > 1:
        raise make_stack_error(path, page_count)
    check_size(path, largest.shape)
    if largest.dtype.kind == "c":
        raise ValueError("the pixels are complex numbers")
    return largest


def _has_one_plane(tiff: TiffFile, series: TiffPageSeries) -> bool:
    """Return whether the file stores one plane of ``series``, as does a slice saved with its stack's description."""
    return len(tiff.pages) == 1 and not (series.is_truncated and series.nbytes <= tiff.filehandle.size)


def _needs_pillow(page: TiffPage) -> bool:
    """Return whether Pillow must convert the color space to RGB, or decode what imagecodecs before 2026.3 cannot."""
    if page.compression in (COMPRESSION.CCITTRLE, COMPRESSION.CCITT_T4, COMPRESSION.CCITT_T6):
        return True
    if page.photometric == PHOTOMETRIC.YCBCR:
        return page.compression != COMPRESSION.JPEG
    return page.photometric in (PHOTOMETRIC.SEPARATED, PHOTOMETRIC.CIELAB)


def _split_alpha(pixels: np.ndarray, page: TiffPage, as_label: bool) -> tuple[np.ndarray, np.ndarray | None]:
    """Separate the alpha channel from ``(rows, columns, channels)`` pixels. Extra samples with intensities remain."""
    if not page.extrasamples or pixels.shape[-1] != page.samplesperpixel:
        return pixels, None
    last_sample, sample_type = pixels[..., -1], page.extrasamples[-1]
    if sample_type == EXTRASAMPLE.UNSPECIFIED:
        is_padding = page.photometric == PHOTOMETRIC.RGB and last_sample.min() == last_sample.max()
        return (pixels[..., :-1] if is_padding else pixels), None
    if not (as_label or is_transparency(last_sample)):  # writers tag any fourth channel as alpha
        return pixels, None
    pixels = pixels[..., :-1]
    if sample_type == EXTRASAMPLE.ASSOCALPHA and pixels.dtype.kind == "u":
        maximum = 2**page.bitspersample - 1
        opacity = np.where(last_sample > 0, last_sample / np.float32(maximum), 1)[..., None]
        pixels = np.rint(pixels / opacity).clip(0, maximum).astype(pixels.dtype)
    return pixels, last_sample


def _read_palette(page: TiffPage) -> np.ndarray:
    """Return the ``(entries, 3)`` palette as uint8. Some writers store 8-bit values in its 16-bit fields."""
    palette = np.asarray(page.colormap).T
    return (palette >> 8 if palette.max() > 255 else palette).astype(np.uint8)


def _has_raw_codes(tiff: TiffFile, pixels: np.ndarray) -> bool:
    """Return whether a white-is-zero label stores its background as 0, as ImageJ and tifffile's boolean masks do."""
    return tiff.is_imagej or (tiff.is_shaped and pixels.dtype == bool and pixels.mean() < 0.5)


def _invert_gray(pixels: np.ndarray, bit_count: int) -> np.ndarray:
    if pixels.dtype.kind == "f":
        return pixels.max(where=np.isfinite(pixels), initial=1) - pixels
    return 2**bit_count - 1 - pixels if pixels.dtype.kind == "u" else ~pixels


def _read_channel_names(tiff: TiffFile, series: TiffPageSeries, channel_count: int) -> tuple[str, ...]:
    """Return a distinct name for every channel, or an empty tuple."""
    if series.kind == "ome" and tiff.ome_metadata:
        image = ElementTree.fromstring(tiff.ome_metadata).findall("{*}Image")[tiff.series.index(series)]
        names = [channel.get("Name", "") for channel in image.iterfind("{*}Pixels/{*}Channel")]
    else:
        labels = (tiff.imagej_metadata or {}).get("Labels", [])
        names = [label for label in labels if not re.search(_GENERATED_LABEL_PATTERN, label)]
    return tuple(names) if all(names) and len(names) == len(set(names)) == channel_count else ()
