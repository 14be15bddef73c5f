"""Certificates: bounds with everything that is needed to read them and to check them."""

from pbjax.certificates.certificate import Certificate
from pbjax.certificates.holdout import certify_holdout
from pbjax.certificates.issuing import certify
from pbjax.certificates.ledger import Ledger
from pbjax.certificates.verification import Verification

__all__ = ["Certificate", "Ledger", "Verification", "certify", "certify_holdout"]
