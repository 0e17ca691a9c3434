import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.path import Path
from scipy import ndimage

from leanseg.io.polygons import fill_polygons, trace_polygons

SHAPE = (17, 23)


def rasterize_with_matplotlib(polygon):
    return Path(polygon).contains_points(np.argwhere(np.ones(SHAPE))[:, ::-1]).reshape(SHAPE)


@given(st.integers(0, 9999), st.floats(0, 1))
def test_traced_polygons_cover_each_pixel_of_the_mask_once(seed, density):
    mask = np.random.default_rng(seed).random(SHAPE) < density
    polygons = trace_polygons(mask)
    assert len(polygons) == ndimage.label(mask)[1]
    np.testing.assert_array_equal(sum(map(rasterize_with_matplotlib, polygons), np.zeros(SHAPE)), mask)
    actual = np.zeros_like(mask)
    fill_polygons(actual, polygons)
    np.testing.assert_array_equal(actual, mask)


@given(st.integers(0, 9999), st.integers(3, 12))
def test_self_intersecting_polygon_across_the_border_matches_matplotlib(seed, vertex_count):
    polygon = np.random.default_rng(seed).uniform(-10, 35, (vertex_count, 2))
    actual = np.zeros(SHAPE, bool)
    fill_polygons(actual, [polygon])
    np.testing.assert_array_equal(actual, rasterize_with_matplotlib(polygon))
