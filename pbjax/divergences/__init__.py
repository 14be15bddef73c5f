"""The binary kl and its inverses, and closed-form divergences between distributions."""

from pbjax.divergences._binary import kl
from pbjax.divergences._comparator import comparator_inverse
from pbjax.divergences._inverse import kl_inverse, kl_inverse_lower

__all__ = ["comparator_inverse", "kl", "kl_inverse", "kl_inverse_lower"]
