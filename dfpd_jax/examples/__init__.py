"""Built-in problems."""

from dfpd_jax.examples.published import paper, switching, thesis

__all__ = ["paper", "switching", "thesis"]
