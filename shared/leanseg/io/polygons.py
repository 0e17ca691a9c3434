"""Convert between 2D boolean masks and polygons with ``(x, y)`` vertices, where pixel centers are integers."""

from collections.abc import Sequence

import numpy as np

_MIN_HOLE_OVERLAP = 0.9


def fill_polygons(mask: np.ndarray, polygons: Sequence[np.ndarray], use_xor: bool = False) -> None:
    """Set the pixels of an empty ``(rows, columns)`` mask whose centers the polygons enclose.

    Args:
        mask: the boolean array to modify.
        polygons: ``(n, 2)`` vertices of each polygon. Repeated polygons count once.
        use_xor: combine the polygons by exclusive or. Otherwise a polygon inside another one is a hole, and
            polygons that only intersect are united.
    """
    distinct_polygons = {np.unique(polygon.round(3), axis=0).tobytes(): polygon for polygon in polygons}
    for polygon in sorted(distinct_polygons.values(), key=_compute_area, reverse=True):
        box, interior = _rasterize_polygon(polygon, mask.shape)
        if use_xor:
            mask[box] ^= interior
        elif np.count_nonzero(mask[box] & interior) >= _MIN_HOLE_OVERLAP * np.count_nonzero(interior):
            mask[box] &= ~interior
        else:
            mask[box] |= interior


def draw_outline(mask: np.ndarray, polygon: np.ndarray) -> None:
    """Set the pixels of ``mask`` whose centers lie on the edges of a polygon with ``(n, 2)`` integer vertices."""
    edges = np.roll(polygon, -1, axis=0) - polygon
    step_counts = np.gcd(*edges.T).clip(1)
    edge_indices, offsets = _expand_counts(step_counts)
    points = polygon[edge_indices] + (edges // step_counts[:, None])[edge_indices] * offsets[:, None]
    x, y = points[((points >= 0) & (points < mask.shape[::-1])).all(1)].T
    mask[y, x] = True


def trace_polygons(mask: np.ndarray) -> list[np.ndarray]:
    """Return the ``(n, 2)`` vertices of one polygon along the pixel edges of each 4-connected component of ``mask``.

    Each hole is joined to the outer boundary by a keyhole of zero width. The polygons therefore do not overlap, pass
    through no pixel center, and enclose exactly the area of the mask.
    """
    from scipy import ndimage

    if not mask.any():
        return []
    rows, columns = np.flatnonzero(mask.any(1)), np.flatnonzero(mask.any(0))
    padded = np.pad(mask[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1], 1)
    # The four pixels around each corner. A corner has the index of the pixel to its lower right.
    lower_right, lower_left, upper_right, upper_left = (
        np.roll(padded, shift, (0, 1)) for shift in ((0, 0), (0, 1), (1, 0), (1, 1))
    )
    keyholes = np.zeros_like(padded)  # marks the edge below a corner
    background, _ = ndimage.label(~padded, np.ones((3, 3)))
    for hole_id, (row_range, _) in enumerate(ndimage.find_objects(background)[1:], 2):
        y = row_range.start
        x = np.argmax(background[y] == hole_id)
        while upper_left[y, x] and upper_right[y, x]:
            y -= 1
            keyholes[y, x] = True

    # The corners at which an edge starts to the right, down, to the left and up, with the mask on its right side.
    edge_starts = [
        set(np.flatnonzero(is_start).tolist())
        for is_start in (
            lower_right & ~upper_right,
            (lower_left & ~lower_right) | keyholes,
            upper_left & ~lower_left,
            (upper_right & ~upper_left) | np.roll(keyholes, 1, 0),
        )
    ]
    width = padded.shape[1]
    steps, polygons, visited = (1, width, -1, -width), [], set()
    for start in sorted(edge_starts[0]):
        corner, direction, vertices = start, 0, []
        while direction or corner not in visited:
            if not direction:
                visited.add(corner)
            corner += steps[direction]
            turn = 1 if corner in edge_starts[(direction + 1) % 4] else 0 if corner in edge_starts[direction] else -1
            if turn:
                vertices.append(corner)
                direction = (direction + turn) % 4
        if vertices:
            y_values, x_values = np.divmod(vertices, width)
            polygons.append(np.column_stack([x_values + columns[0], y_values + rows[0]]) - 1.5)
    return polygons


def _compute_area(polygon: np.ndarray) -> float:
    x, y = polygon.T
    return float(abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2)


def _expand_counts(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return every pair of an index into ``counts`` and an offset below its count, as two arrays."""
    indices = np.repeat(np.arange(len(counts)), counts)
    return indices, np.arange(len(indices)) - (counts.cumsum() - counts)[indices]


def _rasterize_polygon(polygon: np.ndarray, shape: tuple[int, ...]) -> tuple[tuple[slice, slice], np.ndarray]:
    """Return a bounding box within ``shape``, and the polygon's interior in it by the even-odd rule.

    The scanline algorithm takes time proportional to pixels plus vertices, and ``skimage.draw.polygon`` to their
    product.
    """
    (left, top), (right, bottom) = np.ceil([polygon.min(0), polygon.max(0)]).clip(0, shape[::-1]).astype(int)
    next_vertices = np.roll(polygon, -1, axis=0)
    first_rows, end_rows = np.ceil(np.sort([polygon[:, 1], next_vertices[:, 1]], 0)).clip(top, bottom).astype(int)
    edge_indices, offsets = _expand_counts(end_rows - first_rows)
    rows = first_rows[edge_indices] + offsets
    (x0, y0), (x1, y1) = polygon[edge_indices].T, next_vertices[edge_indices].T
    columns = np.ceil(x0 + (rows - y0) / (y1 - y0) * (x1 - x0)).clip(left, right).astype(int)
    crossings = np.zeros((bottom - top, right - left + 1), bool)
    np.logical_xor.at(crossings, (rows - top, columns - left), True)
    return (slice(top, bottom), slice(left, right)), np.logical_xor.accumulate(crossings, axis=1)[:, :-1]
