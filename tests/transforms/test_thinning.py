import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from skimage import morphology

from leanseg.transforms.thinning import thin_mask


@given(st.integers(0, 999), st.floats(0, 4), st.floats(0, 1), st.booleans())
def test_thinning_matches_scikit_image(seed, sigma, quantile, transposed):
    noise = ndimage.gaussian_filter(np.random.default_rng(seed).random((60, 45)), sigma)
    mask = (noise.T if transposed else noise) >= np.quantile(noise, quantile)
    assert np.array_equal(thin_mask(mask), morphology.thin(mask))
