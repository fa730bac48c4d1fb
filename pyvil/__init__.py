"""Image classifiers that hold up in an unseen domain and say how sure they are.

``__init__.pyi`` lists the names. Each is imported on first use, so ``--help`` needs no torch.
"""

import lazy_loader

from pyvil.version import __version__  # noqa: F401

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
