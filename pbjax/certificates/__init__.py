"""Certificates: bounds with everything that is needed to read them and to check them."""

from typing import TYPE_CHECKING

from pbjax._lazy import on_first_use
from pbjax.certificates._certificate import Certificate
from pbjax.certificates._ledger import Ledger
from pbjax.certificates._verification import Verification

if TYPE_CHECKING:
    from pbjax.certificates._certify import certify
    from pbjax.certificates._confusion import ClassCertificates, certify_confusion
    from pbjax.certificates._holdout import certify_holdout

__all__ = [
    "Certificate",
    "ClassCertificates",
    "Ledger",
    "Verification",
    "certify",
    "certify_confusion",
    "certify_holdout",
]

# Making a certificate needs JAX. Reading and verifying one does not.
__getattr__, __dir__ = on_first_use(
    __name__,
    {"certify": "_certify", "certify_holdout": "_holdout"}
    | dict.fromkeys(("ClassCertificates", "certify_confusion"), "_confusion"),
)
