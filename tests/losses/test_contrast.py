import math

import pytest
import torch

from leanseg.losses import CrossDomainContrast

EMBEDDINGS = torch.tensor([[[1, 0], [0, 1]], [[0.6, 0.8], [0, 1]], [[0, 1], [1, 0]], [[0.8, 0.6], [-1, 0]]])


@pytest.mark.parametrize(("batch", "expected"), [(1, 2.966802), (2, 1.663081)])
def test_worked_examples(batch, expected):
    assert CrossDomainContrast()(*EMBEDDINGS[:, :batch]) == pytest.approx(expected, abs=1e-5)


def test_equal_embeddings():
    assert CrossDomainContrast()(*torch.ones(4, 12, 5)) == pytest.approx(math.log(25), abs=1e-5)


def test_unequal_batches_are_refused():
    with pytest.raises(ValueError, match="2 and 3"):
        CrossDomainContrast()(torch.ones(2, 4), torch.ones(3, 4), torch.ones(2, 4), torch.ones(3, 4))
