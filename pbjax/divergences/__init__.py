"""The binary kl and its inverses, and closed-form divergences between distributions."""

from pbjax.divergences.binary import kl
from pbjax.divergences.comparator import comparator_inverse
from pbjax.divergences.inverse import kl_inverse, kl_inverse_lower

__all__ = ["comparator_inverse", "kl", "kl_inverse", "kl_inverse_lower"]
