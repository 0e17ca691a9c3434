"""Write text files and masks atomically."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image

from ..errors import InputError
from .nifti import write_nifti
from .scan import Scan

PARTIAL_PREFIX = ".partial-"


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a hidden temporary path, and rename it to ``path`` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f"{PARTIAL_PREFIX}{os.getpid()}-{path.name[-100:]}")
    try:
        yield temporary_path
        with temporary_path.open("r+b") as stream:
            os.fsync(stream.fileno())
        temporary_path.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        temporary_path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write UTF-8 text atomically."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", newline="\n")


def copy_file(source: Path, path: Path) -> None:
    """Copy a file's contents atomically."""
    content = source.read_bytes()
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


def get_mask_suffix(scan: Scan) -> str:
    """Return the suffix that follows the image name in the mask's file name."""
    return "_seg.png" if scan.is_2d else "_seg.nii.gz"


def write_mask(mask: np.ndarray, like: Scan, path: Path) -> None:
    """Write a mask in the smallest unsigned integer type that holds its values.

    Args:
        mask: ``(k, j, i)`` label codes or instance ids.
        like: the image whose geometry the mask gets.
        path: the output file, which is a PNG for a 2D image and a NIfTI file otherwise.
    """
    if mask.shape != like.shape:
        raise ValueError(f"A mask of shape {mask.shape} does not match {like.path}, of shape {like.shape}.")
    mask = mask.astype(np.min_scalar_type(int(mask.max())), copy=False)
    if like.is_2d and mask.itemsize > 2:
        raise InputError(
            f"{like.path}: has more objects than the 65,535 ids that a PNG can store. Split it into tiles."
        )
    with write_atomically(path) as temporary_path:
        if like.is_2d:
            Image.fromarray(np.ascontiguousarray(mask[0])).save(temporary_path, "PNG", compress_level=3)
        else:
            write_nifti(mask, like, temporary_path)
