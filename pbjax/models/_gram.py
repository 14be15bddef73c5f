"""The named kernels in JAX."""

from pbjax.models._kernels import gram

__all__ = ["gram"]
