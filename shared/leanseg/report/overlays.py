"""Render slices with mask overlays."""

import colorsys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from scipy import ndimage

from ..data.labels.label import Label
from ..data.planning.preprocessing import sample_values
from ..io import Scan, write_atomically
from ..transforms.orientation import Orientation

_COLORS = ((255, 176, 0), (0, 200, 255), (255, 90, 170), (80, 220, 100), (170, 130, 255), (255, 110, 60))
_TILE_SIZE = 256
_CAPTION_HEIGHT = 18
_HATCH_PERIOD = 8
_HATCH_COLOR = (130, 130, 170, 255)


def get_class_color(index: int) -> tuple[int, ...]:
    """Return the RGB color of the class or instance ``index``, which starts at 1."""
    if index <= len(_COLORS):
        return _COLORS[index - 1]
    return tuple(round(255 * value) for value in colorsys.hsv_to_rgb(index * 0.618 % 1, 0.7, 1))


class SliceRenderer:
    """Renders slices of a scan and its labels with square pixels.

    Args:
        scan: the image.
        labels: ``(k, j, i)`` class indices or instance ids.
        orientation: the reorientation to ``(slices, rows, columns)``.
        max_side: the longer side of a rendered slice, in pixels.
        window: the displayed intensity range. By default, it is estimated from the scan.
    """

    def __init__(
        self,
        scan: Scan,
        labels: np.ndarray,
        orientation: Orientation,
        max_side: int,
        window: Sequence[float] | None = None,
    ) -> None:
        self.image, self.labels = orientation(scan.data if scan.is_color else scan.data[:1]), orientation(labels)
        extent = np.multiply(orientation.shape, orientation.spacing)[:0:-1]
        width, height = (max(1, round(length)) for length in extent * max_side / extent.max())
        self.size = width, height
        self.areas = [np.count_nonzero(plane) for plane in self.labels]
        low, high = np.percentile(sample_values(self.image), [0.5, 99.5])
        self.window = window or ((-200, 300) if low < -500 < 0 < high else (low, high))  # soft tissue for CT

    def find_largest_slice(self) -> int:
        return int(np.argmax(self.areas)) if any(self.areas) else len(self.areas) // 2

    def render_image(self, index: int) -> Image.Image:
        """Return slice ``index`` as an 8-bit image of ``size``, with the intensity window applied."""
        low, high = self.window
        pixels = np.clip((self.image[:, index].astype(np.float32) - low) * (255 / (high - low or 1)), 0, 255).astype(
            np.uint8
        )
        image = Image.fromarray(np.ascontiguousarray(pixels[0] if len(pixels) == 1 else np.moveaxis(pixels, 0, -1)))
        return image.resize(self.size, Image.Resampling.BICUBIC, reducing_gap=2)

    def resize_labels(self, index: int) -> np.ndarray:
        """Return the labels of slice ``index``, resized to ``size`` with nearest-neighbor interpolation."""
        plane = Image.fromarray(self.labels[index].astype(np.int32, order="C"))
        return np.array(plane.resize(self.size, Image.Resampling.NEAREST))

    def render_overlay(self, index: int) -> Image.Image:
        """Return an RGBA image with opaque outlines and a translucent fill."""
        labels = self.resize_labels(index)
        palette = np.array([(0, 0, 0), *(get_class_color(index) for index in range(1, labels.max() + 1))], np.uint8)
        outline = ndimage.minimum_filter(labels, 3) != ndimage.maximum_filter(labels, 3)
        alpha = np.where(labels > 0, np.where(outline, 255, 56), 0).astype(np.uint8)
        return Image.fromarray(np.dstack([palette[labels], alpha]))


def render_tile(name: str, scan: Scan, label: Label, slice_index: int | None = None) -> Image.Image:
    """Render one slice, with ``name`` as its caption. Unlabeled areas are hatched.

    ``slice_index`` is in the scan's storage order. By default, the slice with the largest labeled area is rendered.
    """
    values, is_unlabeled = label.values, label.values < 0
    if is_unlabeled.any():  # a region without its inner outlines has the color of its first class
        first_classes = [min(classes) for classes in reversed(label.class_sets)]
        values = np.where(is_unlabeled, np.array([*first_classes, 0], np.uint8)[values.clip(max=-1)], values)
    orientation = Orientation.from_scan(scan, "acquired")
    renderer = SliceRenderer(scan, values, orientation, _TILE_SIZE)
    index = renderer.find_largest_slice() if slice_index is None else orientation.flip_indices(slice_index)
    tile = Image.new("RGB", (_TILE_SIZE, _TILE_SIZE + _CAPTION_HEIGHT))
    composite = Image.alpha_composite(renderer.render_image(index).convert("RGBA"), renderer.render_overlay(index))
    is_hatched = np.array(
        Image.fromarray(orientation(is_unlabeled)[index]).resize(renderer.size, Image.Resampling.NEAREST)
    )
    is_hatched &= np.indices(is_hatched.shape).sum(0) % _HATCH_PERIOD == 0
    composite.paste(_HATCH_COLOR, mask=Image.fromarray(is_hatched))
    tile.paste(composite, ((_TILE_SIZE - composite.width) // 2, (_TILE_SIZE - composite.height) // 2))
    ImageDraw.Draw(tile).text(
        (4, _TILE_SIZE + 3), " ".join(name.split())[-44:].encode(errors="replace").decode(), fill="white"
    )
    return tile


def write_contact_sheet(tiles: Sequence[Image.Image], path: Path, columns: int = 6) -> None:
    """Write equally sized tiles as a grid in a PNG file."""
    columns = min(columns, len(tiles))
    width, height = tiles[0].width + 4, tiles[0].height + 4
    sheet = Image.new("RGB", (columns * width, -(-len(tiles) // columns) * height), (40, 40, 40))
    for index, tile in enumerate(tiles):
        sheet.paste(tile, (index % columns * width + 2, index // columns * height + 2))
    with write_atomically(path) as partial_path:
        sheet.save(partial_path, "PNG", compress_level=3)
