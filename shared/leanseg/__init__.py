"""Medical image segmentation from a few labeled scans.

The package imports itself only relatively, so that a bundle can carry a copy under another name. The public names,
listed in ``__init__.pyi``, are imported on first use, so that ``import leanseg`` does not import PyTorch.
"""

import lazy_loader

__version__ = "0.4.0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
