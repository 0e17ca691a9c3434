"""Find cases, check them, split them by patient, measure the plan, and sample batches and pairs."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
