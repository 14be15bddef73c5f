"""The scope in which certified quantities are computed."""

import contextlib
from collections.abc import Iterator

import jax


@contextlib.contextmanager
def float64() -> Iterator[None]:
    """Enable float64 and full-precision matrix products for the length of the block.

    Enter it outside any transformation, and let only NumPy arrays and Python floats leave it.
    """
    with jax.enable_x64(True), jax.default_matmul_precision("highest"):
        yield
