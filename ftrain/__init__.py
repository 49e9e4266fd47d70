"""A JAX-style trainer on PyTorch DTensor. The names in `__init__.pyi` load on first use, as torch is slow to."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
