"""The binary kl and its inverses, and closed-form divergences between distributions."""

from pbjax.divergences._binary import comparator_inverse, kl, kl_inverse, kl_inverse_lower
from pbjax.divergences._clustering import clustering_kl, mutual_information
from pbjax.divergences._families import categorical_kl

__all__ = [
    "categorical_kl",
    "clustering_kl",
    "comparator_inverse",
    "kl",
    "kl_inverse",
    "kl_inverse_lower",
    "mutual_information",
]
