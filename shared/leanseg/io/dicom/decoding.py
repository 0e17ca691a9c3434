"""Decode the pixel data of a DICOM file to stored values, before any rescaling or lookup table."""

from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import InputError
from .header import Header

_COMPRESSED_SYNTAX_ROOT = "1.2.840.10008.1.2.4."
_LOSSY_JPEG_SYNTAXES = ("50", "51", "53", "55")
# The imagecodecs function for each transfer syntax under _COMPRESSED_SYNTAX_ROOT. pydicom decodes RLE itself.
_DECODERS = {
    **dict.fromkeys((*_LOSSY_JPEG_SYNTAXES, "57", "70"), "jpeg_decode"),
    **dict.fromkeys(("80", "81"), "jpegls_decode"),
    **dict.fromkeys(("90", "91", "201", "202", "203"), "jpeg2k_decode"),
    **dict.fromkeys(("110", "111", "112"), "jpegxl_decode"),
}


def import_pixel_module() -> Any:
    """Return the module that holds pydicom's lookup table and color space functions, which moved in version 3."""
    return import_module("pydicom.pixel_data_handlers" if _is_pydicom_2() else "pydicom.pixels")


def decode_pixels(header: Header) -> np.ndarray:
    """Return ``(frames, rows, columns)`` stored values including their unused bits, or RGB with a last axis of 3."""
    import pydicom

    dataset = pydicom.dcmread(header.path, force=True)
    syntax = _get_transfer_syntax(dataset)
    if not any(keyword in dataset for keyword in ("PixelData", "FloatPixelData", "DoubleFloatPixelData")):
        raise _make_truncation_error(header.path)
    dataset.NumberOfFrames = header.frame_count
    dataset.SamplesPerPixel = dataset.get("SamplesPerPixel") or 1
    dataset.PlanarConfiguration = dataset.get("PlanarConfiguration") or 0
    is_color = dataset.SamplesPerPixel > 1
    color_space = header.get_text("PhotometricInterpretation").upper() if is_color else "MONOCHROME2"
    dataset.PhotometricInterpretation = color_space
    shape = (header.frame_count, dataset.Rows, dataset.Columns, *[dataset.SamplesPerPixel] * is_color)
    is_ybr = color_space.startswith("YBR_FULL")

    if syntax.startswith(_COMPRESSED_SYNTAX_ROOT) or not syntax.is_transfer_syntax:
        pixels = _decompress_frames(dataset, syntax, header.path)
        if pixels.shape != shape:
            raise InputError(f"{header.path}: damaged DICOM file: its pixel data is {pixels.shape}, not {shape}.")
        is_ybr &= syntax.removeprefix(_COMPRESSED_SYNTAX_ROOT) not in _LOSSY_JPEG_SYNTAXES
    else:
        if "PixelData" in dataset:
            dataset.BitsStored = dataset.BitsAllocated  # pydicom 3 would clear the other bits, and pydicom 2 not
            dataset.PixelRepresentation = dataset.get("PixelRepresentation") or 0
            bit_count = np.prod(shape) * dataset.BitsAllocated * (2 / 3 if color_space.endswith("422") else 1)
            if not syntax.is_compressed and len(dataset.PixelData or b"") < int(bit_count / 8):
                raise _make_truncation_error(header.path)
        pixels = dataset.pixel_array
        if pixels.size != np.prod(shape):
            raise InputError(f"{header.path}: its pixel data has more frames than NumberOfFrames. Export it again.")
        pixels = pixels.reshape(shape).astype(pixels.dtype.newbyteorder("="), copy=False)
        is_ybr &= _is_pydicom_2()  # pydicom 3 has converted it
    return import_pixel_module().convert_color_space(pixels, "YBR_FULL", "RGB") if is_ybr else pixels


def read_packed_bits(header: Header) -> tuple[np.ndarray, int] | None:
    """Return uncompressed 1-bit pixel data as bytes, with the number of bits between frames; otherwise ``None``."""
    import pydicom

    if header.dataset.BitsAllocated != 1:
        return None
    dataset = pydicom.dcmread(header.path, force=True)
    if _get_transfer_syntax(dataset).is_compressed:
        return None
    data = np.frombuffer(dataset.get("PixelData") or b"", np.uint8)
    bit_count = dataset.Rows * dataset.Columns
    packed_size, aligned_size = (header.frame_count * bit_count + 7) // 8, header.frame_count * ((bit_count + 7) // 8)
    if len(data) < packed_size:
        raise _make_truncation_error(header.path)
    # Some writers start each frame at a byte boundary, contrary to the standard.
    is_aligned = len(data) > packed_size + packed_size % 2 and len(data) == aligned_size + aligned_size % 2
    return data, bit_count + (-bit_count % 8 if is_aligned else 0)


def _is_pydicom_2() -> bool:
    import pydicom

    return pydicom.__version__.startswith("2.")


def _make_truncation_error(path: Path) -> InputError:
    return InputError(f"{path}: damaged DICOM file: its pixel data is missing or cut off. Export it again.")


def _get_transfer_syntax(dataset: Any) -> Any:
    """Return the transfer syntax. If the file meta information lacks it, set it to the encoding that was parsed."""
    from pydicom import uid

    if not dataset.file_meta.get("TransferSyntaxUID"):
        is_implicit, is_little_endian = (
            (dataset.read_implicit_vr, dataset.read_little_endian) if _is_pydicom_2() else dataset.original_encoding
        )
        explicit_syntax = uid.ExplicitVRLittleEndian if is_little_endian else uid.ExplicitVRBigEndian
        dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if is_implicit else explicit_syntax
    return dataset.file_meta.TransferSyntaxUID


def _decompress_frames(dataset: Any, syntax: Any, path: Path) -> np.ndarray:
    """Decode JPEG-family frames with imagecodecs. Lossy JPEG and the JPEG 2000 color transforms give RGB."""
    import imagecodecs
    from pydicom import encaps

    syntax_number = syntax.removeprefix(_COMPRESSED_SYNTAX_ROOT)
    if syntax_number not in _DECODERS:
        raise InputError(
            f"{path}: leanseg has no decoder for the transfer syntax '{syntax.name}'. Export the file uncompressed, "
            "or convert it with a decoder such as GDCM (gdcmconv --raw) or, for video, FFmpeg."
        )
    if _is_pydicom_2():
        streams = encaps.generate_pixel_data_frame(dataset.PixelData, dataset.NumberOfFrames)
    else:
        streams = encaps.generate_frames(dataset.PixelData, number_of_frames=dataset.NumberOfFrames)
    decoder = _DECODERS[syntax_number]
    frames = []
    for stream in streams:
        options = {}
        if decoder == "jpeg_decode":
            if b"\xff\xd9" not in stream[-64:] and not stream.rstrip(b"\0\xff").endswith(b"\xff\xd9"):
                raise _make_truncation_error(path)  # libjpeg would fill the missing rows with gray
            is_unconverted = dataset.PhotometricInterpretation == "RGB" and b"JFIF" not in stream[:16]
            if is_unconverted or (dataset.SamplesPerPixel == 3 and syntax_number not in _LOSSY_JPEG_SYNTAXES):
                options = {"colorspace": "RGB", "outcolorspace": "RGB"}
        try:
            frames.append(getattr(imagecodecs, decoder)(stream, **options))
        except (RuntimeError, ValueError, ImportError) as error:
            raise InputError(
                f"{path}: the decoder imagecodecs.{decoder} failed on its '{syntax.name}' pixel data ({error}). "
                "Export the file again, uncompressed."
            ) from error
    return np.stack(frames)
