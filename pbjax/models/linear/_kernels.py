"""The named kernels."""

from pbjax.models._kernels import SCHEMA, Kernel

__all__ = ["SCHEMA", "Kernel"]
