"""Networks, losses, metrics, LightningModules and callbacks. This package sees tensors only.

The public names are listed in `__init__.pyi`. They load on first use, which keeps torch out of
`--help` and config errors.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
