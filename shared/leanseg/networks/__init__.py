"""Networks. Each maps an image to class logits, and is built from a plan by :func:`build_network`."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
