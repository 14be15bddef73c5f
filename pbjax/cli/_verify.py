"""`pbjax verify`."""

import argparse
import sys
from collections.abc import Mapping
from pathlib import Path

from pbjax.certificates import Certificate
from pbjax.cli._printing import say
from pbjax.storage import certificates_in, read_certificate


def run(arguments: argparse.Namespace) -> int:
    """Print each certificate and its verdict. The status is 0 only if all are "verified"."""
    certificates, all_hold = _certificates_in(arguments.certificate), True
    for number, (name, certificate) in enumerate(certificates.items()):
        if len(certificates) > 1:
            print("\n" * (number > 0) + f"{name}:")
        verdict = certificate.verify()
        if verdict.status != "failed":
            print(certificate, end="\n\n")
        say(f"{verdict}.", sys.stdout, wrap=False)
        all_hold &= bool(verdict)
    if all_hold:
        say("This checks the arithmetic and the ledger, not the data or assumptions.", sys.stdout)
    return 0 if all_hold else 1


def _certificates_in(path: str) -> Mapping[str, Certificate]:
    if path == "-":
        certificate = read_certificate(sys.stdin.buffer, path)
        if certificate is None:
            raise ValueError("standard input takes a certificate in JSON: give a model by its path")
    else:
        with Path(path).open("rb") as file:
            certificate = read_certificate(file, path)
    return certificates_in(path) if certificate is None else {"certificate": certificate}
