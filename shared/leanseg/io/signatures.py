"""Identify a file's format from its first bytes, because suffixes are often wrong."""

import gzip
import io
import re
from pathlib import Path
from typing import IO, Literal, cast

FileFormat = Literal["nifti", "nrrd", "metaimage", "tiff", "pillow"]

_SIGNATURES: dict[FileFormat, bytes] = {
    "nifti": rb".{344}n\+1\0|.{4}n\+2\0",
    "nrrd": rb"NRRD\d{4}",
    "metaimage": rb"\s*(\w+\s*=[^\n]*\n\s*)*NDims\s*=",
    "tiff": rb"II[*+]\0|MM\0[*+]",
    "pillow": rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|BM.{4}\0{4}|RIFF.{4}WEBP|P[1-6]((\s|#[^\n]*\n)+\d+){2}\s",
}


class _GzipStream(gzip.GzipFile):
    """A gzip stream without a file descriptor, from which Pillow would take the compressed length."""

    def fileno(self) -> int:
        raise io.UnsupportedOperation


def open_decompressed(path: Path) -> IO[bytes]:
    """Open ``path`` for binary reading, and decompress it if it has the gzip signature."""
    with path.open("rb") as stream:
        is_compressed = stream.read(3) == b"\x1f\x8b\x08"
    return cast(IO[bytes], _GzipStream(path)) if is_compressed else path.open("rb")


def detect_format(path: Path) -> FileFormat | None:
    """Return the format whose signature ``path`` has, or ``None``. A DICOM preamble is not a signature."""
    with open_decompressed(path) as stream:
        prefix = stream.read(1024)
    if prefix[128:132] == b"DICM":
        return None
    return next((name for name, pattern in _SIGNATURES.items() if re.match(pattern, prefix, re.DOTALL)), None)
