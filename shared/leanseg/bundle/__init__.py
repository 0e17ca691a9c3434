"""Read, train, run and write bundles. Exports the `_target_` components of the configs."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
