"""Input size limits, which are checked before memory is allocated."""

import math
from collections.abc import Sequence
from pathlib import Path

from .errors import InputError

MAX_VOXELS = 2**30  # 512 x 512 x 4096, channels included
MAX_PIXELS = 80_000_000
MAX_CLASSES = 255
MAX_CODE = 65_535
MAX_CASES = 100_000
MAX_BUNDLE_BYTES = 4 * 2**30
MAX_JSON_BYTES = 64 * 2**20


def check_size(path: Path, shape: Sequence[int], limit: int = MAX_VOXELS) -> None:
    """Raise an ``InputError`` if the ``shape`` in the header of ``path`` is empty or has more than ``limit`` values."""
    value_count = math.prod(int(size) for size in shape)
    shape_text = " x ".join(map(str, shape))
    if value_count > limit:
        raise InputError(f"{path}: {shape_text} is past the limit of {limit:,} values. Crop or downsample it.")
    if min(shape, default=0) <= 0:
        raise InputError(f"{path}: the header gives the shape {shape_text}, which holds no image.")
