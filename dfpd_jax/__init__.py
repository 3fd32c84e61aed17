"""Discounted fully probabilistic design of decision rules, differentiable and batched in JAX.

The public names are those of `interface`, and the modules `examples`, `linear` and `plot`. They
are imported when they are first used, so that `dfpd --help` does not wait for JAX.
"""

import importlib
import sys
from typing import TYPE_CHECKING

__version__ = "0.4.0"

_MODULES = "examples", "linear", "plot"

if "jax" in sys.modules:
    # These modules add to the keys of JAX's caches, so whatever was compiled before their import
    # would be compiled again.
    importlib.import_module(f"{__name__}.xla.devices")
    importlib.import_module(f"{__name__}.xla.tracing")

if TYPE_CHECKING:
    from dfpd_jax import examples as examples
    from dfpd_jax import linear as linear
    from dfpd_jax import plot as plot
    from dfpd_jax.interface import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        """Imports a public name."""
        if name in _MODULES:
            return importlib.import_module(f"{__name__}.{name}")
        interface = importlib.import_module(f"{__name__}.interface")
        if name == "__all__":
            return [*interface.__all__, "examples", "linear"]
        if name not in interface.__all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals().setdefault(name, getattr(interface, name))

    def __dir__() -> list[str]:
        """Offers the public names for completion."""
        return sorted({*__getattr__("__all__"), *_MODULES, "__version__"})
