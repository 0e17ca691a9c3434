"""Read PNG, JPEG and other ordinary 2D images through Pillow."""

import re
import warnings
from pathlib import Path
from typing import IO

import numpy as np
from PIL import ExifTags, Image, ImageFile

from ..errors import InputError
from ..limits import MAX_PIXELS, check_size
from .pixels import apply_alpha, apply_orientation_tag, make_2d_scan
from .scan import Scan
from .signatures import open_decompressed

_GRAY_MODES = ("L", "I", "F", "I;16", "I;16B", "I;16L")


def read_2d_image(path: Path, as_label: bool = False) -> Scan:
    """Read a 2D image in the orientation of its EXIF tag. Three equal channels become one.

    Args:
        path: the file, which may be compressed with gzip.
        as_label: transparent pixels are background. Otherwise they are outside the field of view.
    """
    with open_decompressed(path) as stream, warnings.catch_warnings():
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # MAX_PIXELS is the lower limit
        image = Image.open(stream)
        check_size(path, image.size, MAX_PIXELS)
        frame_count = getattr(image, "n_frames", 1)
        if frame_count > 1 and image.format not in ("MPO", "TIFF"):  # the other frames of these two are previews
            raise make_stack_error(path, frame_count)
        is_16_bit_color = image.format == "PNG" and image.mode not in _GRAY_MODES and ";16" in str(image.tile[0][3])
        if image.format == "PPM" and (samples := _read_netpbm_samples(image, stream, as_label)) is not None:
            return make_2d_scan(samples, path)
        image.load()
        orientation = image.getexif().get(ExifTags.Base.Orientation)
        if is_16_bit_color:  # Pillow keeps only the high byte
            from imagecodecs import png_decode

            stream.seek(0)
            pixels = png_decode(stream.read())
        else:
            pixels = _convert_to_array(image, as_label)

    pixels, alpha = apply_orientation_tag(np.atleast_3d(pixels), orientation), None
    if pixels.shape[-1] in (2, 4):
        pixels, alpha = pixels[..., :-1], pixels[..., -1]
    palette_indices = apply_orientation_tag(np.array(image), orientation)[None] if image.mode == "P" else None
    return apply_alpha(make_2d_scan(pixels, path, palette_indices), alpha, as_label)


def make_stack_error(path: Path, page_count: int) -> InputError:
    """Return the error for a 2D image format that contains several slices or frames."""
    return InputError(
        f"{path}: holds {page_count} pages that are not marked as channels, and this format is read without slice "
        "spacing. Save a volume as NIfTI or NRRD, channels as an ImageJ or OME TIFF, and frames as separate images."
    )


def _read_netpbm_samples(image: ImageFile.ImageFile, stream: IO[bytes], as_label: bool) -> np.ndarray | None:
    """Return the stored samples of a 16-bit PPM image or a PGM label, which Pillow would rescale, or ``None``."""
    decoder, _, offset, arguments = image.tile[0]
    if decoder == "raw" or image.mode == "1" or not isinstance(arguments, tuple):
        return None
    is_16_bit = int(arguments[-1]) > 255
    if not (is_16_bit if image.mode == "RGB" else as_label):
        return None
    shape = (image.height, image.width, len(image.getbands()))
    stream.seek(offset)
    if decoder == "ppm_plain":
        samples = np.array(re.sub(rb"#.*", b"", stream.read()).split(), np.uint16)
    else:
        samples = np.frombuffer(stream.read(), ">u2" if is_16_bit else "u1", np.prod(shape))
    return samples.reshape(shape).astype(np.uint16 if is_16_bit else np.uint8)


def _convert_to_array(image: Image.Image, as_label: bool) -> np.ndarray:
    """Return gray or RGB pixels, with alpha as a last channel if the image has transparency."""
    if image.mode not in _GRAY_MODES:
        return np.array(image.convert("RGBA" if image.has_transparency_data else "RGB"))
    pixels = np.array(image)
    pixels = pixels.astype(pixels.dtype.newbyteorder("="), copy=False)
    if "transparency" in image.info and not as_label:  # in a label, the transparent gray value is still a code
        return np.dstack([pixels, pixels != image.info["transparency"]])
    return pixels
