"""Certificates: bounds with everything that is needed to read them and to check them.

A model that is no `Problem` states a `Claim`, measures `Evidence` for it and pays from a `Ledger`.
"""

from typing import TYPE_CHECKING

from pbjax._lazy import on_first_use
from pbjax.certificates._certificate import Certificate, ClassCertificates
from pbjax.certificates._composite import combine, recursion
from pbjax.certificates._display import figure
from pbjax.certificates._record import Ledger
from pbjax.certificates._theorems import Bound, Theorem, theorem_named
from pbjax.certificates._verification import Verification

if TYPE_CHECKING:
    from pbjax.certificates._calling import as_function, name_among, theorem_of
    from pbjax.certificates._certify import certify
    from pbjax.certificates._claim import (
        ERROR_RATE,
        EXACT,
        PRODUCTS,
        SUMS,
        Claim,
        Evidence,
        Quantity,
        Rounding,
        error_rate,
        tightest,
    )
    from pbjax.certificates._claim import Measurement as Measurement  # documented in `problems`
    from pbjax.certificates._confusion import certify_confusion
    from pbjax.certificates._holdout import (
        beside_constant,
        certify_by_disagreement,
        certify_holdout,
        holdout_of_mistakes,
        require_labels,
    )

__all__ = [
    "ERROR_RATE",
    "EXACT",
    "PRODUCTS",
    "SUMS",
    "Bound",
    "Certificate",
    "Claim",
    "ClassCertificates",
    "Evidence",
    "Ledger",
    "Quantity",
    "Rounding",
    "Theorem",
    "Verification",
    "as_function",
    "beside_constant",
    "certify",
    "certify_by_disagreement",
    "certify_confusion",
    "certify_holdout",
    "combine",
    "error_rate",
    "figure",
    "holdout_of_mistakes",
    "name_among",
    "recursion",
    "require_labels",
    "theorem_named",
    "theorem_of",
    "tightest",
]

# Making a certificate needs JAX. Reading and verifying one does not.
_HOMES = {
    "_calling": "as_function name_among theorem_of",
    "_certify": "certify",
    "_claim": "Claim ERROR_RATE EXACT Evidence Measurement PRODUCTS Quantity Rounding SUMS "
    "error_rate tightest",
    "_confusion": "certify_confusion",
    "_holdout": "beside_constant certify_by_disagreement certify_holdout holdout_of_mistakes "
    "require_labels",
}
__getattr__, __dir__ = on_first_use(
    __name__, {name: home for home, names in _HOMES.items() for name in names.split()}
)
