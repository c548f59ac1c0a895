"""PPO as one jitted JAX function.

Names load on first use, so that importing the package is instant and starts no JAX backend.
The stub beside this file lists them, for type checkers and for the loader alike.
"""

import lazy_loader

__version__ = "0.3.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
